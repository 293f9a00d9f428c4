from concurrent.futures import ThreadPoolExecutor

from tests.support.prometheus import needs_prometheus, read_dashboard_queries, run_prometheus
from tests.support.server import wait_until


@needs_prometheus
def test_a_real_prometheus_has_data_for_every_query_that_needs_no_gpu(cluster, tmp_path):
    def send_request(number):
        body = {
            "prompt": f"{number} " + "The ferry leaves at noon. " * 8,
            "max_tokens": 6,
            "ignore_eos": True,
        }
        return cluster.request_json("/v1/completions", body | {"cache_salt": "monitoring"})["id"]

    with (
        run_prometheus(tmp_path, cluster.url.removeprefix("http://")) as prometheus,
        ThreadPoolExecutor(2) as pool,
    ):
        for _ in range(2):  # a rate needs a series' first sample, and then a rise
            ids = list(pool.map(send_request, range(2)))
            wait_until(lambda: cluster.request_json(f"/v1/receipts/{ids[-1]}?wait=true")["settled"])  # noqa: B023
            assert not prometheus.find_empty_queries({"transfers": "kvferry_kv_link_seconds_total"})
        cluster.request_json(
            "/v1/outcomes", {"task_id": "t", "accepted": True, "verifier": "v", "model": None}
        )
        assert not prometheus.find_empty_queries(read_dashboard_queries(gpu_only=False))

    receipt = cluster.request_json(f"/v1/receipts/{ids[-1]}")
    missing = {kind["name"] for kind in receipt["kinds"] if kind["missing"]}
    assert {"cooling", "water", "cost"} <= missing <= {"power", "cooling", "water", "cost"}
    assert receipt["phases"][6]["figures"]["device_seconds"]["value"] > 0
