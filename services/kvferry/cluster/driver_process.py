"""The main module of the Ray driver, which owns the actors: they exit when it does.

It is a process of its own because Ray takes over its driver's signals, process group and environment.
"""

import asyncio
import logging
import os
import shutil
import subprocess
import sys
import threading
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

from kvferry.cluster.child_process import run_child
from kvferry.cluster.host import count_usable_cores, kill_descendants, set_child_subreaper
from kvferry.cluster.hub import hash_tokenizer
from kvferry.cluster.private_ray import join_ray, start_ray
from kvferry.core.environment import CPU_FALLBACK_VARIABLE, STAGING_VARIABLE
from kvferry.core.errors import StartupError
from kvferry.core.logs import LOG_FORMAT_ENV_VAR

if TYPE_CHECKING:
    from kvferry.cluster.deployment import Deployment

_ACTOR_VARIABLES = ("OMP_NUM_THREADS", LOG_FORMAT_ENV_VAR, CPU_FALLBACK_VARIABLE, STAGING_VARIABLE)


class RayDriver:
    def __init__(self) -> None:
        self._run_directory: Path | None = None
        self._parent_pid = os.getppid()

    def main(self, parent: Connection) -> None:
        """Send the name of each completed stage, then the control address and the `ClusterInfo`."""
        set_child_subreaper()
        config, self._run_directory = parent.recv()
        environment = {name: os.environ[name] for name in _ACTOR_VARIABLES if name in os.environ}
        if not config.ray_address and count_usable_cores() > 4:
            # While Ray starts, an idle core loads the workers' imports into the page cache.
            command = [sys.executable, "-c", "import kvferry.worker.startup"]
            threading.Thread(target=subprocess.run, args=[command], kwargs={"capture_output": True}).start()
        if config.ray_address:
            join_ray(config.ray_address)
        else:
            environment["HOME"] = str(Path.home())  # Workers find the hub and Triton caches there.
            start_ray(self._run_directory)
        parent.send("Joined Ray" if config.ray_address else "Started Ray")

        from kvferry.cluster.deployment import Deployment
        from kvferry.cluster.device import place_actors
        from kvferry.cluster.ray_monitor import monitor_ray

        monitor_ray(partial(_report_failure, parent))
        devices = place_actors(config, environment)
        config, settings = parent.recv()
        deployment = Deployment(devices, config, **settings)
        logging.getLogger("kvferry").setLevel(logging.INFO)
        asyncio.run(_run_supervisor(deployment, parent))

    def stop(self) -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # Ray would log each killed process.
        kill_descendants()
        if self._run_directory and os.getppid() != self._parent_pid:  # The parent was killed.
            shutil.rmtree(self._run_directory, ignore_errors=True)


def _report_failure(parent: Connection, error: StartupError) -> None:
    with suppress(OSError):  # The parent is already stopping this process.
        parent.send(error)


async def _run_supervisor(deployment: "Deployment", parent: Connection) -> None:
    """Supervise until the parent sends a drain timeout in seconds. Reply when the drain has ended."""
    from ray.util import get_node_ip_address

    from kvferry.cluster.autoscaler import Autoscaler
    from kvferry.cluster.control_server import ControlServer
    from kvferry.cluster.supervisor import Supervisor

    config = deployment.config
    control = ControlServer(hash_tokenizer(config.model.path), config.source)
    address = (
        ("127.0.0.1", 0) if config.control_port is None else (get_node_ip_address(), config.control_port)
    )
    address = await control.listen(address, deployment.secret)
    if config.node_groups:
        parent.send("Asked Ray for nodes that offer `prefill` and `decode`")
    await deployment.start(on_stage_done=parent.send)
    async with asyncio.TaskGroup() as tasks:
        supervisor, autoscaler_task = Supervisor(deployment, control, tasks), None
        if config.autoscaler:
            autoscaler_task = tasks.create_task(
                Autoscaler(config.autoscaler, deployment, supervisor, control).run()
            )
        parent.send((address, deployment.get_cluster_info()))
        timeout_s = await _receive_drain_timeout(parent)
        if autoscaler_task:
            autoscaler_task.cancel()
        await supervisor.drain_workers(set(deployment.roles), timeout_s)
        parent.send(None)


async def _receive_drain_timeout(parent: Connection) -> float:
    """Never returns if the connection closes, which means that this process is being stopped."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(parent.fileno(), readable.set)
    await readable.wait()
    loop.remove_reader(parent.fileno())
    try:
        return float(parent.recv())
    except (EOFError, OSError):
        return await asyncio.Future[float]()


if __name__ == "__main__":
    driver = RayDriver()
    run_child(driver.main, driver.stop)
