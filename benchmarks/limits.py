"""Measures the cost of large and oversized requests to a gateway with memory and time limits.

    python -m benchmarks.limits [refusals] [scaling]

refusals  requests that exceed a limit, or are just below one
scaling   requests of a typical agent's size, and of ten times that size

`stall` is the longest time for which the gateway's event loop was blocked, which pauses all streams.
It and `cpu` are CPU time of the gateway's process. `memory` is the increase of its peak RSS.
"""

import asyncio
import gc
import json
import multiprocessing
import random
import resource
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import aiohttp
import grpc
import psutil
import uvloop

from benchmarks.gateway import generate_text
from kvferry.core.config import ClusterInfo
from kvferry.gateway.config import GatewayConfig
from kvferry.gateway.server import Gateway
from kvferry.v1.readouts_pb2 import ScoreRequest
from tests.support.gateway import (
    MODEL_NAME,
    find_free_port,
    get_model_directory,
    make_chat_tools,
    make_function_spec,
)
from tests.support.scripted_worker import run_scripted_cluster

MEMORY_CAP, TIME_CAP_S, MAX_MODEL_LEN = 1 << 30, 30, 1 << 20
MAX_BODY_BYTES = (16 << 20) - 1000  # Just below the body size limit.
CHAT_PATH, GRPC_CHAT_PATH = "/v1/chat/completions", "/kvferry.v1.ChatService/Chat"
RNG = random.Random(0)
GRPC_SCORE_PATH = "/kvferry.v1.ReadoutService/Score"
Case = tuple[str, Any]  # A path, and a body as bytes or as JSON.


def make_chat_case(content: str = "Ahoy", **fields: Any) -> Case:
    return CHAT_PATH, {"messages": [{"role": "user", "content": content}], "max_tokens": 1, **fields}


def make_max_size_case(head: bytes, item: bytes, tail: bytes, path: str = CHAT_PATH) -> Case:
    return path, head + item * (MAX_BODY_BYTES // len(item)) + tail


def make_messages_case(count: int, num_words: int) -> Case:
    return make_chat_case(
        messages=[{"role": "user", "content": generate_text(num_words, RNG)} for _ in range(count)]
    )


def make_tools_case(count: int) -> Case:
    def make_properties() -> dict[str, Any]:
        return {
            f"{generate_text(1, RNG)}{i}": {"type": "string", "description": generate_text(20, RNG)}
            for i in range(5)
        }

    return make_chat_case(
        tools=make_chat_tools(*(make_function_spec(f"tool_{i}", **make_properties()) for i in range(count)))
    )


def make_tool_calls_case(count: int, arguments: str) -> Case:
    tool_calls = [{"id": "c", "function": {"name": "dock", "arguments": arguments}}] * count
    return make_chat_case(
        messages=[{"role": "assistant", "tool_calls": tool_calls}, {"role": "user", "content": "Ahoy"}]
    )


def make_schema_case(value: Any) -> Case:
    return make_chat_case(structured_outputs={"json": value})


def make_object_schema(size: int) -> dict[str, Any]:
    return make_function_spec(
        "", **{f"{generate_text(1, RNG)}{i}": {"type": "integer"} for i in range(size)}
    )["parameters"]


def make_nested_schema(depth: int) -> dict[str, Any]:
    return {"type": "array", "items": make_nested_schema(depth - 1)} if depth else {"type": "integer"}


def make_ref_chain_case(count: int, link: Callable[[dict[str, str]], Any]) -> Case:
    parts = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(count)}
    return make_schema_case({"$ref": "#/$defs/d0", "$defs": parts | {f"d{count}": {"type": "integer"}}})


def make_scoring_case(num_words: int, **fields: Any) -> Case:
    return "/v1/completions", {"prompt": generate_text(num_words, RNG), "max_tokens": 0, **fields}


def make_grpc_scoring_case(count: int) -> Case:
    return GRPC_SCORE_PATH, ScoreRequest(inputs=[{"token_ids": [100] * count}]).SerializeToString()


