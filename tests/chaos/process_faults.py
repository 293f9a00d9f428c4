"""Faults of Ray's own processes. Only processes that the cluster's `kvferry serve` started are touched."""

import signal
from functools import partial

from tests.chaos.faults import TIMEOUT_S, FaultInjector, find_processes
from tests.support.server import filter_running

DECODE_ONLY = "--prefill", 0, "--prefill-at", "auto"
_EXIT_TIMEOUT_S = 30  # Ray's own detection takes 60 s, or never happens
_RAYLET, _GCS_SERVER, _DRIVER = "raylet/raylet ", "gcs/gcs_server ", "kvferry.cluster.driver_process"


class RayFaults(FaultInjector):
    """Faults that change no reply."""

    def pause_ray_driver(self):
        self._pause_process(*find_processes(self._server, _DRIVER), TIMEOUT_S + 1)

    def pause_raylet(self):
        self._pause_process(*find_processes(self._server, _RAYLET), 3)

    def pause_gcs_server(self):
        self._pause_process(*find_processes(self._server, _GCS_SERVER), 3)


def kill_ray_process(command_text, server):
    [process] = find_processes(server, command_text)
    process.kill()
    _expect_exit(server, status=1)
    assert "cannot be supervised" in server.log or "The Ray driver ended" in server.log


def terminate_with_hung_driver(server):
    [driver] = find_processes(server, _DRIVER)
    driver.suspend()
    server.process.send_signal(signal.SIGTERM)
    _expect_exit(server, status=0)
    assert "The Ray driver has not answered" in server.log


def _expect_exit(server, status):
    assert server.process.wait(_EXIT_TIMEOUT_S) == status, server.log
    assert not filter_running(server.list_processes())


# Each takes a ready `Server` with a short --drain-timeout, and returns when it has exited.
FATAL_FAULTS = {
    "kill_raylet": partial(kill_ray_process, _RAYLET),
    "kill_gcs_server": partial(kill_ray_process, _GCS_SERVER),
    "kill_runtime_env_agent": partial(kill_ray_process, "ray::RuntimeEnvAgent"),
    "kill_dashboard_agent": partial(kill_ray_process, "ray::DashboardAgent"),
    "terminate_with_hung_driver": terminate_with_hung_driver,
}
