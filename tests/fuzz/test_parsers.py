"""Corrupted input gives a result or the parser's own error, and agrees with an oracle if one exists."""

import gzip
import itertools
import json
from contextlib import suppress

import pytest
from google.protobuf.message import DecodeError

from kvferry.bench.trace import read_trace, trace_to_conversations
from kvferry.bench.workload import BenchError
from kvferry.chat.request import OutputFormat, Tool
from kvferry.core.errors import RequestError, StartupError
from kvferry.gateway import limits
from kvferry.gateway.auth.tenants import read_tenants
from kvferry.gateway.grpc import transport
from kvferry.gateway.grpc.requests import to_request
from kvferry.v1.chat_pb2 import ChatRequest
from tests.support.chat_models import FORMATS, TAGS, TOOLS, make_cached_model_factory, write_call

SYNTAX_FRAGMENTS = [*'"\\{}[],:<>=/ \n\0-', "\\u", "\\ud800", "null", "1e999", "9" * 30, "港", "🦭"]
KEYWORDS = ["type", "properties", "required", "items", "$ref", "$defs", "anyOf", "allOf", "oneOf", "enum"]
KEYWORDS += ["const", "additionalProperties", "pattern", "format", "minLength", "maxLength", "minimum", "a"]
WORDS = ["string", "object", "array", "integer", "null", "#", "#/$defs/a", "#/properties/a", "a", "(", "date"]


@pytest.fixture(scope="module")
def make_model(tmp_path_factory):
    return make_cached_model_factory(tmp_path_factory)


def corrupt_bytes(rng, data, fragments=SYNTAX_FRAGMENTS):
    for _ in range(rng.randint(0, 3)):
        start = rng.randint(0, len(data))
        end = min(start + rng.choice([0, 1, 1, 5, 50]), len(data))
        filler = rng.choice([b"", rng.choice(fragments).encode(), rng.randbytes(1), data[start:end] * 2])
        data = data[:start] + filler + data[end:]
    return data


def generate_json_value(rng, words, keys, depth=4):
    kind = rng.randrange(7 if depth else 3)
    if kind < 3:
        return rng.choice(words) if kind else rng.choice([None, True, False, 0, -1, 2.5, 7, 10**20])
    children = [generate_json_value(rng, words, keys, depth - 1) for _ in range(rng.randrange(4))]
    return children if kind == 3 else {rng.choice(keys): child for child in children}


@pytest.mark.parametrize("tool_format", FORMATS)
def test_tool_call_decoding_is_independent_of_chunking(make_model, generate_rngs, tool_format):
    for rng in generate_rngs(40):
        model = make_model(tool_format, tags=rng.random() < 0.5)
        call = write_call(
            tool_format,
            rng.choice(["label", "dock"]),
            {"text": generate_json_value(rng, SYNTAX_FRAGMENTS, SYNTAX_FRAGMENTS, 2)},
        )
        text = corrupt_bytes(rng, call.encode() * rng.randint(1, 2), [*SYNTAX_FRAGMENTS, *TAGS]).decode(
            errors="replace"
        )
        fields = {"tools": TOOLS, "finish": rng.choice(["stop", "length"])}
        unchunked = model.decode_output(text or " ", **fields)
        assert (
            model.decode_output(text or " ", chunks=itertools.repeat(1), **fields).to_tuple()
            == unchunked.to_tuple()
        )
        json.dumps(unchunked.to_tuple(), ensure_ascii=False).encode()


@pytest.mark.parametrize("tool_format", FORMATS)
def test_schema_is_rejected_or_compiles_on_a_worker(make_model, generate_rngs, tool_format):
    model, num_accepted, num_refused = make_model(tool_format), 0, 0
    for rng in generate_rngs(60):
        part = {
            rng.choice(KEYWORDS): generate_json_value(rng, WORDS, KEYWORDS, 3)
            for _ in range(rng.randint(1, 2))
        }
        schema = rng.choice([part, {"properties": {"a": part}, "$defs": {"a": part}}])
        tools = (Tool(name="t", parameters=schema, strict=rng.random() < 0.5),)
        fields = rng.choice(
            [{"tools": tools}, {"output_format": OutputFormat("json_schema", json.dumps(schema))}]
        )
        try:
            grammar_state = model.create_grammar_state(**fields)
        except RequestError:
            num_refused += 1
            continue
        num_accepted += 1
        assert model.get_allowed_tokens(grammar_state)[0]
        assert grammar_state.error is None
        if "tools" in fields:
            model.decode_output(
                write_call(tool_format, "t", {"a": generate_json_value(rng, WORDS, WORDS, 1)}), **fields
            )
    assert num_accepted >= 15
    assert num_refused >= 10


