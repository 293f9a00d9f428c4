"""Client libraries and forced calls, against the real model."""

import asyncio
import json
from collections import Counter

import jsonschema
import pytest

from tests.support.gateway import make_chat_tools, make_function_spec
from tests.support.tool_loops import TOOL_LOOPS, create_openai_client

ARGUMENTS = [
    {},
    {"berth": {"type": "integer", "minimum": 1, "maximum": 40}},
    {"depth": {"type": "number", "exclusiveMinimum": 0}},
    {"tons": {"type": "integer", "multipleOf": 5}},
    {"lit": {"type": "boolean"}, "flag": {"type": "null"}},
    {"deck": {"enum": [10, 20]}, "side": {"enum": ["port", "styrbord", "港"]}},
    {"memo": {"type": ["string", "null"]}},
    {"name": {"type": "string", "minLength": 2, "maxLength": 8}},
    {"hull": {"type": "string", "pattern": "^[A-Z]{3}-[0-9]{2}$"}},
    {"day": {"type": "string", "format": "date"}},
    {"kind": {"const": 'a "quoted" \\ name'}},
    {"berths": {"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 3}},
    {"at": {"type": "array", "prefixItems": [{"type": "number"}, {"type": "boolean"}], "items": False}},
    {"ship": make_function_spec("", crew={"type": "integer"}, afloat={"type": "boolean"})["parameters"]},
    {"load": {"type": "object", "additionalProperties": {"type": "integer"}}},
    {"speed": {"anyOf": [{"type": "integer"}, {"enum": ["slow", "full"]}]}},
    {"stop": {"oneOf": [{"type": "boolean"}, {"type": "string", "maxLength": 4}]}},
    {"knots": {"allOf": [{"type": "integer"}, {"minimum": 10}, {"maximum": 19}]}},
    {"cargo": {"$ref": "#/$defs/Crate"}},
    {"port of call": {"type": "string"}, "größe": {"type": "integer"}},
]
CRATE = {"type": "object", "properties": {"inner": {"$ref": "#/$defs/Crate"}}, "additionalProperties": False}


@pytest.mark.parametrize("stream", [False, True])
async def test_every_client_library_completes_a_tool_loop(cluster, stream):
    for berths, answer in await asyncio.gather(
        *(loop(cluster.url, cluster.model, stream) for loop in TOOL_LOOPS)
    ):
        assert berths in ([3], [8]) and answer.strip()


async def test_200_forced_calls_validate_or_reach_the_token_limit(cluster):
    async def finish_reasons(seed, properties):
        tool = make_function_spec("log", **properties)
        if "cargo" in properties:
            tool["parameters"]["$defs"] = {"Crate": CRATE}
        tools = make_chat_tools(tool)
        reply = await client.chat.completions.create(
            model=cluster.model,
            messages=[{"role": "user", "content": "Log the ferry's arrival."}],
            tools=tools,
            tool_choice="required" if seed % 2 else tools[0],
            parallel_tool_calls=False,
            n=10,
            seed=seed,
            temperature=1,
            max_tokens=56,
        )
        for choice in reply.choices:
            if choice.finish_reason != "length":
                (call,) = choice.message.tool_calls
                assert call.function.name == "log"
                arguments = json.loads(call.function.arguments)
                jsonschema.validate(arguments, tool["parameters"], format_checker=jsonschema.FormatChecker())
        return [choice.finish_reason for choice in reply.choices]

    async with create_openai_client(cluster.url) as client:
        batches = await asyncio.gather(*(finish_reasons(*case) for case in enumerate(ARGUMENTS)))
    reasons = Counter(reason for batch in batches for reason in batch)
    print(reasons)
    assert reasons["tool_calls"] + reasons["length"] == 200
    assert reasons["tool_calls"] >= 100, "too few calls finished for this to show much"
