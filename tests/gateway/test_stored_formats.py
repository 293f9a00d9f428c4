"""Records of every released format load without data loss."""

import asyncio

import pytest
import redis

from kvferry.gateway.storage import conversations
from tests.support.gateway import run_scripted_gateway
from tests.support.stored_data import RED_KEY, list_all_items, make_items, read_sample, run_commands


@pytest.mark.parametrize("format_version", [1, 2])
async def test_sample_loads_completely(redis_url, format_version):
    """Both samples hold the same conversation and responses."""
    with redis.Redis.from_url(redis_url) as client:
        run_commands(client, read_sample(format_version))
    (_, _, header, *items), _, (_, _, last) = read_sample(1)
    path, response_id = f"/v1/conversations/{header['id']}", last["response"]["id"]
    async with run_scripted_gateway(api_keys=("red",), cluster={"redis_url": redis_url}) as api:
        assert (await api.get(path, headers=RED_KEY))["metadata"] == {"port": "Tromsø"}
        assert (await api.get(f"{path}/items?order=asc", headers=RED_KEY))["data"] == items
        assert await api.get(f"/v1/responses/{response_id}", headers=RED_KEY) == last["response"]
        await api.post("/v1/responses", {"input": "Go on.", "conversation": header["id"]}, headers=RED_KEY)
        assert all(text in api.last_prompt for text in ["Dock at three.", '"berth": 3', "Moored."])
        for _ in range(3):
            body = {"input": "Go on.", "previous_response_id": response_id}
            response_id = (await api.post("/v1/responses", body, headers=RED_KEY))["id"]
            assert all(text in api.last_prompt for text in ["How is the tide?", "Slack water.", "At noon."])
        assert api.last_prompt.count("Go on.") == 3


def store_long_format_1_conversation(client):
    """Return its key, its items' path and its items, in which every ID occurs several times."""
    (_, key, header, item, *_), *_ = read_sample(1)
    items = [item | {"id": f"msg_港{index % 250}", "index": index} for index in range(700)]
    run_commands(client, [["RPUSH", key, header, *items]])
    return key, f"/v1/conversations/{header['id']}/items", items


async def test_concurrent_requests_migrate_once_and_duplicate_ids_become_unique(redis_url):
    with redis.Redis.from_url(redis_url) as client:
        key, path, stored_items = store_long_format_1_conversation(client)
        async with run_scripted_gateway(api_keys=("red",), cluster={"redis_url": redis_url}) as api:
            await asyncio.gather(*(api.post(path, make_items("new"), headers=RED_KEY) for _ in range(5)))
            items = await list_all_items(api, path, headers=RED_KEY)
        assert [item.get("index") for item in items] == [*range(700), *[None] * 5]
        assert items[:250] == stored_items[:250]
        assert client.llen(key) == 1 and all(client.ttl(name) > 0 for name in client.keys(f"{key}*"))


@pytest.mark.parametrize("migrated_batch_count", [0, 1, 2])
async def test_partial_migration_is_readable_while_redis_is_full(redis_url, migrated_batch_count):
    with redis.Redis.from_url(redis_url) as client:
        key, path, _ = store_long_format_1_conversation(client)
        for _ in range(migrated_batch_count):
            script = "local record = KEYS[1] local function restart_expiry() end"
            client.eval(script + conversations._MIGRATE_BATCH, 1, key)
        client.config_set("maxmemory", 1)
        async with run_scripted_gateway(api_keys=("red",), cluster={"redis_url": redis_url}) as api:
            items = await list_all_items(api, path, "desc", headers=RED_KEY)
            assert [item["index"] for item in items] == [*reversed(range(700))]
            assert await api.get(f"{path}/{items[0]['id']}", headers=RED_KEY) == items[0]
            assert client.llen(key) > 1
            client.config_set("maxmemory", 0)
            assert await list_all_items(api, path, "desc", headers=RED_KEY) == items
            assert client.llen(key) == 1
