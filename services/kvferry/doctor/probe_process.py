"""The main module of a `ProbeProcess`. Each probe imports only the library that it checks."""

import os
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

from kvferry.cluster.child_process import run_child
from kvferry.cluster.host import kill_descendants, set_child_subreaper
from kvferry.cluster.private_ray import join_ray, start_ray
from kvferry.core.errors import StartupError
from kvferry.device.process_tuning import configure_cuda_allocator
from kvferry.doctor.gpus import list_active_rdma_ports


def _probe_ray(parent: Connection, address: str | None, directory: Path) -> None:
    started = time.monotonic()
    if address:
        join_ray(address)
    else:
        start_ray(directory)
    import ray

    ray.get(ray.remote(num_cpus=0)(lambda: None).remote())
    nodes, gpus = sum(node["Alive"] for node in ray.nodes()), int(ray.cluster_resources().get("GPU", 0))
    parent.send((ray.__version__, nodes, gpus, time.monotonic() - started))


def _main(parent: Connection) -> None:
    set_child_subreaper()
    name, arguments = parent.recv()
    try:
        if name == "ray":
            _probe_ray(parent, *arguments)
        else:
            configure_cuda_allocator()
            os.environ.setdefault("UCX_NET_DEVICES", ",".join(["lo", *list_active_rdma_ports()]))
            from kvferry.doctor import transfer_probe

            probes = {
                "source": transfer_probe.run_source,
                "memory server": transfer_probe.run_memory_server,
                "reader": transfer_probe.run_reader,
            }
            probes[name](parent)
    except Exception as error:
        parent.send(
            error if isinstance(error, StartupError) else StartupError(f"{type(error).__name__}: {error}")
        )
    parent.recv()  # Blocks until the parent stops this process.


def _stop_probe() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    kill_descendants()


if __name__ == "__main__":
    run_child(_main, _stop_probe)