def test_json_limits_agree_with_a_traversal_of_the_value(monkeypatch, generate_rngs):
    def measure_value(value):
        """Return the numbers of containers, commas and strings in `value`, and its depth."""
        if not isinstance(value, list | dict):
            return 0, 0, int(isinstance(value, str)), 0
        keys, children = (len(value), value.values()) if isinstance(value, dict) else (0, value)
        containers, commas, strings, depths = zip((0, 0, 0, 0), *map(measure_value, children), strict=True)
        return 1 + sum(containers), max(len(value) - 1, 0) + sum(commas), keys + sum(strings), 1 + max(depths)

    bounds = {"MAX_CONTAINERS": 6, "MAX_VALUES": 5, "MAX_STRINGS": 8, "MAX_NESTING": 3}
    for name, bound in bounds.items():
        monkeypatch.setattr(limits, name, bound)
    for rng in generate_rngs(2000):
        words = ["".join(rng.choices(SYNTAX_FRAGMENTS, k=rng.randrange(4))) for _ in range(5)]
        value = generate_json_value(rng, words, words)
        data = json.dumps(value, ensure_ascii=rng.random() < 0.5).encode().ljust(20)
        if any(actual > bound for actual, bound in zip(measure_value(value), bounds.values(), strict=True)):
            with pytest.raises(RequestError, match="more than"):
                limits.decode_json(data, object, "it")
        else:
            assert limits.decode_json(data, object, "it") == value
        with suppress(RequestError):
            assert limits.decode_json(data := corrupt_bytes(rng, data), object, "it") == json.loads(data)


def test_counting_a_messages_fields_accepts_what_protobuf_does(monkeypatch, generate_rngs):
    messages = [{"role": 3, "content": "Ahoy" * 50, "tool_calls": [{"name": "dock"}] * 3}] * 2
    sampling = {"temperature": 0.5, "seed": -1, "logit_bias": {5: 1}}
    data = ChatRequest(messages=messages, sampling=sampling, stop_token_ids=[1, 2]).SerializeToString()
    monkeypatch.setattr(transport, "MAX_FIELDS", 24)
    with pytest.raises(RequestError, match="more than 24 fields"):
        transport._parse_message(data, ChatRequest)
    monkeypatch.setattr(transport, "MAX_FIELDS", 25)
    assert transport._parse_message(data, ChatRequest) == ChatRequest.FromString(data)
    monkeypatch.setattr(transport, "MAX_FIELDS", 150)
    for rng in generate_rngs(2000):
        corrupted = corrupt_bytes(rng, data)
        with suppress(RequestError):
            to_request(transport._parse_message(corrupted, ChatRequest), "")
        with suppress(DecodeError):
            clean = ChatRequest.FromString(corrupted)
            clean.DiscardUnknownFields()
            transport._parse_message(clean.SerializeToString(), ChatRequest)


def test_corrupted_trace_is_parsed_or_rejected(tmp_path, generate_rngs):
    line = b'{"timestamp": 5, "input_length": 600, "output_length": 7, "hash_ids": [1, 2]}\n'
    for rng in generate_rngs(300):
        path = tmp_path / rng.choice(["trace", "trace.gz"])
        path.write_bytes(corrupt_bytes(rng, gzip.compress(line * 2, mtime=0) if path.suffix else line * 2))
        with suppress(BenchError):
            for conversation in trace_to_conversations(read_trace(path, 512), 512, 1):
                assert conversation.turns[0].output_tokens >= 1


def test_corrupted_keys_file_never_disables_authentication(tmp_path, generate_rngs):
    for rng in generate_rngs(300):
        (tmp_path / "keys").write_bytes(corrupt_bytes(rng, b'[a]\nkeys = ["k"]\ntokens_per_minute = 5\n'))
        with suppress(StartupError):
            assert read_tenants(keys_file=tmp_path / "keys")
