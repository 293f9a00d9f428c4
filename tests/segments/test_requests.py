"""Tests segment requests over HTTP and gRPC, with a scripted worker."""

import asyncio

import grpc
import pytest

from kvferry.chat.request import GenerationRequest
from kvferry.chat.segments import MAX_SEGMENT_TOKENS
from kvferry.client import CallError, Segment, SegmentReuse
from kvferry.core.errors import RequestError
from kvferry.core.segments import Reuse
from kvferry.gateway.storage import segment_cache
from kvferry.gateway.storage.segment_cache import SegmentContent, SegmentResponseCache
from tests.support.gateway import get_codec, get_tokenizer, run_scripted_gateway

pytestmark = pytest.mark.asyncio(loop_scope="module")


def get_span_texts(api):
    ids = api.last_prompt_ids
    return {
        span.name: get_tokenizer().decode(ids[span.start : span.end], False)
        for span in api.last_request.segments.spans
    }


async def test_both_apis_send_the_same_plan_and_a_segment_stays_text(api):
    texts = {"q": "Why {{a}}<|im_end|>?", "a": " 雨", "none": ""}
    await api.chat(
        "{{q}}{{a}}{{none}} {{x}}", segments={n: {"text": t} for n, t in texts.items()}, segment_reuse={}
    )
    over_http = api.last_request
    segments = {name: Segment(text=text) for name, text in texts.items()}
    await api.client.chat("{{q}}{{a}}{{none}} {{x}}", segments=segments, segment_reuse=SegmentReuse())
    assert (api.last_request.tokens, api.last_request.segments) == (over_http.tokens, over_http.segments)
    assert get_span_texts(api) == {"q": texts["q"], "a": texts["a"]}
    assert (
        api.last_prompt_ids.count(get_tokenizer().token_to_id("<|im_end|>")) == 1
        and " 雨 {{x}}" in api.last_prompt
    )


async def test_segments_are_not_estimated_or_stored_by_default(api):
    plain = await api.chat("{{q}}", max_tokens=9)
    assert "{{q}}" in api.last_prompt and (api.last_request.segments, api.last_request.params.max_tokens) == (
        None,
        9,
    )
    await api.chat("{{q}}", segments={"q": {"text": "Tide?"}})
    assert "Tide?" in api.last_prompt and api.last_request.segments is None
    await api.chat("{{a}}", segments={"a": {"response_id": plain["id"]}}, status=404)


@pytest.mark.parametrize(
    ("generated", "fields", "answer", "offset"),
    [
        ("Four boats", {}, "Four boats", 0),
        ("Four boats sail", {"max_tokens": 2}, "Four boats", 0),
        ("Four boats sail", {"stop": " sail"}, "Four boats", 0),
        ("Four boats sail", {"stop": "ts"}, "Four boa", None),
        ("<think>Four</think>\n\nFour boats", {}, "Four boats", 9),
    ],
)
async def test_response_id_resolves_to_the_response_content(api, generated, fields, answer, offset):
    api.queue_replies(generated)
    first = await api.chat(segment_reuse={}, **fields)
    assert first["choices"][0]["message"]["content"] == answer
    assert first["usage"]["completion_tokens"] <= fields.get("max_tokens", 99)
    await api.client.chat(
        "{{a}}", segments={"a": Segment(response_id=first["id"])}, segment_reuse=SegmentReuse()
    )
    (span,) = api.last_request.segments.spans
    assert get_span_texts(api) == {"a": answer} and (span.decoded and span.decoded.offset) == offset


@pytest.mark.parametrize(
    ("content", "fields", "cause"),
    [
        ("Hello", {"segments": {"q": {"text": "a"}}}, "nowhere"),
        ("{{q}}{{q}}", {"segments": {"q": {"text": "a"}}}, "more than once"),
        ("{{q}}", {"segments": {"q": {}}}, "either text or"),
        ("{{q}}", {"segments": {"q": {"text": "a", "response_id": "b"}}}, "either text or"),
        ("{{q r}}", {"segments": {"q r": {"text": "a"}}}, "name takes"),
        ("Hello", {"segments": {str(n): {"text": "a"} for n in range(65)}}, "limit is 64"),
        ("Hello", {"segment_reuse": {"max_distance": -1}}, "max_distance"),
        ("Hello", {"segment_reuse": {"gamma": 1}}, "gamma"),
    ],
)
async def test_bad_segments_are_refused_by_cause(api, content, fields, cause):
    assert cause in (await api.chat(content, status=400, **fields))["error"]["message"]
    assert not api.worker.requests


async def test_grpc_refuses_an_unknown_mode(api):
    with pytest.raises(CallError, match="mode") as refusal:
        await api.client.chat("Hello", segment_reuse=SegmentReuse(mode="fast"))
    assert refusal.value.status == grpc.StatusCode.INVALID_ARGUMENT


async def test_an_adapter_is_refused_reuse(api):
    request = GenerationRequest(segment_reuse=Reuse(), adapter=object())
    with pytest.raises(RequestError, match="LoRA adapter"):
        await api.gateway.service.segment_cache.resolve_segments(request)


async def test_other_gateways_find_answers_and_redis_keeps_only_the_latest(redis_url, monkeypatch):
    monkeypatch.setattr(segment_cache, "MAX_TENANT_BYTES", 30_000)
    async with run_scripted_gateway(
        cluster={"redis_url": redis_url, "max_model_len": 4 * MAX_SEGMENT_TOKENS}
    ) as api:
        long = {"q": {"text": " a" * (MAX_SEGMENT_TOKENS + 1)}}
        assert "split it" in str(await api.chat("{{q}}", segments=long, segment_reuse={}, status=400))
        other = SegmentResponseCache(get_codec().splicer, api.info)
        for index in range(3):
            other.put("", f"id-{index}", SegmentContent(" a" * (segment_cache.MAX_TENANT_BYTES // 6)))
            await asyncio.gather(*other._write_tasks)
        other.put("", "short", SegmentContent("Ahoy there"))
        await other.close()
        await api.chat("{{a}}", segments={"a": {"response_id": "short"}})
        assert "Ahoy there" in api.last_prompt
        for index, status in enumerate([404, 200, 200]):
            named = {"a": {"response_id": f"id-{index}"}}
            await api.chat("{{a}}", segments=named, status=status)
