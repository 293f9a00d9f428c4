import asyncio
import sys
from pathlib import Path

import pytest

from tests.support.grpc_api import run_scripted_grpc_gateway
from tests.support.waiting import wait_until


@pytest.mark.parametrize("command", [("chat", "Ahoy", "--address"), ("bench",)])
async def test_api_key_is_removed_from_the_process_list(command):
    async with run_scripted_grpc_gateway(api_keys=("saffron",)) as api:
        api.worker.step_gate.clear()
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "kvferry.cli", *command, f"grpc://{api.address}", "--api-key", "saffron"
        )
        try:
            await wait_until(lambda: api.worker.running)
            assert b"saffron" not in Path(f"/proc/{process.pid}/cmdline").read_bytes()
        finally:
            process.kill()
            await process.wait()
