"""A real `kvferry serve`, run as a user would run it."""

import json
import re
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import suppress

import psutil

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def filter_running(processes):
    def is_running(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if is_running(process)]


class ServerProcess:
    """After `wait_until_ready()`, `url` is its HTTP root and `grpc_address` its HOST:PORT."""

    def __init__(self, directory, model, *flags, env=None, command_prefix=()):
        self.model = str(model)
        self._log_path = directory / "serve.log"
        self._seen_processes = set()
        self.api_key = flags[flags.index("--admin-key") + 1] if "--admin-key" in flags else None
        command = [
            *command_prefix,
            sys.executable,
            "-m",
            "kvferry.cli",
            "serve",
            model,
            "--port",
            0,
            "--grpc-port",
            0,
        ]
        command += ["--data-dir", directory / "data", *flags]
        with self._log_path.open("w") as log:
            self.process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=env)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        for process in filter_running(self._seen_processes):
            process.kill()

    @property
    def log(self):
        return self._log_path.read_text()

    def list_processes(self):
        """Return every descendant process that has been observed, including those that have exited."""
        with suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                self._seen_processes.update(psutil.Process(self.process.pid).children(recursive=True))
        return self._seen_processes

    def wait_until_ready(self):
        def has_started_or_exited():
            time.sleep(0.2)
            self.list_processes()
            return self.process.poll() is not None or "curl " in self.log

        wait_until(has_started_or_exited, timeout_s=400)
        assert self.process.poll() is None, self.log
        self.url, self.grpc_address = re.search(r"HTTP +(\S+)\ngRPC +(\S+)", self.log).groups()
        return self

    def stop(self, number=signal.SIGTERM):
        self.list_processes()
        self.process.send_signal(number)
        return self.process.wait(60)

    def open_response(self, path, body=None, api_key=None):
        """The response, whatever its status. With a `body`, it is a POST. The default key is the admin's."""
        data = None if body is None else json.dumps({"model": self.model} | body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        if api_key := api_key or self.api_key:
            request.add_header("Authorization", f"Bearer {api_key}")
        try:
            return _open(request, timeout=240)
        except urllib.error.HTTPError as error:
            return error

    def request_json(self, path, body=None):
        with self.open_response(path, body) as response:
            assert response.status == 200, response.read()
            return json.load(response)

    def get_status(self, path):
        with self.open_response(path) as response:
            return response.status

    def get_workers(self):
        return {worker["id"]: worker for worker in self.request_json("/v1/cluster")["workers"]}

    def wait_until_idle(self):
        keys = ("blocks_in_use", "running", "waiting")
        wait_until(lambda: not any(worker[key] for worker in self.get_workers().values() for key in keys))
