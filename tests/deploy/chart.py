"""The chart as Helm renders it, and its pods as KubeRay would make them."""

import base64
import copy
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
CHART_DIRECTORY = ROOT / "helm/kvferry"
# The Redis image has these programs side by side.
REDIS_PROGRAM_DIRECTORY = Path(shutil.which("redis-server") or "valkey-server").resolve().parent
EXAMPLES = sorted((CHART_DIRECTORY / "examples").glob("*.yaml"))
needs_helm = pytest.mark.skipif(not shutil.which("helm"), reason="needs helm")
# What no example turns on.
OPTIONS = {
    "redis": {"bundled": False},
    "secrets": {
        "redisUrl": "rediss://:p%40ss@redis.example:6380",
        "storageUrl": "rediss://storage.redis.example",
        "hfToken": "hf_x",
        "apiKeys": ["a", "b"],
    },
    "gateway": {"tlsSecret": "tls", "tenantsSecret": "tenants", "otlpTracesEndpoint": "http://otel:4318"},
    "ledger": {"site": "[power]\npue = 1.2\n", "existingClaim": "ledger"},
    "rdma": {"networks": "ib", "ucxNetDevices": "mlx5_0:1"},
    "defaultGroup": {"diskVolume": {"emptyDir": {"sizeLimit": "1Ti"}}},
    "networkPolicy": {"clients": [{"namespaceSelector": {"matchLabels": {"team": "agents"}}}]},
    "monitoring": {"serviceMonitor": True, "tlsConfig": {"serverName": "kvferry"}},
    "extraEnv": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
    "extraVolumes": [{"name": "adapters", "persistentVolumeClaim": {"claimName": "adapters"}}],
    "extraVolumeMounts": [{"name": "adapters", "mountPath": "/adapters"}],
}


def run_helm(*arguments, values=None):
    """`values` override any files in `arguments`. Raises `ValueError` with Helm's error message."""
    command = ["helm", *map(str, arguments), "--values", "-"]
    result = subprocess.run(command, input=json.dumps(values or {}), capture_output=True, text=True)
    if result.returncode:
        raise ValueError(result.stdout + result.stderr)
    return result.stdout


def render_chart(example=None, values=None):
    """The objects of a release named `kvferry`, by kind and name."""
    text = run_helm(
        "template", "kvferry", CHART_DIRECTORY, *(["--values", example] if example else []), values=values
    )
    objects = filter(None, yaml.load_all(text, yaml.CSafeLoader))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def get_pod_templates(objects):
    """By component, or for workers by group."""
    ray = objects["RayCluster", "kvferry"]["spec"]
    templates = {"head": _with_ray_start(ray["headGroupSpec"], "--head --dashboard-host=0.0.0.0")}
    for group in ray["workerGroupSpecs"]:
        templates[group["groupName"]] = _with_ray_start(group, "--address=kvferry-head-svc:6379")
    for (kind, name), each in objects.items():
        if kind in ("Deployment", "StatefulSet"):
            templates[name.removeprefix("kvferry-")] = each["spec"]["template"]
    return templates


def _with_ray_start(group, role):
    added = {
        "block": "true",
        "metrics-export-port": 8080,
        "dashboard-agent-listen-port": 52365,
        "memory": 4 << 30,
    }
    flags = [
        f"--{name}" if value == "true" else f"--{name}={value}"
        for name, value in (group["rayStartParams"] | added).items()
    ]
    template = copy.deepcopy(group["template"])
    variable = {"name": "KUBERAY_GEN_RAY_START_CMD", "value": " ".join(["ray start", role, *flags])}
    template["spec"]["containers"][0]["env"].append(variable)
    return template


def get_secret_value(objects, key):
    value = objects["Secret", "kvferry"]["data"].get(key)
    return value and base64.b64decode(value).decode()


def resolve_container_command(objects, template, ip):
    """As a kubelet resolves them."""

    def expand(text):
        return re.sub(r"\$\((\w+)\)", lambda match: environment[match[1]], text)

    [container], environment = template["spec"]["containers"], {}
    for variable in container["env"]:
        match variable:
            case {"value": value}:
                environment[variable["name"]] = expand(value)
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                environment[variable["name"]] = ip
            case {"valueFrom": {"secretKeyRef": {"key": key}}} if value := get_secret_value(objects, key):
                environment[variable["name"]] = value
            case _:
                assert variable["valueFrom"]["secretKeyRef"]["optional"]
    return [*map(expand, container["command"] + container.get("args", []))], environment


def matches_selector(labels, template):
    return labels.items() <= template["metadata"]["labels"].items()