def make_embedding_case(count: int, num_words: int) -> Case:
    return "/v1/embeddings", {"input": [generate_text(num_words, RNG) for _ in range(count)]}


def make_segments_case(count: int, num_words: int, suffix: str = "", **fields: Any) -> Case:
    segments = {f"s{i}": {"text": generate_text(num_words, RNG)} for i in range(count)}
    return make_chat_case(
        "".join("{{" + name + "}}\n" for name in segments) + suffix, segments=segments, **fields
    )


def make_grammar_case(source: str) -> Case:
    return make_chat_case(structured_outputs={"grammar": source})


LIMIT_CASES: dict[str, Callable[[], Case]] = {
    "body of 64 MiB": lambda: make_chat_case("a" * (64 << 20)),
    "16 MiB of words": lambda: make_chat_case(generate_text(2_200_000, RNG)[:MAX_BODY_BYTES]),
    "16 MiB of one letter": lambda: make_chat_case("a" * MAX_BODY_BYTES),
    "16 MiB to /tokenize": lambda: ("/tokenize", {"prompt": "1" * MAX_BODY_BYTES}),
    "16 MiB of brackets": lambda: make_max_size_case(b"", b"[", b""),
    "16 MiB of empty strings": lambda: make_max_size_case(b'{"stop": [', b'"[",', b'""]}'),
    "16 MiB of token ids": lambda: make_max_size_case(b'{"prompt": [', b"1,", b"1]}", "/v1/completions"),
    "16 MiB of keys": lambda: (CHAT_PATH, b"{%b}" % b",".join(b'"%x":1' % i for i in range(1_400_000))),
    "16 MiB of control tokens": lambda: make_max_size_case(
        b'{"prompt": "', b"<|im_end|>", b'"}', "/v1/completions"
    ),
    "16 MiB of call arguments": lambda: make_tool_calls_case(1, json.dumps({"a": [[]] * 4_000_000})),
    "40,000 calls in a message": lambda: make_tool_calls_case(40_000, "{}"),
    "128 choices of 32,000 tokens": lambda: make_chat_case(generate_text(32_000, RNG), n=128),
    "128 choices of 900,000 tokens": lambda: make_chat_case(generate_text(900_000, RNG), n=128),
    "20,000 messages": lambda: make_messages_case(20_000, 40),
    "99,000 messages": lambda: make_messages_case(99_000, 15),
    "99,000 input items": lambda: ("/v1/responses", {"input": make_messages_case(99_000, 15)[1]["messages"]}),
    "99,000 Anthropic messages": lambda: ("/v1/messages", make_messages_case(99_000, 15)[1]),
    "1,024 tools": lambda: make_tools_case(1024),
    "1,025 tools": lambda: make_tools_case(1025),
    "schema 70 deep": lambda: make_schema_case(make_nested_schema(70)),
    "schema of 50,000 properties": lambda: make_schema_case(make_object_schema(50_000)),
    "schema of 20,000 linked $refs": lambda: make_ref_chain_case(20_000, lambda ref: {"allOf": [ref]}),
    "schema that doubles 40 times": lambda: make_ref_chain_case(40, lambda ref: {"allOf": [ref, ref]}),
    "oneOf of 40,000 constants": lambda: make_schema_case(
        {"oneOf": [{"const": {"a": i}} for i in range(40_000)]}
    ),
    "allOf of 30 anyOfs": lambda: make_schema_case(
        {"allOf": [{"anyOf": [{"required": [f"{k}{i}"]} for k in "ab"]} for i in range(30)]}
    ),
    "array of 10^9 items": lambda: make_schema_case({"type": "array", "minItems": 10**9}),
    "regex of 10^9 repeats": lambda: make_chat_case(structured_outputs={"regex": "((a{1000}){1000}){1000}"}),
    "grammar 100,000 deep": lambda: make_grammar_case("start: " + "(" * 100_000 + '"a"' + ")" * 100_000),
    "grammar of 50,000 linked rules": lambda: make_grammar_case(
        "start: r0\n" + "".join(f'r{i}: "a" r{i + 1}\n' for i in range(50_000)) + 'r50000: "a"'
    ),
    "gRPC: 16 MiB of empty messages": lambda: make_max_size_case(b"", b"\x12\x00", b"", GRPC_CHAT_PATH),
    "gRPC: 16 MiB of ids to score": lambda: make_grpc_scoring_case(MAX_BODY_BYTES),
    "gRPC: a million scores": lambda: make_grpc_scoring_case(1_000_000),
    "2,048 texts to embed": lambda: make_embedding_case(2048, 500),
    "400,000 texts to embed": lambda: make_embedding_case(400_000, 1),
    "a million scores": lambda: make_scoring_case(1_000_000, prompt_logprobs=0, echo=True, logprobs=0),
    "a million alternatives": lambda: make_scoring_case(49_000, prompt_logprobs=20),
    "20 million alternatives": lambda: make_scoring_case(1_000_000, prompt_logprobs=20),
    "64 segments of 8,000 tokens": lambda: make_segments_case(64, 8000, segment_reuse={}),
    "16 MiB of segments": lambda: make_segments_case(64, 30_000),
    "90,000 segments": lambda: make_segments_case(90_000, 1),
    "16 MiB of placeholders": lambda: make_segments_case(64, 1, "{{s}}" * (MAX_BODY_BYTES // 5 - 1000)),
    "16 MiB of braces": lambda: make_segments_case(64, 1, "{" * (MAX_BODY_BYTES - 5000)),
    "20,000 repeating messages": lambda: make_chat_case(
        **make_segments_case(63, 1)[1] | {"messages": [{"role": "user", "content": "{{s62}}" * 64}] * 20_000}
    ),
    "task id of 16 MiB": lambda: (
        "/v1/outcomes",
        {"task_id": "a" * MAX_BODY_BYTES, "accepted": True, "verifier": "v"},
    ),
    "adapter name of 16 MiB": lambda: ("/v1/unload_lora_adapter", {"lora_name": "a" * MAX_BODY_BYTES}),
}
SCALING_CASES: dict[str, tuple[int, Callable[[int], Case]]] = {
    "prompt tokens": (32_000, lambda size: make_chat_case(generate_text(size, RNG))),
    "messages": (200, lambda size: make_messages_case(size, 150)),
    "tools": (40, make_tools_case),
    "texts to embed": (32, lambda size: make_embedding_case(size, 200)),
    "scored tokens": (2000, lambda size: make_scoring_case(size, echo=True, logprobs=1)),
    "segments": (6, lambda size: make_segments_case(size, 500, segment_reuse={})),
    "schema properties": (100, lambda size: make_schema_case(make_object_schema(size))),
    "schema depth": (
        5,
        lambda size: make_schema_case(make_nested_schema(size) | {"title": generate_text(3, RNG)}),
    ),
}


def serve_gateway(config: GatewayConfig, info: ClusterInfo, parent: Connection) -> None:
    """Run a gateway. Reply to each message from `parent` with the longest stall since the previous one."""

    async def main() -> None:
        async with Gateway(config, info):
            gc.freeze()
            cap = psutil.Process().memory_info().data + MEMORY_CAP
            resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
            stall = 0.0
            while True:
                wall, cpu = time.monotonic(), time.process_time()
                await asyncio.sleep(0.005)
                stall = max(stall, min(time.monotonic() - wall, time.process_time() - cpu))
                if parent.poll():
                    parent.recv()
                    parent.send(stall)
                    stall = 0.0

    uvloop.run(main())


class GatewayProcess:
    def __init__(self, config: GatewayConfig, pid: int, pipe: Connection) -> None:
        self._config, self._process, self._pipe = config, psutil.Process(pid), pipe

    async def get_stall_s(self) -> float:
        self._pipe.send(None)
        return await asyncio.to_thread(self._pipe.recv)

    def get_cpu_s(self) -> float:
        times = [self._process.cpu_times(), *(child.cpu_times() for child in self._process.children())]
        return sum(sum(each[:4]) for each in times)

    def get_peak_mb(self) -> float:
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    async def send_case(self, case: Case) -> str:
        path, body = case
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        if path in (GRPC_CHAT_PATH, GRPC_SCORE_PATH):
            options = [("grpc.max_receive_message_length", -1)]
            async with grpc.aio.insecure_channel(f"127.0.0.1:{self._config.grpc_port}", options) as channel:
                call = channel.unary_unary(path)(data)
                return f"{(await call.code()).name} {await call.details()}"
        url = f"http://127.0.0.1:{self._config.port}{path}"
        async with aiohttp.request("POST", url, data=aiohttp.BytesPayload(data)) as response:
            reply = await response.read()
            return "200" if response.ok else f"{response.status} {json.loads(reply)['error']['message']}"


@asynccontextmanager
async def run_gateway_process() -> AsyncIterator[GatewayProcess]:
    ports = {"port": find_free_port(), "grpc_port": find_free_port()}
    config = GatewayConfig(model_name=MODEL_NAME, model_path=get_model_directory().name, **ports)
    async with run_scripted_cluster(lambda _: [500], max_model_len=MAX_MODEL_LEN, keep_requests=False) as (
        info,
        _,
    ):
        context = multiprocessing.get_context("spawn")
        parent_pipe, child_pipe = context.Pipe()
        process = context.Process(target=serve_gateway, args=(config, info, child_pipe))
        process.start()
        child_pipe.close()
        try:
            gateway = GatewayProcess(config, process.pid or 0, parent_pipe)
            await gateway.get_stall_s()
            assert await gateway.send_case(make_tools_case(1)) == "200"
            yield gateway
        finally:
            process.kill()


async def measure_limits(names: list[str]) -> None:
    print(f"{'':32}{'cpu':>8}{'stall':>9}{'memory':>9}")
    for name in names:
        case = LIMIT_CASES[name]()
        async with run_gateway_process() as gateway:  # A new process, as peak RSS never decreases.
            await gateway.get_stall_s()
            cpu_s, peak_mb = gateway.get_cpu_s(), gateway.get_peak_mb()
            try:
                result = await asyncio.wait_for(gateway.send_case(case), TIME_CAP_S)
                cpu_s, stall_s = gateway.get_cpu_s() - cpu_s, await gateway.get_stall_s()
                cost = f"{cpu_s:6.2f} s{stall_s * 1000:6.0f} ms{gateway.get_peak_mb() - peak_mb:6.0f} MB"
            except (aiohttp.ClientError, EOFError, OSError, ValueError) as error:
                result, cost = repr(error), "FAILED"
            print(f"{name:32}{cost}  {result[:100]}", flush=True)


async def measure_scaling(repeats: int = 10) -> None:
    async with run_gateway_process() as gateway:
        for name, (typical_size, make_case) in SCALING_CASES.items():
            costs = []
            for size in (typical_size, 10 * typical_size):
                cases = [make_case(size) for _ in range(repeats)]  # Distinct, to avoid cache hits.
                start = gateway.get_cpu_s()
                for case in cases:
                    assert (result := await gateway.send_case(case)) == "200", result
                costs.append(f"{size:7,}: {(gateway.get_cpu_s() - start) / repeats * 1000:5.0f} ms")
            print(f"{name:20}", *costs, flush=True)


if __name__ == "__main__":
    selected = sys.argv[1:] or ["refusals", "scaling"]
    if names := [name for name in LIMIT_CASES if "refusals" in selected or name in selected]:
        uvloop.run(measure_limits(names))
    if "scaling" in selected:
        uvloop.run(measure_scaling())
