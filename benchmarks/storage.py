"""Measures the cost of durable writes, and how item operations and response chains scale.

python -m benchmarks.storage DIRECTORY, where DIRECTORY is on the disk to measure.
"""

import asyncio
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import redis
import uvloop

from kvferry.cluster.host import make_run_directory
from kvferry.cluster.private_redis import PrivateRedis, find_redis
from tests.support.gateway import run_scripted_gateway
from tests.support.redis_server import RedisServer
from tests.support.stored_data import create_conversation, make_items


async def measure_median_ms(send_request, count):
    latencies_s = []
    for _ in range(count):
        start = time.perf_counter()
        await send_request()
        latencies_s.append(time.perf_counter() - start)
    return 1000 * statistics.median(latencies_s)


async def measure_appends(name, storage_url, count):
    async with run_scripted_gateway(storage_url=storage_url) as api:
        path, body = await create_conversation(api), make_items("x" * 1000)
        latency_ms = await measure_median_ms(lambda: api.post(path, body), count)
        start = time.perf_counter()
        await asyncio.gather(
            *(measure_median_ms(lambda: api.post(path, body), count // 5) for _ in range(64))
        )
        rate = 64 * (count // 5) / (time.perf_counter() - start)
    print(f"{name}: append of 1 kB {latency_ms:.2f} ms; {rate:,.0f} appends/s from 64 clients")


async def measure_item_operations(api, batch_count):
    path = await create_conversation(api)
    for _ in range(batch_count):
        page = await api.post(path, make_items(*["x" * 3200] * 20))
    item_ids = [item["id"] for item in page["data"]]
    operations = {
        "page of one": lambda: api.get(f"{path}?limit=1&after={item_ids[0]}"),
        "item": lambda: api.get(f"{path}/{item_ids[0]}"),
        "append": lambda: api.post(path, make_items("x")),
        "delete": lambda: api.request("DELETE", f"{path}/{item_ids.pop()}"),
    }
    results = [f"{name} {await measure_median_ms(send, 19):.2f} ms" for name, send in operations.items()]
    print(f"{20 * batch_count} items of 3.3 kB: {', '.join(results)}")


async def measure_chain(api, client):
    response_id = None
    for turn in range(1, 601):
        body = {"input": "Ahoy", "previous_response_id": response_id}
        response_id = (await api.post("/v1/responses", body))["id"]
        if turn in (60, 600):
            print(f"{turn} turns: {sum(map(client.strlen, client.keys('*:resp_*'))):,} bytes")


async def main(directory):
    for name, options, count in (
        ("no persistence", (), 300),
        ("appendfsync everysec", ("--appendonly", "yes"), 10),
    ):
        with RedisServer(*options, directory=tempfile.mkdtemp(dir=directory)) as server:
            await measure_appends(name, server.url, count)
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, run_directory := make_run_directory())
        private = PrivateRedis(find_redis(), directory, run_directory)
        stack.callback(private.stop)
        private.wait_until_loaded()
        await measure_appends("private Redis", private.storage_url, 300)
        async with run_scripted_gateway(
            storage_url=private.storage_url, cluster={"max_model_len": 32768}
        ) as api:
            for batch_count in 1, 1000:
                await measure_item_operations(api, batch_count)
            await measure_chain(api, stack.enter_context(redis.Redis.from_url(private.storage_url)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as name:
        uvloop.run(main(Path(name)))
