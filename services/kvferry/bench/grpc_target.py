"""The benchmark target for kvferry's gRPC API."""

import json
from collections.abc import AsyncIterator
from itertools import cycle

from kvferry import client
from kvferry.bench.constraints import (
    TOOL_DESCRIPTION,
    TOOL_NAME,
    ConstraintType,
    make_unbounded_regex,
    make_unbounded_schema,
)
from kvferry.bench.target import BenchRequest, BenchUsage
from kvferry.bench.workload import BenchError

_NUM_CONNECTIONS = 16  # A connection reaches one gateway process, and a cluster may have several.
_MESSAGE_FACTORIES = {"system": client.system, "user": client.user, "assistant": client.assistant}


class GrpcTarget:
    def __init__(self, address: str, api_key: str | None) -> None:
        self._clients = [client.AsyncClient(address, api_key=api_key) for _ in range(_NUM_CONNECTIONS)]
        self._client_cycle = cycle(self._clients)

    async def get_default_model(self) -> str:
        try:
            return (await next(self._client_cycle).models())[0].id
        except client.CallError as error:
            raise BenchError(str(error)) from error

    async def stream(self, request: BenchRequest) -> AsyncIterator[str | BenchUsage]:
        messages = [_MESSAGE_FACTORIES[message["role"]](message["content"]) for message in request.messages]
        try:
            async with next(self._client_cycle).stream(messages, **_build_chat_options(request)) as stream:
                async for delta in stream:
                    if (
                        text := delta.content
                        or delta.reasoning
                        or delta.tool_call.name
                        or delta.tool_call.arguments_json
                    ):
                        yield text
        except client.CallError as error:
            raise BenchError(str(error)) from error
        usage = stream.response().usage
        yield BenchUsage(usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)

    async def close(self) -> None:
        for connection in self._clients:
            await connection.close()


def _build_chat_options(request: BenchRequest) -> client.ChatOptions:
    options = client.ChatOptions(
        model=request.model,
        max_tokens=request.output_tokens,
        sampling=client.Sampling(temperature=request.temperature),
        ignore_eos=request.ignore_eos,
    )
    match request.constraint:
        case ConstraintType.JSON:
            schema = json.dumps(make_unbounded_schema(request.output_tokens))
            options["output_format"] = client.OutputFormat(json_schema=schema)
        case ConstraintType.REGEX:
            options["output_format"] = client.OutputFormat(regex=make_unbounded_regex(request.output_tokens))
        case ConstraintType.TOOL:
            parameters = make_unbounded_schema(request.output_tokens)
            options["tools"] = [client.tool(TOOL_NAME, TOOL_DESCRIPTION, parameters, strict=True)]
            options["tool_name"] = TOOL_NAME
    return options
