"""Durability of stored data, with a real gateway, real Redis processes and a real small file system."""

import asyncio
import fcntl
import logging
import secrets
import shutil
from contextlib import ExitStack, asynccontextmanager

import psutil
import pytest
import redis

from kvferry.cluster import storage_redis
from kvferry.cluster.host import make_run_directory
from kvferry.cluster.private_redis import PrivateRedis, find_redis
from kvferry.cluster.redis_recovery import find_active_aof
from kvferry.core.errors import StartupError
from kvferry.gateway.storage import connection
from kvferry.receipts.ledger import LedgerConfig
from tests.support.gateway import run_scripted_gateway
from tests.support.redis_server import RedisServer
from tests.support.small_disk import fill_disk, mount_small_disk
from tests.support.stored_data import (
    RED_KEY,
    create_conversation,
    get_status,
    list_all_items,
    list_texts,
    make_items,
    read_sample,
    run_commands,
    wait_for_status,
)
from tests.support.waiting import wait_until


@pytest.fixture
def small_disk():
    with mount_small_disk() as directory:
        yield directory


def start_redis(stack, data_dir):
    stack.callback(shutil.rmtree, run_directory := make_run_directory())
    server = PrivateRedis(find_redis(), data_dir, run_directory)
    stack.callback(server.stop)
    server.wait_until_loaded()
    return server


@asynccontextmanager
async def serve_directory(data_dir, **settings):
    with ExitStack() as stack:
        server = start_redis(stack, data_dir)
        async with run_scripted_gateway(
            cluster={"redis_url": server.url}, storage_url=server.storage_url, **settings
        ) as api:
            with redis.Redis.from_url(server.storage_url) as api.storage:
                api.redis = server
                yield api


def get_storage_pid(api):
    return api.storage.info("server")["process_id"]


async def test_only_stored_data_is_written_to_disk_and_each_write_is_fsynced(tmp_path):
    async with serve_directory(tmp_path) as api:
        assert api.storage.config_get("appendfsync") == {"appendfsync": "always"}
        path = await create_conversation(api, "first")
        aof_bytes = (aof_path := find_active_aof(api.redis.directory)).stat().st_size
        await api.get(f"/v1/receipts/{(await api.chat())['id']}")
        assert await list_texts(api, path) == ["first"]
        assert aof_path.stat().st_size == aof_bytes
        assert all(key.startswith(b"kvferry:conv:") for key in api.storage.scan_iter())
        assert api.redis.directory.stat().st_mode & 0o777 == 0o700
        psutil.Process(get_storage_pid(api)).kill()
        await wait_for_status(api, 200, "POST", path, make_items("second"))
        assert await list_texts(api, path) == ["first", "second"]


async def test_a_full_disk_refuses_writes_serves_reads_and_loses_nothing(small_disk):
    ledger = LedgerConfig(directory=str(small_disk / "ledger"))
    async with serve_directory(small_disk, ledger=ledger) as api:
        path, expected_texts = await create_conversation(api, "first"), ["first"]
        response = await api.post("/v1/responses", {"input": "Ahoy", "store": True})
        storage_pid = get_storage_pid(api)
        filler_path = fill_disk(small_disk)
        while (status := await get_status(api, "POST", path, make_items(text := "x" * 500))) == 200:
            expected_texts.append(text)
            await asyncio.sleep(0.01)
        assert status == 429 and await list_texts(api, path) == expected_texts
        for body in {"store": True}, {"conversation": path.split("/")[3]}:
            reply = await api.post("/v1/responses", {"input": "Ahoy", "stream": True} | body, status=429)
            assert reply["error"]["code"] == "storage_full"
        assert (await api.post("/v1/responses", {"input": "Ahoy"}))["store"] is False
        assert get_storage_pid(api) == storage_pid
        with redis.Redis.from_url(api.redis.url) as cache:
            assert cache.set("index", "writable")

    shutil.rmtree(ledger.directory)
    fill_disk(small_disk)
    async with serve_directory(small_disk, ledger=ledger) as api:
        assert await list_texts(api, path) == expected_texts
        assert await api.get(f"/v1/responses/{response['id']}") == response
        chat_id = (await api.chat())["id"]
        filler_path.unlink()
        await wait_for_status(api, 200, "POST", path, make_items("last"))
        assert api.storage.config_get("appendfsync") == {"appendfsync": "always"}
    assert any(chat_id in file.read_text() for file in small_disk.glob("ledger/*/*.jsonl"))


