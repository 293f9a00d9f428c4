"""Gateways that receive the membership from a control server, with scripted workers."""

import asyncio
import logging
from contextlib import asynccontextmanager

import pytest
import typer
from msgspec.structs import replace

from kvferry.cli.join_options import parse_address, read_cluster_secret
from kvferry.cluster.control_client import wait_for_cluster_info, watch_membership
from kvferry.cluster.control_server import ControlEndpoint, ControlServer
from kvferry.core.errors import StartupError
from tests.router.test_router import (
    count_indexed_blocks,
    drain_stream,
    generate_consecutive_tokens,
    make_prompt,
    run_router,
    submit_request,
)
from tests.support.scripted_worker import run_scripted_cluster
from tests.support.waiting import wait_until

TOKENIZER = b"tokenizer"


async def run_control_server(info):
    control = ControlServer(TOKENIZER)
    address = await control.listen(("127.0.0.1", 0), info.secret)
    control.publish_membership(info)
    return control, ControlEndpoint(address, info.secret, info.redis_url)


@asynccontextmanager
async def run_joined_gateway(info):
    """Yield the router, the control server, and a function that publishes a membership and waits for it."""
    control, rendezvous = await run_control_server(info)

    async def publish(*members):
        control.publish_membership(replace(info, workers=members))
        while not any(await control.collect_reports()):
            await asyncio.sleep(0.01)

    assert await wait_for_cluster_info(rendezvous, TOKENIZER) == info
    async with run_router(info) as router:
        following = asyncio.create_task(watch_membership(rendezvous, router, info.run_id))
        await publish(*info.workers)
        yield router, control, publish
        control.publish_membership(replace(info, run_id="the next"))
        await following


async def test_a_worker_that_changes_role_keeps_its_streams_and_its_cache():
    cluster = run_scripted_cluster(generate_consecutive_tokens, prefill=1, prefill_at="remote")
    async with cluster as (info, [first, second]), run_joined_gateway(info) as (router, control, publish):
        await drain_stream(submit_request(router, make_prompt(1)))
        await wait_until(lambda: count_indexed_blocks(router)[0] == 64)
        first.step_gate.clear()
        running = submit_request(router, make_prompt(2), max_tokens=50)
        await publish(replace(first.info, role="prefill"), replace(second.info, role="decode"))
        assert count_indexed_blocks(router)[0] >= 64

        await control.collect_reports(latencies=True)
        later = await drain_stream(submit_request(router, make_prompt(3)))
        assert (later.prefill_worker, later.decode_worker) == (first.info.id, second.info.id)
        [report] = await control.collect_reports(latencies=True)
        assert [len(report.latencies.first_token_s), len(report.latencies.waiting_s)] == [1, 1]

        first.step_gate.set()
        trace = await drain_stream(running)
        assert (trace.decode_worker, trace.output_tokens, trace.migrations) == (first.info.id, 50, [])


async def test_a_worker_joins_is_drained_and_leaves_and_its_id_is_used_again(redis_url):
    cluster = run_scripted_cluster(generate_consecutive_tokens, decode=2, redis_url=redis_url)
    async with (
        cluster as (info, [old, new]),
        run_joined_gateway(replace(info, workers=(old.info,))) as gateway,
    ):
        router, control, publish = gateway
        await publish(replace(old.info, state="down"), new.info)
        await wait_until(lambda: router.is_ready)
        await drain_stream(submit_request(router, make_prompt(1)))
        await wait_until(lambda: count_indexed_blocks(router) == [0, 64])
        new.step_gate.clear()
        running = submit_request(router, make_prompt(1))

        await publish(old.info, replace(new.info, state="draining"))
        await wait_until(lambda: router.is_ready)
        drained = asyncio.create_task(control.wait_until_unused({new.info.id}, timeout_s=600))
        assert (await drain_stream(submit_request(router, make_prompt(1)))).decode_worker == old.info.id
        assert [report.engaged for report in await control.collect_reports()] == [{new.info.id}]
        assert not drained.done()
        new.step_gate.set()
        assert not (await drain_stream(running)).migrations
        await drained

        await publish(old.info, replace(new.info, state="retired"))
        assert len(router.get_cluster_status()["workers"]) == 1
        await publish(old.info, new.info)
        await wait_until(
            lambda: [each["alive"] for each in router.get_cluster_status()["workers"]] == [True, True]
        )


async def test_a_gateway_with_another_secret_or_model_gets_no_cluster(caplog):
    async with run_scripted_cluster(generate_consecutive_tokens) as (info, _):
        _, rendezvous = await run_control_server(info)
        with pytest.raises(StartupError, match="same MODEL"):
            await wait_for_cluster_info(rendezvous, b"another tokenizer")
        with caplog.at_level(logging.WARNING):
            waiting = asyncio.create_task(
                wait_for_cluster_info(replace(rendezvous, secret=b"other"), TOKENIZER)
            )
            await wait_until(lambda: "secret" in caplog.text)
        assert waiting.cancel()


def test_a_weak_secret_and_a_bad_address_are_refused(monkeypatch):
    monkeypatch.setenv("KVFERRY_CLUSTER_SECRET", "short")
    with pytest.raises(typer.BadParameter, match="KVFERRY_CLUSTER_SECRET"):
        read_cluster_secret("--join")
    assert parse_address("[::1]:7000") == ("::1", 7000)
    for text in "head", ":7000", "head:port", "head:70000", "http://head:7000":
        with pytest.raises(typer.BadParameter, match="HOST:PORT"):
            parse_address(text)
