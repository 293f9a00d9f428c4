"""Runs the CPU trial's pods as local processes, and uses them: MODEL_DIRECTORY [--replace-pods]."""

import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import openai
import psutil
import pytest
import redis

from tests.deploy.chart import CHART_DIRECTORY, get_secret_value, render_chart
from tests.deploy.pods import SimulatedRelease
from tests.support.server import wait_until

LONG = 1500
QUESTION = [{"role": "user", "content": "Which ferry crosses the river in the morning? " * 4}]


def client(pod, key):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{pod.url}/v1", api_key=key, max_retries=0, http_client=http)


def chat(pod, max_tokens=8, **options):
    return client(pod, "user-key").chat.completions.create(
        model="trial",
        messages=QUESTION,
        max_tokens=max_tokens,
        temperature=0,
        extra_body={"ignore_eos": True},
        **options,
    )


def start_long_stream(pod):
    return chat(pod, LONG, stream=True, stream_options={"include_usage": True})


def count_tokens(stream):
    return list(stream)[-1].usage.completion_tokens


def start_ray(release):
    head = release.start_pod("head")
    head.wait_for_probes("readinessProbe")
    return head, release.start_pod("prefill"), release.start_pod("decode")


def main(stack, model, replace_pods):
    values = {
        "model": f"/models/{model.name}",
        "servedModelName": "trial",
        "secrets": {"apiKeys": ["user-key"]},
    }
    # The pods share one kernel: without this, UCX would find its way through shared memory.
    values |= {"rdma": {"ucxTls": "tcp,self"}, "extraEnv": [{"name": "OMP_NUM_THREADS", "value": "1"}]}
    objects = render_chart(CHART_DIRECTORY / "examples/cpu-trial.yaml", values)
    release = SimulatedRelease(stack, objects, model.parent)

    storage, cache = release.start_pod("redis"), release.start_pod("redis-cache")
    for pod in storage, cache:
        pod.wait_for_probes("readinessProbe")
        with pytest.raises(redis.AuthenticationError):
            redis.Redis(pod.ip).ping()
    gateways = [release.start_pod("gateway", replica) for replica in range(2)]  # before what they join
    head, *workers = start_ray(release)
    for pod in head, *workers, *gateways:
        pod.wait_for_probes("startupProbe", "readinessProbe", "livenessProbe")

    first, second = map(chat, gateways)
    assert first.choices == second.choices and first.usage.completion_tokens == 8
    assert second.usage.prompt_tokens_details.cached_tokens
    receipt = client(gateways[1], "user-key").get(f"/receipts/{first.id}", cast_to=object)
    assert {(each["source_worker"], each["status"]) for each in receipt["transfers"]} == {("prefill-0", "ok")}
    conversation = client(gateways[0], "user-key").conversations.create()
    assert client(gateways[1], "user-key").conversations.retrieve(conversation.id) == conversation
    for pod, expected_key_count in (storage, 1), (cache, 0):
        with redis.Redis(pod.ip, password=get_secret_value(objects, "redis-password")) as connection:
            assert len(connection.keys(f"*{conversation.id}")) == expected_key_count
    with pytest.raises(openai.AuthenticationError):
        client(gateways[0], "another-key").models.list()
    admin = client(gateways[0], get_secret_value(objects, "admin-key"))
    assert "kvferry_requests_total" in admin.get(f"{gateways[0].url}/metrics", cast_to=str)
    pids = {each["role"]: each["pid"] for each in admin.get("/cluster", cast_to=object)["workers"]}
    assert [psutil.Process(pids[role]).environ()["POD_IP"] for role in ("prefill", "decode")] == [
        pod.ip for pod in workers
    ]

    if replace_pods:
        stream = start_long_stream(gateways[0])
        workers.pop().remove()
        workers.append(release.start_pod("decode", replica=1))
        assert count_tokens(stream) == LONG
        gateways[1].wait_for_probes("readinessProbe")

    # Neither a gateway nor the head cuts a stream short when it is stopped.
    streams = [*map(start_long_stream, gateways)]
    for pod in gateways[1], head:
        pod.terminate()
    assert [*map(count_tokens, streams)] == [LONG, LONG]
    assert [pod.process.wait(60) for pod in (gateways[1], head)] == [0, 0]
    wait_until(lambda: not gateways[0].passes_probe("readinessProbe"))
    assert gateways[0].passes_probe("livenessProbe")
    for key in "ray-token", "cluster-secret", "redis-password", "admin-key":
        assert not any(get_secret_value(objects, key) in pod.log for pod in release.pods)

    if replace_pods:
        for pod in head, *workers:
            pod.remove()
        start_ray(release)
        gateways[0].wait_for_probes("readinessProbe")
        assert chat(gateways[0]).choices == first.choices


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Lets the clean-up run.
    with ExitStack() as stack:
        main(stack, Path(sys.argv[1]), "--replace-pods" in sys.argv)