async def test_a_failed_expiry_or_deletion_on_a_full_disk_does_not_end_reads(small_disk, monkeypatch):
    monkeypatch.setattr(connection, "_FSYNC_TIMEOUT_MS", 200)
    async with serve_directory(small_disk) as api:
        path = await create_conversation(api, "first")
        storage_pid = get_storage_pid(api)
        api.storage.set(large_key := "x" * 300_000, "")  # its deletion exceeds the AOF's preallocation
        fill_disk(small_disk)
        await wait_until(lambda: api.storage.config_get("appendfsync") == {"appendfsync": "everysec"})
        api.storage.pexpire(large_key, 1)
        await wait_until(lambda: api.storage.info("persistence")["aof_last_write_status"] == "err")
        assert await list_texts(api, path) == ["first"]
        await api.request("DELETE", path.removesuffix("/items"), status=429)
        assert get_storage_pid(api) == storage_pid


async def test_stored_data_stops_before_the_disk_is_full_and_deletion_makes_room(small_disk):
    async with serve_directory(small_disk) as api:
        storage_pid, path = get_storage_pid(api), await create_conversation(api)
        await api.post(path, make_items(secrets.token_hex(4 << 20)), status=429)
        await wait_for_status(api, 200, "POST", path, make_items("small"))
        while (status := await get_status(api, "POST", path, make_items(secrets.token_hex(25_000)))) == 200:
            await asyncio.sleep(0.005)
        assert status == 429 and len(await list_texts(api, path)) > 10
        assert shutil.disk_usage(small_disk).free > 0
        await api.request("DELETE", path.removesuffix("/items"))
        await wait_for_status(api, 200, "POST", "/v1/conversations", make_items(secrets.token_hex(100_000)))
        assert get_storage_pid(api) == storage_pid


async def test_an_unused_disk_tier_gives_its_space_to_stored_data(small_disk):
    async with serve_directory(small_disk):
        (cache_directory := small_disk / "kv/v1-1").mkdir(parents=True)
        (cache_directory / "index").touch()
    fill_disk(small_disk).rename(cache_directory / "blocks")
    async with serve_directory(small_disk) as api:
        await create_conversation(api, "first")


async def test_every_whole_record_survives_a_torn_aof(tmp_path):
    async with serve_directory(tmp_path) as api:
        path = await create_conversation(api, "first")
        await api.post(path, make_items("second"))
        whole = (aof_path := find_active_aof(api.redis.directory)).read_bytes()
        await api.post(path, make_items("unacknowledged"))
        last_transaction = aof_path.read_bytes().removeprefix(whole)
    inside_value = last_transaction.index(b"unacknowledged")
    torn_tails = [
        bytes(4096),
        bytes(1 << 20),
        b"\xffgarbage\n" * 100,
        last_transaction[:inside_value],
        last_transaction[:inside_value] + bytes(4096),
        last_transaction[:-5] + bytes(5),
        bytes(20) + last_transaction[20:],
    ]
    for torn_tail in torn_tails:
        aof_path.write_bytes(whole + torn_tail)
        async with serve_directory(tmp_path) as api:
            assert await list_texts(api, path) == ["first", "second"]
        assert aof_path.read_bytes() == whole

    aof_path.write_bytes(damaged := whole[:50] + bytes(20) + whole[70:])
    with ExitStack() as stack, pytest.raises(StartupError, match="later writes follow the damage"):
        start_redis(stack, tmp_path)
    assert aof_path.read_bytes() == damaged


