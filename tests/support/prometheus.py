"""Runs a real Prometheus on loopback and reads the dashboards' queries."""

import json
import math
import shutil
import subprocess
import time
import urllib.parse
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.support.gateway import find_free_port

DEPLOY_DIRECTORY = Path(__file__).parents[2] / "deploy"
_NVML_METRICS = ("energy_joules", "water_liters", "cost_usd")
_open_url = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
needs_prometheus = pytest.mark.skipif(not shutil.which("prometheus"), reason="needs prometheus and promtool")


def read_dashboard_queries(*, gpu_only):
    """Return the PromQL expressions, keyed by dashboard, panel and `refId`."""
    return {
        f"{file.stem}: {panel['title']} ({target['refId']})": target["expr"]
        for file in sorted(DEPLOY_DIRECTORY.glob("grafana/dashboards/*.json"))
        for panel in json.loads(file.read_text())["panels"]
        for target in panel["targets"]
        if any(name in target["expr"] for name in _NVML_METRICS) == gpu_only
    }


class PrometheusClient:
    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}/api/v1/query?"

    def query_values(self, query):
        """Return the finite values of `query`, or an empty list while Prometheus is starting."""
        for variable, value in (("$job", "kvferry"), ("$__rate_interval", "10m"), ("$__range", "1h")):
            query = query.replace(variable, value)
        with suppress(OSError), _open_url(self._url + urllib.parse.urlencode({"query": query})) as reply:
            values = (float(series["value"][1]) for series in json.load(reply)["data"]["result"])
            return [value for value in values if math.isfinite(value)]
        return []

    def find_empty_queries(self, queries, timeout_s=30):
        """Return the names of the `queries` that still have no data after `timeout_s`."""
        deadline = time.monotonic() + timeout_s
        while (
            queries := {name: query for name, query in queries.items() if not self.query_values(query)}
        ) and time.monotonic() < deadline:
            time.sleep(0.2)
        return list(queries)


@contextmanager
def run_prometheus(directory, address):
    job = {"job_name": "kvferry", "static_configs": [{"targets": [address]}]}
    config = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]}
    (directory / "prometheus.yml").write_text(json.dumps(config))
    port = find_free_port()
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]
    command += [f"--web.listen-address=127.0.0.1:{port}", "--log.level=error"]
    with subprocess.Popen(command, cwd=directory) as process:
        try:
            prometheus = PrometheusClient(port)
            assert not prometheus.find_empty_queries({"up": "up == 1"}, 90)
            yield prometheus
        finally:
            process.kill()
