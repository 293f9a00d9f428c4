"""What can be told from the chart's output, and from the compose file."""

import json
import shutil
import subprocess
import tomllib

import pytest
import typer.main
import yaml

from kvferry.cli.main import app
from tests.deploy.chart import (
    CHART_DIRECTORY,
    EXAMPLES,
    OPTIONS,
    ROOT,
    get_pod_templates,
    matches_selector,
    needs_helm,
    render_chart,
    resolve_container_command,
    run_helm,
)

pytestmark = needs_helm
GLM = CHART_DIRECTORY / "examples/glm-5.2.yaml"


def parse_serve_command(command):
    """As `kvferry serve` would."""
    serve = typer.main.get_command(app).commands["serve"]
    return serve.make_context("serve", command[command.index("serve") + 1 :]).params


def get_container_flags(objects, name):
    return parse_serve_command(
        resolve_container_command(objects, get_pod_templates(objects)[name], "192.0.2.1")[0]
    )


@pytest.mark.parametrize("example", [*EXAMPLES, None], ids=lambda path: path.stem if path else "options")
def test_it_passes_lint_and_kvferry_knows_its_flags(example):
    values = None if example else OPTIONS
    run_helm("lint", "--strict", CHART_DIRECTORY, *(["--values", example] if example else []), values=values)
    objects = render_chart(example, values)
    assert get_container_flags(objects, "head")["model"] == get_container_flags(objects, "gateway")["model"]


def test_the_planner_and_rays_autoscaler_get_the_same_bounds():
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    objects = render_chart(GLM)
    flags, cluster = get_container_flags(objects, "head"), objects["RayCluster", "kvferry"]
    cluster["metadata"]["namespace"] = "default"
    groups = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]
    for role in "prefill", "decode":
        group = groups[role]
        assert group["resources"][role] == group["resources"]["GPU"] == flags[f"{role}_tensor_parallel_size"]
        assert (group["min_workers"], group["max_workers"]) == (
            flags[role],
            flags[role] + flags[f"extra_{role}"],
        )


def test_kuberay_restarts_the_autoscaler_and_the_control_service_keeps_its_endpoint():
    objects = render_chart(GLM)
    ray_version = objects["RayCluster", "kvferry"]["spec"]["rayVersion"]
    assert tuple(map(int, ray_version.split("."))) >= (2, 56, 0)  # KubeRay's SupportsFlexibleRestartPolicy
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert any(name.startswith(f"ray>={ray_version.removesuffix('.0')}") for name in dependencies)
    assert "restartPolicy" not in get_pod_templates(objects)["head"]["spec"]
    assert objects["Service", "kvferry-control"]["spec"]["publishNotReadyAddresses"]


def test_by_default_prefill_and_decode_share_a_pod_and_named_groups_replace_it():
    objects = render_chart()
    [group] = objects["RayCluster", "kvferry"]["spec"]["workerGroupSpecs"]
    assert json.loads(json.loads(group["rayStartParams"]["resources"])) == {"prefill": 1, "decode": 1}
    assert group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == 2
    assert [get_container_flags(objects, "head")[role] for role in ("prefill", "decode")] == [1, 1]
    separate = render_chart(CHART_DIRECTORY / "examples/separate-pods.yaml")["RayCluster", "kvferry"]
    assert [group["groupName"] for group in separate["spec"]["workerGroupSpecs"]] == ["decode", "prefill"]


def test_the_notes_warn_of_prefill_pods_without_rdma():
    arguments = "install", "kvferry", CHART_DIRECTORY, "--dry-run=client"
    separate = "--values", CHART_DIRECTORY / "examples/separate-pods.yaml"
    assert "groups.prefill have no decode device" in run_helm(*arguments, *separate)
    assert "WARNING" not in run_helm(*arguments, *separate, values={"rdma": {"resources": {"rdma/hca": 1}}})
    assert "WARNING" not in run_helm(*arguments)


