"""Runs a real gateway and router on real sockets, in front of a scripted worker.

async with run_scripted_gateway() as api:
    api.queue_replies("Ahoy")
    reply = await api.chat("Hello")
"""

import asyncio
import json
import socket
import sys
import tempfile
from array import array
from collections import deque
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path

import aiohttp
import msgspec
import tokenizers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from kvferry.chat.codec import ChatCodec
from kvferry.gateway.auth.tenants import read_tenants
from kvferry.gateway.config import GatewayConfig
from kvferry.gateway.server import Gateway
from tests.support.scripted_worker import run_scripted_cluster

MODEL_NAME = "ferry"
_GATEWAY_PROGRAM = """
import sys, msgspec
from kvferry.gateway.server import ClusterInfo, GatewayConfig, run_gateway
config, info = msgspec.json.decode(sys.argv[1], type=tuple[GatewayConfig, ClusterInfo])
run_gateway(config, lambda: info, lambda: print("ready", flush=True))
"""
# ChatML with reasoning and a BOS token, but without tool support.
THINKING_TEMPLATE = (
    "<|endoftext|>{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def make_function_spec(name, /, **properties):
    return {
        "name": name,
        "parameters": {"type": "object", "properties": properties, "required": [*properties]},
    }


DOCK_FUNCTION = make_function_spec("dock", berth={"type": "integer"})
LABEL_FUNCTION = make_function_spec("label", text={"type": "string"})
TIDE_FUNCTION = make_function_spec("tide")


def make_chat_tools(*functions):
    return [{"type": "function", "function": function} for function in functions]


def format_tool_call(name, /, **arguments):
    """Return a tool call in the model's output format."""
    return (
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    )


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@cache
def get_model_directory():
    """Return a temporary directory with a real tokenizer and `THINKING_TEMPLATE`."""
    options = {"repo_id": "HuggingFaceTB/SmolLM2-135M-Instruct", "allow_patterns": ["*.json"]}
    try:
        source = snapshot_download(**options, local_files_only=True)
    except LocalEntryNotFoundError:
        source = snapshot_download(**options)
    directory = tempfile.TemporaryDirectory(prefix="gateway-model-")
    for file in Path(source).glob("*.json"):
        Path(directory.name, file.name).symlink_to(file)
    Path(directory.name, "chat_template.jinja").write_text(THINKING_TEMPLATE)
    return directory


@cache
def get_tokenizer():
    return tokenizers.Tokenizer.from_file(f"{get_model_directory().name}/tokenizer.json")


@cache
def get_codec():
    return ChatCodec(get_model_directory().name)


class GatewayHarness:
    """`run_scripted_gateway` sets `gateway`, `info`, `workers`, `worker`, `url` and `http`."""

    def __init__(self):
        self.replies = deque()

    def queue_replies(self, *replies):
        """Queue the model's next replies. An exception makes the worker fail; the default is "Aye"."""
        self.replies.extend(replies)

    def generate_reply_tokens(self, request):
        reply = self.replies.popleft() if self.replies else "Aye"
        if isinstance(reply, Exception):
            raise reply
        return get_tokenizer().encode(f"{reply}<|im_end|>").ids

    def reset(self):
        self.replies.clear()
        self.worker.chunk, self.worker.step_s = 1, 0.0
        self.worker.requests.clear()
        self.worker.aborted_ids.clear()
        self.worker.step_gate.set()

    @property
    def last_request(self):
        """The last request that reached the worker."""
        return self.worker.requests[-1]

    @property
    def last_prompt_ids(self):
        return array("i", self.last_request.tokens).tolist()

    @property
    def last_prompt(self):
        return get_tokenizer().decode(self.last_prompt_ids, skip_special_tokens=False)

    async def request(self, method, path, body=None, *, status=200, **options):
        """Return the response's JSON, or for a stream the list of its events' JSON (and "[DONE]")."""
        async with self.http.request(method, path, json=body, **options) as response:
            text = await response.text()
        assert response.status == status, text
        if response.content_type == "application/json":
            return json.loads(text)
        if response.content_type != "text/event-stream":
            return text
        data = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
        return [event if event == "[DONE]" else json.loads(event) for event in data]

    async def open_connection(self, path, body):
        """Send a request on a new connection, and return its reader and writer."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.gateway.port)
        data = json.dumps(body)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        writer.write((head + data).encode())
        return reader, writer

    async def get(self, path, **options):
        return await self.request("GET", path, **options)

    async def post(self, path, body, **options):
        return await self.request("POST", path, body, **options)

    async def chat(self, messages="Ahoy", *, status=200, headers=None, **fields):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        body = {"model": MODEL_NAME, "messages": messages, **fields}
        return await self.post("/v1/chat/completions", body, status=status, headers=headers)


@asynccontextmanager
async def run_scripted_gateway(*, cluster=None, api_keys=(), **settings):
    """Yield a `GatewayHarness`. `settings` go to `GatewayConfig`, `cluster` to `run_scripted_cluster`."""
    api = GatewayHarness()
    defaults = {
        "model_name": MODEL_NAME,
        "model_path": get_model_directory().name,
        "port": 0,
        "grpc_port": None,
    }
    defaults["tenants"] = read_tenants(api_keys)
    async with (
        run_scripted_cluster(api.generate_reply_tokens, **cluster or {}) as (api.info, api.workers),
        Gateway(GatewayConfig(**defaults | settings), api.info, get_codec()) as api.gateway,
    ):
        api.worker, api.url = api.workers[0], f"http://127.0.0.1:{api.gateway.port}"
        async with aiohttp.ClientSession(api.url, connector=aiohttp.TCPConnector(limit=0)) as api.http:
            yield api


@asynccontextmanager
async def run_gateway_processes(count, info, **settings):
    """Yield gateways that share a port, and a session that makes a new connection for each request."""
    with tempfile.TemporaryDirectory() as directory:
        shared = {"port": find_free_port(), "grpc_port": find_free_port(), "metrics_dir": directory}
        config = GatewayConfig(
            model_name=MODEL_NAME, model_path=get_model_directory().name, **shared | settings
        )
        command = sys.executable, "-c", _GATEWAY_PROGRAM, msgspec.json.encode((config, info))
        gateways = [
            await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
            for _ in range(count)
        ]
        try:
            assert [await gateway.stdout.readline() for gateway in gateways] == [b"ready\n"] * count
            connector = aiohttp.TCPConnector(force_close=True)
            async with aiohttp.ClientSession(f"http://127.0.0.1:{config.port}", connector=connector) as http:
                yield gateways, http
        finally:
            for gateway in gateways:
                if gateway.returncode is None:
                    gateway.kill()
                await gateway.wait()
