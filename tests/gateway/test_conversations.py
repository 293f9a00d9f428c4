import asyncio

import openai
import pytest
import redis

from tests.support.gateway import run_scripted_gateway
from tests.support.tool_loops import create_openai_client

pytestmark = pytest.mark.asyncio(loop_scope="module")


def make_user_messages(*texts):
    return [{"role": "user", "content": text} for text in texts]


async def collect_texts(items):
    return [item.content[0].text async for item in items]


async def test_items_are_ordered_paged_and_deleted(api):
    async with create_openai_client(api.url) as client:
        items = client.conversations.items
        conversation = await client.conversations.create(items=make_user_messages("a", "b", "c"))
        added = await items.create(
            conversation.id, items=[item | {"id": "same"} for item in make_user_messages("d", "e")]
        )
        assert await collect_texts(items.list(conversation.id, limit=2)) == list("edcba")
        assert await collect_texts(items.list(conversation.id, limit=2, order="asc")) == list("abcde")
        assert await items.retrieve(added.last_id, conversation_id=conversation.id) == added.data[1]
        await items.delete(added.first_id, conversation_id=conversation.id)
        assert await collect_texts(items.list(conversation.id)) == list("ecba")
        assert (await client.conversations.delete(conversation.id)).deleted
        with pytest.raises(openai.NotFoundError):
            await items.create(conversation.id, items=make_user_messages("f"))


async def test_concurrent_metadata_updates_merge(api):
    path = (
        "/v1/conversations/" + (await api.post("/v1/conversations", {"metadata": {"a": "1", "b": "2"}}))["id"]
    )
    changes = [{"a": None}, *({f"k{i}": "港"} for i in range(15))]
    await api.post(path, {"metadata": changes[0]})
    await asyncio.gather(*(api.post(path, {"metadata": change}) for change in changes[1:]))
    assert (await api.get(path))["metadata"] == {"b": "2"} | {f"k{i}": "港" for i in range(15)}
    await api.post(path, {"metadata": {"seventeenth": "x"}}, status=400)


async def test_response_reads_and_extends_its_conversation(api):
    conversation = (await api.post("/v1/conversations", {"items": make_user_messages("first")}))["id"]
    api.queue_replies("herring", RuntimeError("sunk"), "cod")
    first_response = await api.post("/v1/responses", {"conversation": conversation, "input": "second"})
    await api.post("/v1/responses", {"conversation": conversation, "input": "lost"}, status=500)
    await api.post("/v1/responses", {"conversation": {"id": conversation}, "input": "third", "stream": True})
    assert all(word in api.last_prompt for word in ("first", "second", "herring", "third"))
    items = (await api.get(f"/v1/conversations/{conversation}/items?order=asc"))["data"]
    assert [item["content"][0]["text"] for item in items] == ["first", "second", "herring", "third", "cod"]
    await api.post("/v1/responses", {"previous_response_id": first_response["id"], "input": "fork"})
    assert [api.last_prompt.count(word) for word in ("first", "second", "herring", "third")] == [1, 1, 1, 0]


async def test_limits_and_bad_queries(api):
    await api.post("/v1/conversations", {"items": make_user_messages(*"x" * 21)}, status=400)
    await api.post("/v1/conversations", {"metadata": {"k": "v" * 513}}, status=400)
    path = f"/v1/conversations/{(await api.post('/v1/conversations', None))['id']}/items"
    for query in ("limit=0", "limit=101", "limit=²", "order=up"):
        await api.get(f"{path}?{query}", status=400)
    await api.get(f"{path}?after=nothing", status=404)


async def test_records_survive_restart_renew_their_ttl_and_are_versioned(redis_url):
    settings = {"cluster": {"redis_url": redis_url}, "conversation_ttl_s": 5000, "response_ttl_s": 900}
    async with run_scripted_gateway(**settings) as api:
        conversation = await api.post("/v1/conversations", {"metadata": {"a": "1"}})
        response = await api.post("/v1/responses", {"input": "Ahoy"})
    with redis.Redis.from_url(redis_url) as redis_client:
        async with run_scripted_gateway(**settings) as api:
            for kind, record, ttl in (("conversations", conversation, 5000), ("responses", response, 900)):
                (key,) = redis_client.keys(f"*:{record['id']}")
                assert ttl - 100 < redis_client.ttl(key) <= ttl
                redis_client.expire(key, 100)
                assert await api.get(f"/v1/{kind}/{record['id']}") == record
                assert redis_client.ttl(key) > 100
            redis_client.set(key, '{"format": 3}')
            assert (
                "format 3"
                in (await api.get(f"/v1/responses/{response['id']}", status=409))["error"]["message"]
            )


@pytest.mark.parametrize("had_redis", [False, True])
async def test_only_storage_requests_fail_without_redis(redis_server, had_redis):
    async with run_scripted_gateway(cluster={"redis_url": redis_server.url if had_redis else None}) as api:
        redis_server.stop()
        assert "Redis" in (await api.post("/v1/conversations", {}, status=503))["error"]["message"]
        for field in ({"store": True}, {"previous_response_id": "resp_" + "0" * 32}):
            await api.post("/v1/responses", {"input": "Ahoy", **field}, status=503)
        assert not api.worker.requests
        response = await api.post("/v1/responses", {"input": "Ahoy"})
        assert (response["status"], response["store"]) == ("completed", False)


async def test_redis_restart_fails_no_request(redis_server):
    async with run_scripted_gateway(cluster={"redis_url": redis_server.url}) as api:
        await api.post("/v1/conversations", {})
        redis_server.stop()
        redis_server.start()
        assert (await api.post("/v1/conversations", {}))["object"] == "conversation"