@pytest.mark.parametrize(
    ("redis_values", "max_memory_bytes", "max_stored_mb"),
    [
        ({}, 2 << 30, 512),
        ({"size": "100Gi"}, 4 << 30, 1024),
        ({"size": "1.5G"}, 375_000_000, 89),
        ({"resources": {"limits": {"memory": 1 << 30}}}, 1 << 29, 128),
        ({"size": "1Ti", "resources": {"limits": None}}, 1 << 38, 1024),
    ],
)
def test_the_storage_redis_fits_its_volume_and_memory(redis_values, max_memory_bytes, max_stored_mb):
    objects = render_chart(values={"redis": redis_values})
    _, environment = resolve_container_command(objects, get_pod_templates(objects)["redis"], "192.0.2.1")
    assert int(environment["MAX_MEMORY_BYTES"]) == max_memory_bytes
    assert get_container_flags(objects, "gateway")["max_stored_mb"] == max_stored_mb


def test_only_the_gateways_two_ports_are_open_to_other_pods():
    objects = render_chart(GLM)
    pods, open_ports = get_pod_templates(objects), set()
    for name, pod in pods.items():
        policies = [each["spec"] for (kind, _), each in objects.items() if kind == "NetworkPolicy"]
        [policy] = [each for each in policies if matches_selector(each["podSelector"]["matchLabels"], pod)]
        for rule in policy["ingress"]:
            for peer in rule["from"]:
                assert peer["podSelector"]["matchLabels"]["app.kubernetes.io/instance"] == "kvferry"
            if not rule["from"]:
                open_ports |= {(name, port["port"]) for port in rule["ports"]}
    assert open_ports == {("gateway", 8000), ("gateway", 8001)}


def test_secrets_appear_only_in_the_secret():
    objects = render_chart(values=OPTIONS)
    del objects["Secret", "kvferry"]
    assert not any(word in json.dumps(list(objects.values())) for word in ("hf_x", "redis.example"))
    assert not any(kind == "Secret" for kind, _ in render_chart(values={"secrets": {"existing": "mine"}}))


def test_dashboards_and_alerts_are_those_of_deploy():
    objects, dashboards = render_chart(GLM), list((ROOT / "deploy/grafana/dashboards").glob("*.json"))
    shipped = objects["ConfigMap", "kvferry-dashboards"]["data"]
    assert dashboards and shipped == {f"kvferry-{path.name}": path.read_text() for path in dashboards}
    rules = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())
    assert objects["PrometheusRule", "kvferry"]["spec"] == rules


@pytest.mark.parametrize(
    ("values", "expected_error"),
    [
        ({"gateway": {"replica": 3}}, "replica"),
        ({"planner": {"perTokenMs": 0}}, "perTokenMs"),
        ({"defaultGroup": {"decode": 0}}, "No group has a replica with a decode device"),
        (
            {"groups": {"spare": {"replicas": 1}, "decode": {"replicas": 1, "decode": 1}}},
            "groups.spare needs",
        ),
        ({"defaultGroup": {"maxReplicas": 3}}, "maxReplicas needs a goal"),
        ({"defaultGroup": {"replicas": 2, "maxReplicas": 1}, "planner": {"perTokenMs": 9}}, "is below"),
        ({"tensorParallel": {"decode": 2}}, "not a multiple of tensorParallel.decode"),
        ({"groups": {"decode": {"maxReplicas": 3}}}, "missing property 'replicas'"),
        ({"redis": {"resources": {"limits": {"memory": "8GB"}}}}, "8GB is not a number of bytes"),
        ({"redis": {"bundled": False}}, "secrets.redisUrl"),
        ({"secrets": {"existing": "mine", "hfToken": "x"}}, "into that Secret"),
    ],
)
def test_invalid_values_are_reported(values, expected_error):
    with pytest.raises(ValueError, match=expected_error):
        render_chart(values=values)


def test_the_compose_file_names_real_flags_and_files():
    directory = ROOT / "deploy"
    services = yaml.safe_load((directory / "compose.yaml").read_text())["services"]
    assert parse_serve_command(services["kvferry"]["command"])["host"] == "0.0.0.0"
    sources = [volume.partition(":")[0] for service in services.values() for volume in service["volumes"]]
    assert all((directory / source).exists() for source in sources if source.startswith("."))
    if shutil.which("promtool"):
        subprocess.run(
            ["promtool", "check", "config", "--syntax-only", directory / "compose/prometheus.yml"], check=True
        )
