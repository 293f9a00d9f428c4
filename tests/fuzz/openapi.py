"""Runs schemathesis against a temporary gateway with a scripted worker and a real Redis.

    python -m tests.fuzz.openapi [options of `schemathesis run`]

It fails on a status of 500 or more, and on a reply that takes over 30 s.
"""

import asyncio
import sys
import tempfile
from pathlib import Path

from kvferry.gateway.auth.tenants import read_tenants
from kvferry.receipts.ledger import LedgerConfig
from tests.support.gateway import run_scripted_gateway
from tests.support.redis_server import RedisServer

KEY = {"x-api-key": "fuzz"}
RECORDS = [("/v1/conversations", {}), ("/v1/responses", {"input": "Ahoy"})]
# Use existing ids, except in the operations that would delete them.
SETTINGS = """
[[operations]]
exclude-name-regex = '^DELETE /v1/[a-z]+/[^/]+$'
parameters = {{conversation_id = "{}", response_id = "{}"}}
"""


async def main(options):
    with RedisServer() as redis, tempfile.TemporaryDirectory() as directory:
        cluster = {"redis_url": redis.url, "prefill": 1, "prefill_at": "remote", "keep_requests": False}
        Path(directory, "adapters").mkdir()
        settings = {
            "lora_dir": f"{directory}/adapters",
            "ledger": LedgerConfig(directory=f"{directory}/ledger"),
        }
        async with run_scripted_gateway(
            cluster=cluster, tenants=read_tenants(admin_keys=["fuzz"]), **settings
        ) as api:
            records = [await api.post(path, body, headers=KEY) for path, body in RECORDS]
            Path(directory, "schemathesis.toml").write_text(
                SETTINGS.format(*(record["id"] for record in records))
            )
            command = ["schemathesis", "run", f"{api.url}/openapi.json", "--header", "x-api-key: fuzz"]
            command += ["--checks", "not_a_server_error", "--request-timeout", "30", *options]
            status = await (await asyncio.create_subprocess_exec(*command, cwd=directory)).wait()
            metrics = await api.get("/metrics", headers=KEY)
    counter_names = ("kvferry_requests_total", "kvferry_http_errors_total")
    print(*(line for line in metrics.splitlines() if line.startswith(counter_names)), sep="\n")
    return status or 'status="5' in metrics  # An error inside a stream has the HTTP status 200.


if __name__ == "__main__":
    sys.exit(asyncio.run(main(sys.argv[1:])))
