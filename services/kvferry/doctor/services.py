"""Checks of Redis and Ray, which are started or contacted as `kvferry serve` would."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from redis import Redis, RedisError, ResponseError

from kvferry.cluster import private_redis
from kvferry.core.errors import StartupError
from kvferry.doctor.check_result import CheckResult
from kvferry.doctor.probe import ProbeProcess

_NUM_PINGS = 20
_SLOW_PING_MS = 20.0


def check_redis(url: str | None, directory: Path) -> Iterator[CheckResult]:
    program = private_redis.find_redis()
    if not (url or program):
        yield CheckResult("Redis", "warn", *private_redis.REDIS_MISSING_MESSAGE.split(". ", 1))
        return
    try:
        with ExitStack() as stack:
            if program and not url:
                server = private_redis.PrivateRedis(program, directory, directory)
                stack.callback(server.stop)
                server.wait_until_loaded()
                url = server.url
            assert url is not None
            private_redis.check_redis(url)
            yield _inspect_redis(stack.enter_context(Redis.from_url(url, socket_timeout=5, protocol=2)))
    except (StartupError, RedisError, OSError) as error:
        fix = "Check its address and password, and that it takes writes and scripts."
        yield CheckResult("Redis", "fail", str(error), fix)


def _inspect_redis(client: Redis) -> CheckResult:
    client.eval("return redis.call('del', KEYS[1])", 1, "kvferry:doctor")
    started = time.perf_counter()
    for _ in range(_NUM_PINGS):
        client.ping()
    ping_ms = (time.perf_counter() - started) * 1e3 / _NUM_PINGS
    info: dict[str, str] = {}
    with suppress(ResponseError):  # a managed Redis may forbid it
        info = client.info()
    text = f"Version {info.get('redis_version', 'unknown')}, {ping_ms:.2f} ms a round trip."
    if info.get("cluster_enabled"):
        return CheckResult("Redis", "fail", f"{text} It is in cluster mode.", "Use a single Redis.")
    if info.get("maxmemory") and info["maxmemory_policy"] != "noeviction":
        text += " When full it evicts keys, and stored conversations with them."
        return CheckResult("Redis", "warn", text, "Set maxmemory-policy to noeviction.")
    if ping_ms > _SLOW_PING_MS:
        return CheckResult("Redis", "warn", text, "Reduce its network distance: it carries the prefix index.")
    return CheckResult("Redis", "ok", text)


def check_ray(address: str | None, directory: Path) -> Iterator[CheckResult]:
    try:
        with ProbeProcess("ray", address, directory) as probe:
            version, nodes, gpus, seconds = probe.receive_result()
    except StartupError as error:
        join_fix = (
            "Run this on a node of that cluster, with its token and the same versions of Python and Ray."
        )
        yield CheckResult(
            "Ray", "fail", str(error), join_fix if address else "Check that /tmp and /dev/shm have room."
        )
        return
    text = f"Version {version}, {nodes} node(s), {gpus} GPU(s). It ran a task after {seconds:.1f} s."
    yield CheckResult("Ray", "ok", text)
