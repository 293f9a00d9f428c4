"""The benchmark target for an OpenAI-compatible HTTP server."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import msgspec
from aiohttp.http_exceptions import HttpProcessingError
from msgspec import Struct

from kvferry.bench.constraints import (
    TOOL_DESCRIPTION,
    TOOL_NAME,
    ConstraintType,
    make_unbounded_regex,
    make_unbounded_schema,
)
from kvferry.bench.target import BenchRequest, BenchUsage
from kvferry.bench.workload import BenchError

_MAX_LINE_BYTES = 1 << 22
_MAX_ERROR_BYTES = 500


class _FunctionDelta(Struct):
    name: str | None = None
    arguments: str | None = None


class _ToolCallDelta(Struct):
    function: _FunctionDelta = msgspec.field(default_factory=_FunctionDelta)


class _MessageDelta(Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCallDelta] | None = None

    def get_text(self) -> str:
        if self.tool_calls:
            return "".join(
                (call.function.name or "") + (call.function.arguments or "") for call in self.tool_calls
            )
        return self.content or self.reasoning_content or self.reasoning or ""


class _ChunkChoice(Struct):
    delta: _MessageDelta | None = None


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _ChunkUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptDetails | None = None


class _StreamChunk(Struct):
    choices: list[_ChunkChoice] | None = None
    usage: _ChunkUsage | None = None
    error: Any = None


class _ModelEntry(Struct):
    id: str


class _ModelListing(Struct):
    data: list[_ModelEntry]


_decode_chunk = msgspec.json.Decoder(_StreamChunk).decode


class HttpTarget:
    def __init__(self, base_url: str, api_key: str | None) -> None:
        """`base_url` has the form that OpenAI clients use, such as http://127.0.0.1:8000/v1."""
        self._base_url = base_url
        headers = {"Content-Type": "application/json"}
        if api_key:
            headers["Authorization"] = f"Bearer {api_key}"
        self._session = aiohttp.ClientSession(
            # Servers close idle connections after 5 s or more. A request that races the close would fail.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            headers=headers,
            timeout=aiohttp.ClientTimeout(total=None),
            read_bufsize=_MAX_LINE_BYTES,
        )

    async def get_default_model(self) -> str:
        async with self._send_request("GET", "/models") as response:
            models = msgspec.json.decode(await response.read(), type=_ModelListing).data
        if not models:
            raise BenchError("the server lists no model; specify one with --model")
        return models[0].id

    async def stream(self, request: BenchRequest) -> AsyncIterator[str | BenchUsage]:
        async with self._send_request(
            "POST", "/chat/completions", msgspec.json.encode(_build_request_body(request))
        ) as response:
            async for line in response.content:
                if not line.startswith(b"data:") or (data := line[5:].strip()) in (b"", b"[DONE]"):
                    continue
                chunk = _decode_chunk(data)
                if chunk.error:
                    raise BenchError(
                        f"error in the stream: {data[:_MAX_ERROR_BYTES].decode(errors='replace')}"
                    )
                if chunk.choices and (delta := chunk.choices[0].delta) and (text := delta.get_text()):
                    yield text
                if usage := chunk.usage:
                    details = usage.prompt_tokens_details or _PromptDetails()
                    yield BenchUsage(usage.prompt_tokens, details.cached_tokens, usage.completion_tokens)

    async def close(self) -> None:
        await self._session.close()

    @asynccontextmanager
    async def _send_request(
        self, method: str, path: str, body: bytes | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self._base_url + path
        try:
            async with self._session.request(method, url, data=body, allow_redirects=False) as response:
                if response.status != 200:
                    detail = (await response.content.read(_MAX_ERROR_BYTES)).decode(errors="replace")
                    raise BenchError(f"HTTP {response.status}: {detail}")
                yield response
        except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
            raise BenchError(str(error) or type(error).__name__) from error
        except (msgspec.DecodeError, UnicodeError) as error:
            raise BenchError(f"the reply from {path} is not in OpenAI's format: {error}") from error


def _build_request_body(request: BenchRequest) -> dict[str, Any]:
    body = {
        "model": request.model,
        "messages": request.messages,
        "max_tokens": request.output_tokens,
        "temperature": request.temperature,
        "ignore_eos": request.ignore_eos,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    match request.constraint:
        case ConstraintType.JSON:
            schema = {"name": "notes", "schema": make_unbounded_schema(request.output_tokens), "strict": True}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        case ConstraintType.REGEX:
            body["structured_outputs"] = {"regex": make_unbounded_regex(request.output_tokens)}
        case ConstraintType.TOOL:
            parameters = make_unbounded_schema(request.output_tokens)
            function = {"name": TOOL_NAME, "description": TOOL_DESCRIPTION, "parameters": parameters}
            body["tools"] = [{"type": "function", "function": function | {"strict": True}}]
            body["tool_choice"] = {"type": "function", "function": {"name": TOOL_NAME}}
    return body
