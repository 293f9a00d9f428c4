"""Unique item IDs, and costs that do not grow with a conversation."""

import asyncio
import random
from urllib.parse import quote

import redis

from tests.support.gateway import run_scripted_gateway
from tests.support.stored_data import create_conversation, list_all_items, make_items
from tests.support.waiting import wait_until


async def test_overlapping_responses_store_one_id_once(redis_url):
    async with run_scripted_gateway(cluster={"redis_url": redis_url}) as api:
        path = await create_conversation(api)
        item = {"role": "user", "content": "Ahoy", "id": "msg_mine"}
        body = {"conversation": path.split("/")[3], "input": [item]}
        api.worker.step_gate.clear()
        responses = asyncio.gather(*(api.post("/v1/responses", body) for _ in range(4)))
        await wait_until(lambda: len(api.worker.requests) == 4)
        api.worker.step_gate.set()
        pages = [await api.get(f"/v1/responses/{response['id']}/input_items") for response in await responses]
        item_ids = [item["id"] for item in await list_all_items(api, path, limit=1)]
        assert len(item_ids) == 8 and item_ids.count("msg_mine") == 1
        assert {page["first_id"] for page in pages} == set(item_ids[::2])


async def test_random_operations_match_a_list(redis_url):
    rng = random.Random(0)
    candidate_ids = ["a", "b", "total", "0", "(1", "港\0\r\n", "x" * 256, None]
    async with run_scripted_gateway(cluster={"redis_url": redis_url}) as api:
        path, expected_items = await create_conversation(api), []
        for step in range(120):
            if expected_items and rng.random() < 0.4:
                item = expected_items.pop(rng.randrange(len(expected_items)))
                item_path = f"{path}/{quote(item['id'])}"
                assert await api.get(item_path) == item
                await api.request("DELETE", item_path)
                await api.request("DELETE", item_path, status=404)
                await api.get(item_path, status=404)
            else:
                texts = [str(step) * rng.choice([1, 1, 1, 100_000]) for _ in range(rng.randrange(4))]
                items = [item | {"id": rng.choice(candidate_ids)} for item in make_items(*texts)["items"]]
                expected_items += (await api.post(path, {"items": items}))["data"]
            if step % 20 == 0:
                assert await list_all_items(api, path, "asc", rng.randint(1, 30)) == expected_items
                assert await list_all_items(api, path, "desc", rng.randint(1, 30)) == expected_items[::-1]


async def test_item_operations_cost_the_same_in_a_short_and_a_long_conversation(redis_url):
    async def measure_cost(api, client, batch_count):
        path = await create_conversation(api, "first", "second")
        for _ in range(batch_count):
            await api.post(path, make_items(*["x" * 2000] * 20))
        first_id = (await api.get(f"{path}?order=asc&limit=1"))["first_id"]
        client.config_resetstat()
        await api.post(path, {"items": [{"role": "user", "content": "last", "id": first_id}]})
        await api.get(f"{path}?limit=1")
        await api.get(f"{path}?limit=1&order=asc&after={first_id}")
        await api.get(f"{path}/{first_id}")
        await api.request("DELETE", f"{path}/{first_id}")
        stats = client.info("stats")
        return stats["total_commands_processed"], stats["total_net_output_bytes"]

    with redis.Redis.from_url(redis_url) as client:
        async with run_scripted_gateway(storage_url=redis_url) as api:
            short_command_count, short_bytes = await measure_cost(api, client, 1)
            long_command_count, long_bytes = await measure_cost(api, client, 50)
    assert long_command_count == short_command_count and long_bytes < short_bytes + 100


async def test_each_turn_of_a_chain_stores_the_same_number_of_bytes(redis_url):
    async with run_scripted_gateway(storage_url=redis_url) as api:
        response_ids = [None]
        for _ in range(60):
            body = {"input": "Ahoy", "previous_response_id": response_ids[-1]}
            response_ids.append((await api.post("/v1/responses", body))["id"])
        assert api.last_prompt.count("Ahoy") == 60
        with redis.Redis.from_url(redis_url) as client:
            second_bytes, last_bytes = (client.strlen(*client.keys(f"*{response_ids[i]}")) for i in (2, 60))
        assert last_bytes < second_bytes + 10  # The token counts have more digits.
        await api.request("DELETE", f"/v1/responses/{response_ids[30]}")
        error = (await api.post("/v1/responses", body, status=404))["error"]
        assert error["code"] == "previous_response_not_found" and response_ids[30] in error["message"]
