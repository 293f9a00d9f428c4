"""The rendered command of the chart's storage Redis, on a real small file system."""

import os
import secrets
import signal
import subprocess
from contextlib import asynccontextmanager, suppress

import pytest
import redis

from kvferry.cluster.redis_recovery import find_active_aof
from tests.deploy.chart import (
    REDIS_PROGRAM_DIRECTORY,
    get_pod_templates,
    needs_helm,
    render_chart,
    resolve_container_command,
)
from tests.support.gateway import find_free_port, run_scripted_gateway
from tests.support.small_disk import fill_disk, mount_small_disk
from tests.support.stored_data import create_conversation, get_status, list_texts, make_items, wait_for_status
from tests.support.waiting import wait_until

pytestmark = needs_helm


@pytest.fixture(scope="module")
def container():
    objects = render_chart(values={"redis": {"size": "24Mi"}})
    return resolve_container_command(objects, get_pod_templates(objects)["redis"], "127.0.0.1")


def start_container(container, volume, port):
    command, environment = container
    path = f"{os.environ['PATH']}:{REDIS_PROGRAM_DIRECTORY}"
    environment = environment | {"PATH": path, "DATA_DIR": str(volume), "REDIS_PORT": str(port)}
    command = [part.replace("appendonly yes", "bind 127.0.0.1\nappendonly yes") for part in command]
    return subprocess.Popen(command, env=environment, start_new_session=True)


@asynccontextmanager
async def serve_container(container, volume):
    process = start_container(container, volume, port := find_free_port())
    url = f"redis://:{container[1]['REDIS_PASSWORD']}@127.0.0.1:{port}"
    try:
        async with run_scripted_gateway(storage_url=url) as api:
            await wait_for_status(api, 404, "GET", f"/v1/conversations/conv_{'0' * 32}")
            with redis.Redis.from_url(url) as api.storage:
                yield api
        assert process.poll() is None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


async def test_it_refuses_writes_when_memory_or_disk_is_full_and_loses_nothing(container):
    with mount_small_disk(24) as volume:
        async with serve_container(container, volume) as api:
            assert api.storage.config_get("appendfsync") == {"appendfsync": "always"}
            path, large_path = await create_conversation(api, "first"), await create_conversation(api)
            while (
                await get_status(api, "POST", large_path, body := make_items(secrets.token_hex(100_000)))
                == 200
            ):
                pass
            assert (await api.post(large_path, body, status=429))["error"]["code"] == "storage_full"
            await api.request("DELETE", large_path.removesuffix("/items"))
            await wait_for_status(api, 200, "POST", path, make_items("second"))
            filler_path = fill_disk(volume)
            await wait_until(lambda: api.storage.config_get("appendfsync") == {"appendfsync": "everysec"})
            await api.post(path, make_items("refused"), status=429)
        async with serve_container(container, volume) as api:
            assert await list_texts(api, path) == ["first", "second"]
            await api.post(path, make_items("refused"), status=429)
            filler_path.unlink()
            await wait_for_status(api, 200, "POST", path, make_items("third"))


async def test_it_repairs_a_torn_aof_but_not_earlier_damage(container, tmp_path):
    async with serve_container(container, tmp_path) as api:
        path = await create_conversation(api, "first")
        await api.post(path, make_items("second"))
    whole = (aof_path := find_active_aof(tmp_path)).read_bytes()
    last_transaction = whole[whole.rindex(b"*1\r\n$5\r\nMULTI") :]
    for torn_tail in bytes(4096), last_transaction[:200] + bytes(4096):
        aof_path.write_bytes(whole + torn_tail)
        async with serve_container(container, tmp_path) as api:
            assert await list_texts(api, path) == ["first", "second"]
        assert aof_path.read_bytes() == whole
    aof_path.write_bytes(damaged := whole[:50] + bytes(20) + whole[70:])
    assert start_container(container, tmp_path, find_free_port()).wait(30) == 1
    assert aof_path.read_bytes() == damaged
