"""Starting or joining Ray so that it reaches no address that the user did not give."""

import logging
import os
import secrets
import site
import socket
from importlib.metadata import version
from pathlib import Path
from typing import Any

from kvferry.cluster.host import count_usable_cores
from kvferry.core.errors import StartupError
from kvferry.core.imports import suspend_garbage_collection

_OBJECT_STORE_BYTES = 100 << 20  # Only start-up messages go through Ray.
# This also disables Ray's look-up of the route to a public address.
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_LOCAL_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # by default, workers yield to every other process
    "RAY_memory_monitor_refresh_ms": "0",  # workers size their own memory; Ray would kill them at 95%
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_infeasible_task_early_exit": "0",  # an actor that waits for a new node looks infeasible
    # A raylet's first connection to its object store usually fails, and by default it then sleeps for 1 s.
    "RAY_raylet_client_connect_timeout_milliseconds": "50",
    "RAY_raylet_client_num_connect_attempts": "1200",
    # Ray's defaults, 30 to 60 s, are too short for a loaded machine.
    "RAY_agent_register_timeout_ms": "600000",
    "RAY_gcs_server_port_wait_time_s": "120",
    "RAY_worker_register_timeout_seconds": "600",
}
_DASHBOARD_AGENT_PORTS = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port")
_UNUSED_PORT = -1  # as a minimal dashboard agent reports its ports


def require_attribute(owner: object, name: str) -> Any:
    """Return one of Ray's private attributes. Raises `StartupError` if this release does not have it."""
    if not hasattr(owner, name):
        owner_name = getattr(owner, "__name__", type(owner).__name__)
        raise StartupError(
            f"Ray {version('ray')} has no {owner_name}.{name}, which kvferry overrides to confine Ray's "
            "start-up. Install the release of Ray that kvferry's scripts/constraints.txt names."
        )
    return getattr(owner, name)


def replace_attribute(owner: object, name: str, value: object) -> None:
    """Plain `setattr` would succeed, and have no effect, after Ray renamed the attribute."""
    require_attribute(owner, name)
    setattr(owner, name, value)


def disable_methods(owner: type, *names: str) -> None:
    for name in names:
        replace_attribute(owner, name, lambda *_, **__: None)


def _reserve_port() -> int:
    """A loopback port that the kernel assigns to nobody else while this process runs."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # lets the agent listen on it
        reservation.bind(("127.0.0.1", 0))
        port: int = reservation.getsockname()[1]
        reservation.detach()
    return port


def configure_private_ray(directory: Path) -> None:
    """Set the environment of Ray's processes, and make their token. Call this before anything imports Ray.

    Ray asks cloud metadata addresses where it runs unless its home has a bootstrap file, whatever its
    usage-statistics setting says. So this process and Ray's get `directory` as their home.
    """
    (directory / "ray_bootstrap_config.yaml").write_text("{}\n")
    (directory / "ray_token").write_text(secrets.token_hex(32))
    os.environ.pop("RAY_AUTH_TOKEN", None)
    os.environ["RAY_AUTH_TOKEN_PATH"] = str(directory / "ray_token")
    os.environ.update(
        _LOOPBACK_ONLY | _LOCAL_SETTINGS, PYTHONUSERBASE=site.getuserbase(), HOME=str(directory)
    )


def start_ray(directory: Path, num_gpus: int | None = None) -> str:
    """Start a Ray on loopback and return its address. Call this before anything imports Ray."""
    configure_private_ray(directory)
    with suspend_garbage_collection():
        import ray
        from ray._private import utils
        from ray._private.node import Node

    # `ray.init` has no switch for these two. Without a dashboard the first only gathers usage statistics,
    # and holds up the start for it; the second is the autoscaler.
    disable_methods(Node, "start_api_server", "start_monitor")
    # This selects the minimal dashboard agent, which has no ports, even if `ray[default]` is installed.
    replace_attribute(utils, "get_dashboard_dependency_error", ImportError)
    start_raylet = require_attribute(Node, "start_raylet")
    persist_port = require_attribute(ray._raylet, "persist_port")

    def start_raylet_with_agent_ports(node: Any, *args: Any, **kwargs: Any) -> None:
        """A raylet aborts if its agents need over 15 s to report their ports, as on a loaded machine."""
        replace_attribute(node._ray_params, "runtime_env_agent_port", _reserve_port())
        for name in _DASHBOARD_AGENT_PORTS:
            persist_port(node.get_session_dir_path(), node.node_id, name, _UNUSED_PORT)
        start_raylet(node, *args, **kwargs)

    replace_attribute(Node, "start_raylet", start_raylet_with_agent_ports)
    try:
        ray.init(
            address="local",
            # Actors reserve no CPUs, so this only sets how many processes Ray starts in advance.
            num_cpus=min(count_usable_cores(), 4),
            num_gpus=num_gpus,
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.ERROR,
            _temp_dir=str(directory / "r"),  # Ray opens this to all users, and `directory` must stay private
        )
    except Exception as error:  # Ray raises plain `Exception` too
        raise StartupError(f"Ray did not start: {error}") from error
    return str(ray.get_runtime_context().gcs_address)


def join_ray(address: str) -> None:
    """Call this before anything imports Ray."""
    if "://" in address:
        raise StartupError("--ray-address takes HOST:PORT or `auto`. Run kvferry on a node of that cluster.")
    os.environ.update(_LOOPBACK_ONLY, RAY_USAGE_STATS_ENABLED="0")  # a driver takes its node's address
    os.environ.setdefault("RAY_SCHEDULER_EVENTS", "0")  # They report a pending actor as infeasible.
    import ray

    try:
        ray.init(address=address, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise StartupError(f"Cannot join the Ray cluster at {address}: {error}") from error
