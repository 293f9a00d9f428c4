"""Faults of the data directory. They require the cluster's `--data-dir` to be a small tmpfs."""

import shutil
from itertools import pairwise
from pathlib import Path

import openai

from kvferry.cluster.redis_recovery import find_active_aof
from tests.chaos.faults import FaultInjector, find_processes
from tests.support.server import filter_running, wait_until
from tests.support.small_disk import fill_disk
from tests.support.stored_data import make_items

_MAX_DISK_BYTES = 256 << 20


class StorageFaults(FaultInjector):
    """After each, a conversation holds exactly the items whose append was acknowledged."""

    def fill_data_disk(self):
        data_dir = self._get_data_dir()
        assert shutil.disk_usage(data_dir).total <= _MAX_DISK_BYTES, f"{data_dir} is not a small tmpfs"
        path, expected_texts = self._create_conversation(), []

        def is_append_refused():
            fill_disk(data_dir)  # again, as the disk tier gives its space back
            text = str(len(expected_texts))
            status = self._append_item(path, text)
            expected_texts.extend([text] * (status == 200))
            return status == 429

        wait_until(is_append_refused)
        assert self._read_texts(path) == expected_texts
        self._kill_storage_redis(path)
        assert self._read_texts(path) == expected_texts
        (data_dir / "filler").unlink()
        wait_until(lambda: self._append_item(path, "last") == 200)

    def tear_aof(self):
        path = self._create_conversation()
        assert self._append_item(path, "acknowledged") == 200
        [process] = find_processes(self._server, "storage.sock")
        process.suspend()
        with find_active_aof(self._get_data_dir() / "redis").open("ab") as aof:
            aof.write(b"*1\r\n$5\r\nMULTI\r\n*3\r\n$3\r\nSET" + bytes(4096))
        self._kill_storage_redis(path)
        assert self._read_texts(path) == ["acknowledged"]

    def _get_data_dir(self):
        options = reversed(self._server.process.args)
        return Path(next(value for value, flag in pairwise(options) if flag == "--data-dir"))

    def _create_conversation(self):
        return f"/v1/conversations/{self._post('/v1/conversations', {}).json()['id']}/items"

    def _append_item(self, path, text):
        return self._post(path, make_items(text)).status_code

    def _post(self, path, body):
        headers = {"Authorization": f"Bearer {self._server.api_key}"}
        with openai.DefaultHttpxClient(trust_env=False) as client:
            return client.post(self._server.url + path, json=body, headers=headers)

    def _read_texts(self, path):
        return [
            item["content"][0]["text"]
            for item in self._server.request_json(f"{path}?order=asc&limit=100")["data"]
        ]

    def _kill_storage_redis(self, path):
        [process] = find_processes(self._server, "storage.sock")
        process.kill()
        wait_until(lambda: not filter_running([process]) and self._server.get_status(path) == 200)
