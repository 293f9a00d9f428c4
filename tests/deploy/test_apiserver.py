"""`helm install` of every example, against a real API server with KubeRay's own schema."""

import gzip
import os
import shutil
from pathlib import Path

import pytest
import yaml

from tests.deploy.apiserver import KubeApiServer
from tests.deploy.chart import (
    CHART_DIRECTORY,
    EXAMPLES,
    OPTIONS,
    ROOT,
    get_pod_templates,
    render_chart,
    run_helm,
)

SCHEMA = Path(
    os.environ.get("KVFERRY_RAYCLUSTER_CRD", ROOT.parent / "shared/data/kuberay-raycluster-crd.yaml.gz")
)
STRICT = "?dryRun=All&fieldValidation=Strict"
pytestmark = pytest.mark.skipif(
    not (SCHEMA.exists() and all(map(shutil.which, ("helm", "kube-apiserver", "etcd", "openssl")))),
    reason="needs helm, kube-apiserver, etcd, and the gzipped RayCluster schema in KVFERRY_RAYCLUSTER_CRD",
)


def make_schemaless_crd(kind):
    """A CRD without a schema: the Prometheus Operator's two objects are stored but not validated."""
    group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": "v1", "served": True, "storage": True, "schema": schema}
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
    return {"metadata": {"name": f"{plural}.{group}"}, "spec": spec | {"versions": [version]}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with KubeApiServer(tmp_path_factory.mktemp("kubernetes")) as server:
        server.start().create_crd(yaml.load(gzip.decompress(SCHEMA.read_bytes()), yaml.CSafeLoader))
        for kind in "ServiceMonitor", "PrometheusRule":
            server.create_crd(make_schemaless_crd(kind))
        yield server


def install(server, namespace, *files, values=None):
    target = "--kubeconfig", server.kubeconfig, "--namespace", namespace
    run_helm(
        "upgrade",
        "--install",
        "kvferry",
        CHART_DIRECTORY,
        *target,
        *(f"--values={f}" for f in files),
        values=values,
    )


def get_object_path(namespace, each):
    prefix, kind = "api" if each["apiVersion"] == "v1" else "apis", each["kind"].lower()
    return f"/{prefix}/{each['apiVersion']}/namespaces/{namespace}/{kind.replace('policy', 'policie')}s"


@pytest.mark.parametrize("example", [*EXAMPLES, None], ids=lambda path: path.stem if path else "options")
def test_it_is_accepted_and_its_pods_meet_the_restricted_standard(server, example):
    namespace, values = (example.stem.replace(".", "-"), None) if example else ("options", OPTIONS)
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    server.request_json("/api/v1/namespaces", {"metadata": {"name": namespace, "labels": labels}})
    objects = render_chart(example, values)
    for each in objects.values():
        server.request_json(get_object_path(namespace, each) + STRICT, each)
    for name, template in get_pod_templates(objects).items():
        template["metadata"]["name"] = name
        if name == "redis":  # as its StatefulSet would
            template["spec"]["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
        server.request_json(f"/api/v1/namespaces/{namespace}/pods{STRICT}", template)

    install(server, namespace, *filter(None, [example]), values=values)
    stored = server.request_json(f"/apis/ray.io/v1/namespaces/{namespace}/rayclusters/kvferry")
    assert len(stored["spec"]["workerGroupSpecs"]) == len(
        objects["RayCluster", "kvferry"]["spec"]["workerGroupSpecs"]
    )


def test_the_schema_is_enforced(server):
    cluster = render_chart()["RayCluster", "kvferry"]
    cluster["spec"]["headGroupSpec"]["template"]["spec"]["containers"][0]["comand"] = []
    with pytest.raises(ValueError, match="unknown field"):
        server.request_json(get_object_path("default", cluster) + STRICT, cluster)


def test_an_upgrade_keeps_the_random_secrets_and_a_new_key_leaves_the_workers_alone(server):
    paths = (
        "/api/v1/namespaces/default/secrets/kvferry",
        "/apis/ray.io/v1/namespaces/default/rayclusters/kvferry",
    )
    install(server, "default")
    secret, cluster = map(server.request_json, paths)
    install(server, "default", values={"secrets": {"apiKeys": ["new"]}})
    assert server.request_json(paths[0])["data"] == secret["data"] | {"api-keys": "bmV3"}
    assert server.request_json(paths[1])["spec"] == cluster["spec"]
