"""The main module of a gateway. It imports and loads the tokenizer while the workers load."""

import asyncio
import logging
import os
import signal
import time
from functools import cache
from multiprocessing.connection import Connection

from kvferry.cluster.child_process import STOP_TIMEOUT_S, run_child
from kvferry.core.config import ClusterInfo
from kvferry.core.imports import suspend_garbage_collection

logger = logging.getLogger("kvferry.cluster.gateway_process")


def main(parent: Connection) -> None:
    """Receive the `GatewayConfig` and the `ControlEndpoint`. Send the `ClusterInfo` once serving."""
    with suspend_garbage_collection():
        from msgspec.structs import replace

        from kvferry.cluster.control_client import (
            match_supervisor_revision,
            wait_for_cluster_info,
            watch_membership,
        )
        from kvferry.cluster.hub import fetch_model, hash_tokenizer
        from kvferry.gateway.server import run_gateway
        from kvferry.router.router import Router

    config, get_endpoint, tasks = parent.recv(), cache(parent.recv), []
    if (
        not config.model_path
    ):  # A `--join` gateway uses the supervisor's commit, which may differ in each run.
        source = asyncio.run(match_supervisor_revision(get_endpoint(), get_endpoint().source))
        config = replace(config, model_path=fetch_model(source, weights=False))

    @cache
    def get_cluster_info() -> ClusterInfo:
        return asyncio.run(wait_for_cluster_info(get_endpoint(), hash_tokenizer(config.model_path)))

    async def watch_run(router: Router) -> None:
        try:
            await watch_membership(get_endpoint(), router, get_cluster_info().run_id)
            logger.warning("The supervisor has started a new run, so this gateway restarts.")
        except Exception:
            logger.exception("Cannot receive membership updates from the supervisor")
        os.kill(os.getpid(), signal.SIGINT)

    def on_router(router: Router) -> None:
        tasks.append(asyncio.create_task(watch_run(router)))
        parent.send(get_cluster_info())

    run_gateway(config, get_cluster_info, on_router=on_router)


def request_shutdown() -> None:
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(STOP_TIMEOUT_S)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # There is nothing to clean up until it serves.
    run_child(main, request_shutdown)
