"""Supervision of a started cluster's gateways and cache Redis."""

import logging
import sched
import signal
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import wait

from kvferry.cluster.child_process import STOP_TIMEOUT_S, ChildProcess
from kvferry.cluster.control_server import ControlEndpoint
from kvferry.cluster.liveness import RestartBackoff
from kvferry.cluster.private_redis import PrivateRedis
from kvferry.core.config import ClusterInfo
from kvferry.core.errors import StartupError
from kvferry.gateway.config import GatewayConfig

logger = logging.getLogger(__name__)
_POLL_INTERVAL_S = 0.1
_DRIVER_GRACE_S = 3  # The driver's last query of the gateways may end 2 s after the drain deadline.


def spawn_gateway() -> ChildProcess:
    return ChildProcess("gateway", "kvferry.cluster.gateway_process")


def _drain_workers(driver: ChildProcess, timeout_s: float) -> None:
    driver.send(timeout_s)
    deadline = time.monotonic() + timeout_s + _DRIVER_GRACE_S
    while time.monotonic() < deadline:
        if driver.connection.poll(_POLL_INTERVAL_S):
            driver.receive()
            return
    logger.error("The Ray driver has not answered within --drain-timeout; killing it.")
    driver.send_signal(signal.SIGKILL)


class RunningCluster:
    """Updates the `gateways` list in place, as the caller stops them. With `--join`, `driver` is None."""

    def __init__(
        self,
        gateway: GatewayConfig,
        info: ClusterInfo,
        control_endpoint: ControlEndpoint,
        driver: ChildProcess | None,
        gateways: list[ChildProcess],
        redis: PrivateRedis | None,
    ) -> None:
        self.gateway_config = gateway
        self.info = info
        self.control_endpoint = control_endpoint
        self._driver = driver
        self._gateways = gateways
        self._backoffs = {child: RestartBackoff() for child in gateways}
        self._watched_redis = redis  # Also None during the restart delay.
        self._redis_backoff = RestartBackoff()
        self._timers = sched.scheduler()
        self._is_draining = False

    @property
    def has_gateways(self) -> bool:
        return bool(self._gateways)

    def supervise(self, should_drain: Callable[[], bool]) -> None:
        """Returns when the gateways have drained. Raises `StartupError` if Ray or its driver ends."""
        while not should_drain():
            self._poll_children()
        self._is_draining = True
        deadline = time.monotonic() + self.gateway_config.drain_timeout_s
        for child in self._gateways:
            child.send_signal(signal.SIGTERM)
        self._timers.enter(self.gateway_config.drain_timeout_s + STOP_TIMEOUT_S, 0, self._kill_gateways)
        while self._gateways:
            self._poll_children()
        if self._driver:  # Gateways on other machines may still have requests.
            _drain_workers(self._driver, max(deadline - time.monotonic(), 0))

    def _poll_children(self) -> None:
        ready = wait(
            [child.connection for child in (self._driver, *self._gateways) if child], _POLL_INTERVAL_S
        )
        if self._driver and self._driver.connection in ready:
            self._driver.receive()
        for child in [child for child in self._gateways if child.connection in ready]:
            self._handle_gateway_message(child)
        if (redis := self._watched_redis) and not redis.is_running:
            logger.error("The cache Redis has ended; starting it again.")
            self._watched_redis = None
            self._timers.enter(self._redis_backoff.record_failure(), 0, partial(self._start_redis, redis))
        self._timers.run(blocking=False)

    def _handle_gateway_message(self, child: ChildProcess) -> None:
        """A gateway sends one message, when it is ready. A closed connection means that it has exited."""
        try:
            child.receive()
        except StartupError as error:
            child.stop()
            self._gateways.remove(child)
            backoff = self._backoffs.pop(child)
            if not self._is_draining:
                logger.error("%s Starting another.", error)
                self._timers.enter(backoff.record_failure(), 0, partial(self._start_gateway, backoff))
        else:
            self._backoffs[child].record_start()

    def _start_gateway(self, backoff: RestartBackoff) -> None:
        if not self._is_draining:
            child = spawn_gateway()
            self._gateways.append(child)
            self._backoffs[child] = backoff
            child.send(self.gateway_config)
            child.send(self.control_endpoint)

    def _start_redis(self, redis: PrivateRedis) -> None:
        redis.start()
        self._redis_backoff.record_start()
        self._watched_redis = redis

    def _kill_gateways(self) -> None:
        for child in self._gateways:
            child.send_signal(signal.SIGKILL)
