import gzip
import json
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from tests.support.gateway import run_scripted_gateway
from tests.support.prometheus import (
    DEPLOY_DIRECTORY,
    needs_prometheus,
    read_dashboard_queries,
    run_prometheus,
)
from tests.support.telemetry import FACILITY_CONFIG, make_interval_record, send_telemetry
from tests.support.waiting import wait_until

pytestmark = needs_prometheus
CAPTURE = Path(__file__).with_name("gpu-capture.json.gz")


def test_alert_rules_pass_promtool_tests():
    subprocess.run(["promtool", "test", "rules", DEPLOY_DIRECTORY / "prometheus/alerts.test.yml"], check=True)
    rules, tests = (
        (DEPLOY_DIRECTORY / "prometheus" / name).read_text() for name in ("alerts.yml", "alerts.test.yml")
    )
    assert set(re.findall(r"Kvferry\w+", rules)) == set(re.findall(r"Kvferry\w+", tests))


async def test_alerts_and_gpu_queries_read_metrics_that_exist():
    """The energy counter is scripted, so this checks the metric names and not GPU behaviour."""
    async with run_scripted_gateway(
        site=FACILITY_CONFIG, cluster={"prefill": 1, "prefill_at": "remote"}
    ) as api:
        await api.chat("Ahoy " * 40)
        send_telemetry(api.worker, make_interval_record("decode-0", 0, 1, (0, 300), {"a-0": 0.5}))
        await wait_until(lambda: api.gateway.service.observer._has_energy_readings)
        text = await api.get("/metrics")
    expressions = (DEPLOY_DIRECTORY / "prometheus/alerts.yml").read_text() + " ".join(
        read_dashboard_queries(gpu_only=True).values()
    )
    assert set(re.findall(r"kvferry_\w+", expressions)) <= set(
        re.findall(r"^kvferry_\w+", text, re.MULTILINE)
    )
    assert 'kvferry_energy_joules_total{device="gpu-0",use="requests"} 150.0' in text


def test_gpu_queries_return_data_from_a_capture_of_a_real_gpu(tmp_path):
    queries = read_dashboard_queries(gpu_only=True)
    assert not find_empty_queries_after_replay(
        tmp_path, json.loads(gzip.decompress(CAPTURE.read_bytes()))["scrapes"], queries
    )


def find_empty_queries_after_replay(directory, scrapes, queries):
    """Serve `scrapes` to Prometheus in order, and return the `queries` that have no data."""

    class ReplayHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            self.wfile.write((scrapes.pop(0) if len(scrapes) > 1 else scrapes[0]).encode())

    with HTTPServer(("127.0.0.1", 0), ReplayHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            with run_prometheus(directory, f"127.0.0.1:{server.server_port}") as prometheus:
                return prometheus.find_empty_queries(queries)
        finally:
            server.shutdown()
