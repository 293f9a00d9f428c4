"""Detecting the loss of the driver's own Ray node, after which no actor can be supervised or started."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

import ray

from kvferry.core.errors import StartupError

_POLL_S = 1.0
_ESSENTIAL_PROCESSES = ("gcs_server", "raylet")  # a raylet exits when one of its agents does


def monitor_ray(on_failure: Callable[[StartupError], None]) -> None:
    """Call `on_failure` from a background thread once Ray has failed."""

    def poll(find_failure: Callable[[], str | None]) -> None:
        while not (failure := find_failure()):
            time.sleep(_POLL_S)
        on_failure(StartupError(f"{failure}, so the workers cannot be supervised."))

    # Each has a thread, because the second blocks while gcs_server does not answer.
    for find_failure in (_find_exited_process, _find_dead_node):
        threading.Thread(target=poll, args=[find_failure], name="ray-monitor", daemon=True).start()


def _find_exited_process() -> str | None:
    """Sees only the processes of a private Ray."""
    node = ray._private.worker.global_worker.node
    for name, process in node.dead_processes() if node else ():
        if name in _ESSENTIAL_PROCESSES:
            return f"Ray's {name} ended with status {process.returncode}"
    return None


def _find_dead_node() -> str | None:
    node_id = ray.get_runtime_context().get_node_id()
    with suppress(ray.exceptions.RayError):  # Ray ends the driver if gcs_server stays unreachable
        if any(node["NodeID"] == node_id and not node["Alive"] for node in ray.nodes()):
            return "Ray has marked this node as dead"
    return None