async def test_servers_on_one_data_directory_share_their_conversations_and_take_over(tmp_path):
    with ExitStack() as stack:
        old_server = start_redis(stack, tmp_path)
        async with (
            run_scripted_gateway(storage_url=old_server.storage_url) as old_api,
            serve_directory(tmp_path) as second_api,
            serve_directory(tmp_path) as third_api,
        ):
            path = await create_conversation(old_api, "first")
            await second_api.post(path, make_items("second"))
            assert await list_texts(old_api, path) == ["first", "second"]
            old_server.stop()
            for api in second_api, third_api:
                await wait_for_status(api, 200, "GET", path)
                assert await list_texts(api, path) == ["first", "second"]
    assert [directory.name for directory in tmp_path.iterdir()] == ["redis"]


@pytest.mark.parametrize("name", ["redis", "redis-2"])
def test_a_directory_that_an_unreachable_server_holds_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(storage_redis, "LOCK_TIMEOUT_S", 0.2)
    (tmp_path / name).mkdir()
    with (tmp_path / name / "lock").open("a") as lock_file, ExitStack() as stack:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        with pytest.raises(StartupError, match=f"Another server has held .*/{name} "):
            start_redis(stack, tmp_path)


async def test_the_numbered_directories_of_release_0_1_are_merged(tmp_path):
    sample = read_sample(1)
    for name, command in zip(["redis-2", "redis", "redis-10"], sample, strict=True):
        (directory := tmp_path / name).mkdir()
        with (
            RedisServer("--appendonly", "yes", directory=directory) as server,
            redis.Redis.from_url(server.url) as client,
        ):
            sizes_key = f"{command[1].rpartition(':')[0]}:sizes"
            quota_commands = [
                ["HSET", sizes_key, command[1], 900, "total", 900],
                ["EXPIRE", command[1], 5000],
            ]
            run_commands(client, [command, *quota_commands])
            client.shutdown()
        with find_active_aof(directory).open("ab") as aof:
            aof.write(bytes(4096))
    (_, conversation_key, header, *items), _, (_, response_key, last) = sample
    async with serve_directory(tmp_path, api_keys=("red",)) as api:
        assert 4900 < api.storage.ttl(conversation_key) <= 5000
        assert api.storage.hget(f"{response_key.rpartition(':')[0]}:sizes", "total") == b"1800"
        assert await list_all_items(api, f"/v1/conversations/{header['id']}/items", headers=RED_KEY) == items
        body = {"input": "Go on.", "previous_response_id": last["response"]["id"]}
        await api.post("/v1/responses", body, headers=RED_KEY)
        assert "How is the tide?" in api.last_prompt and "At noon." in api.last_prompt
    assert [directory.name for directory in tmp_path.iterdir()] == ["redis"]


async def test_a_users_redis_with_periodic_fsync_acknowledges_only_what_is_on_disk(small_disk, monkeypatch):
    with RedisServer("--appendonly", "yes", directory=small_disk) as server:
        async with run_scripted_gateway(storage_url=server.url) as api:
            paths = await asyncio.gather(*(create_conversation(api, "first") for _ in range(100)))
            monkeypatch.setattr(connection, "_FSYNC_TIMEOUT_MS", 1200)
            fill_disk(small_disk)
            body = {"input": "x" * 5000, "stream": True, "conversation": paths[0].split("/")[3]}
            assert (await api.post("/v1/responses", body))[-1]["type"] == "response.failed"
            await api.post(paths[1], make_items("refused"), status=429)
            assert await list_texts(api, paths[1]) == ["first"]


@pytest.mark.parametrize("options", [(), ("--appendonly", "yes", "--appendfsync", "no")])
async def test_a_users_redis_that_is_not_durable_works_with_one_warning(options, caplog):
    with RedisServer(*options) as server:
        async with run_scripted_gateway(storage_url=server.url) as api:
            await asyncio.gather(*(create_conversation(api, "first") for _ in range(20)))
    [warning] = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert "a crash may lose stored conversations" in warning
