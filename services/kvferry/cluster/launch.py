"""Starts a cluster's processes in parallel, and terminates all of them on exit."""

import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from kvferry.cluster import host, private_redis
from kvferry.cluster.child_process import ChildProcess
from kvferry.cluster.config import EngineConfig
from kvferry.cluster.control_server import ControlEndpoint
from kvferry.cluster.hub import ModelSource, fetch_model, resolve_model
from kvferry.cluster.running_cluster import RunningCluster, spawn_gateway
from kvferry.core.config import Address, ClusterInfo
from kvferry.core.errors import StartupError
from kvferry.gateway.config import GatewayConfig

_CORES_PER_GATEWAY = 4
_MAX_DEFAULT_GATEWAYS = 4


@contextmanager
def launch_cluster(
    engine: EngineConfig,
    gateway: GatewayConfig,
    *,
    num_gateways: int | None,
    redis_url: str | None,
    data_dir: Path,
    report_progress: Callable[[str], None],
    secret: bytes | None = None,
) -> Iterator[RunningCluster]:
    """Yield a cluster that is ready for requests. Calls `report_progress` after each stage."""
    with ExitStack() as stack:
        gateway = gateway if num_gateways == 0 else _reserve_ports(stack, gateway)
        # With node groups, the memory servers download the weights.
        needs_weights = engine.model.load_format != "dummy" and not engine.node_groups
        engine = replace(engine, source=resolve_model(engine.source))  # Before any process starts.
        run_directory = _init_process_cleanup(stack)

        driver = ChildProcess("Ray driver", "kvferry.cluster.driver_process")  # The longest stage.
        stack.callback(driver.stop)
        driver.send((engine, run_directory))
        report_stage = _StageTimer(report_progress)
        if redis_url:
            private_redis.check_redis(redis_url, gateway.storage_url)
        redis = None if redis_url else _start_redis(stack, data_dir, run_directory, report_progress)
        if redis:
            redis_url, gateway = redis.url, replace(gateway, storage_url=redis.storage_url)
        gateways = _spawn_gateways(stack, num_gateways, redis_url)

        path = fetch_model(engine.source, weights=needs_weights)
        report_progress(f"Found the model in {path}")
        run_id, secret = secrets.token_hex(8), secret or secrets.token_bytes(32)
        engine = replace(engine, model=replace(engine.model, path=path))
        driver.send((engine, {"run_id": run_id, "secret": secret, "redis_url": redis_url}))
        gateway = _configure_gateways(gateways, gateway, path, run_directory)

        while isinstance(message := _receive_any([driver, *gateways]), str):
            report_stage(message)
        address, info = message
        endpoint = ControlEndpoint(address, secret, redis_url)
        if gateways:
            _connect_gateways(gateways, endpoint, report_stage)
        yield RunningCluster(gateway, info, endpoint, driver, gateways, redis)


@contextmanager
def join_cluster(
    source: ModelSource,
    gateway: GatewayConfig,
    supervisor: Address,
    *,
    num_gateways: int | None,
    redis_url: str,
    secret: bytes,
    report_progress: Callable[[str], None],
) -> Iterator[RunningCluster]:
    """Start only gateways, for the workers of a supervisor that runs elsewhere."""
    with ExitStack() as stack:
        gateway, report_stage = _reserve_ports(stack, gateway), _StageTimer(report_progress)
        source = resolve_model(source)
        private_redis.check_redis(redis_url, gateway.storage_url)
        run_directory = _init_process_cleanup(stack)
        gateways = _spawn_gateways(stack, num_gateways, redis_url)
        # With an empty model path, a gateway downloads the supervisor's commit.
        gateway = _configure_gateways(gateways, gateway, "", run_directory)
        endpoint = ControlEndpoint(supervisor, secret, redis_url, source)
        yield RunningCluster(
            gateway, _connect_gateways(gateways, endpoint, report_stage), endpoint, None, gateways, None
        )


def _init_process_cleanup(stack: ExitStack) -> Path:
    """Make `stack` terminate every process that starts from now on. Returns the run directory."""
    run_directory = host.make_run_directory()
    stack.callback(shutil.rmtree, run_directory, ignore_errors=True)
    host.set_child_subreaper()
    stack.callback(host.kill_descendants, excluded=host.get_descendants())
    return run_directory


def _spawn_gateways(stack: ExitStack, num_requested: int | None, redis_url: str | None) -> list[ChildProcess]:
    gateways = [spawn_gateway() for _ in range(_count_gateways(num_requested, redis_url))]
    stack.callback(_stop_children, gateways)
    return gateways


def _configure_gateways(
    gateways: list[ChildProcess], config: GatewayConfig, path: str, run_directory: Path
) -> GatewayConfig:
    (run_directory / "metrics").mkdir()
    config = replace(config, model_path=path, metrics_dir=str(run_directory / "metrics"))
    for child in gateways:
        child.send(config)
    return config


def _connect_gateways(
    gateways: list[ChildProcess], endpoint: ControlEndpoint, report_stage: Callable[[str], None]
) -> ClusterInfo:
    """Return once all `gateways` serve."""
    for child in gateways:
        child.send(endpoint)
    infos: list[ClusterInfo] = [child.receive() for child in gateways]
    report_stage(f"Started {len(gateways)} gateways" if len(gateways) > 1 else "Started the gateway")
    return infos[0]


class _StageTimer:
    """Reports consecutive stages, each with its duration."""

    def __init__(self, report_progress: Callable[[str], None]) -> None:
        self._report_progress = report_progress
        self._last_time = time.monotonic()

    def __call__(self, stage: str) -> None:
        started, self._last_time = self._last_time, time.monotonic()
        self._report_progress(f"{stage} in {self._last_time - started:.1f} s")


def _reserve_ports(stack: ExitStack, config: GatewayConfig) -> GatewayConfig:
    """Reserve the gateways' ports, and replace a port of 0 with a free one."""

    def reserve(port: int, flag: str) -> int:
        reservation = stack.enter_context(host.reserve_port(config.bind_socket(port, flag, shared=False)))
        return int(reservation.getsockname()[1])

    config.validate()
    grpc_port = None if config.grpc_port is None else reserve(config.grpc_port, "--grpc-port")
    return replace(config, port=reserve(config.port, "--port"), grpc_port=grpc_port)


def _start_redis(
    stack: ExitStack, data_dir: Path, run_directory: Path, report_progress: Callable[[str], None]
) -> private_redis.PrivateRedis | None:
    if (program := private_redis.find_redis()) is None:
        report_progress(private_redis.REDIS_MISSING_MESSAGE)
        return None
    report_stage = _StageTimer(report_progress)
    redis = private_redis.PrivateRedis(program, data_dir, run_directory)
    stack.callback(redis.stop)
    redis.wait_until_loaded()
    report_stage(f"Started Redis on {redis.directory}")
    return redis


def _count_gateways(num_requested: int | None, redis_url: str | None) -> int:
    if redis_url is None:
        if num_requested and num_requested > 1:
            raise StartupError("Several gateways share their receipts and conversations through Redis.")
        return 1
    default = max(1, min(host.count_usable_cores() // _CORES_PER_GATEWAY, _MAX_DEFAULT_GATEWAYS))
    return default if num_requested is None else num_requested


def _receive_any(children: list[ChildProcess]) -> Any:
    ready = wait([child.connection for child in children])
    return next(child for child in children if child.connection in ready).receive()


def _stop_children(children: list[ChildProcess]) -> None:
    for child in children:
        child.request_stop()
    for child in children:
        child.stop()
