"""The deployment's membership and the autoscaler's loop, with fakes for Ray's actors."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock

from msgspec.structs import replace

from kvferry.cluster.autoscaler import Autoscaler
from kvferry.cluster.config import AutoscalerConfig, EngineConfig
from kvferry.cluster.control_server import GatewayReport, LatencySamples
from kvferry.cluster.deployment import Deployment
from kvferry.cluster.hub import ModelSource
from kvferry.core.config import BatchConfig, CacheConfig, ModelConfig, WorkerInfo
from tests.support.waiting import wait_until

CONFIG = EngineConfig(
    source=ModelSource(""), model=ModelConfig(path=""), cache=CacheConfig(), batch=BatchConfig()
)
MEMBER = WorkerInfo(
    id="",
    role="decode",
    epoch=1,
    pid=0,
    address=("", 0),
    device="",
    identity=b"",
    vocab_size=0,
    block_size=16,
    max_model_len=64,
)


class FakeDevice:
    def __init__(self, name):
        self.slots, self.host, self.store_id = [(name, "decode")], "first", None
        self.memory_server = SimpleNamespace(call=self._start_store)

    async def _start_store(self, _method, name, *_, **__):
        return replace(MEMBER, id=name, role="store", address=(self.host, 0))


async def test_each_node_has_one_store_after_memory_servers_restart():
    devices = [FakeDevice("a"), FakeDevice("b")]
    deployment = Deployment(devices, CONFIG, "run", b"", None)
    for hosts in ["first", "first"], ["second", "third"], ["fourth", "fourth"]:
        deployment.members.clear()
        for device, host in zip(devices, hosts, strict=True):
            device.host = host
            await deployment.start_store(device)
        assert sorted(store.address[0] for store in deployment.members.values()) == sorted(set(hosts))
        assert [deployment.get_store(device).address[0] for device in devices] == hosts


async def test_unresponsive_gateways_do_not_count_as_idle():
    config = AutoscalerConfig(tpot_s=1, max_extra_decode=1, interval_s=0.001, scale_down_s=0.001)
    deployment = Deployment([FakeDevice("a")], replace(CONFIG, autoscaler=config), "run", b"", None)
    supervisor, control = AsyncMock(), SimpleNamespace(collect_reports=AsyncMock(return_value=[None]))
    autoscaler = Autoscaler(config, deployment, supervisor, control)
    deployment.devices.append(FakeDevice("b"))
    deployment.roles["b"] = "decode"
    deployment.members = {name: replace(MEMBER, id=name) for name in "ab"}

    running = asyncio.create_task(autoscaler.run())
    await wait_until(lambda: control.collect_reports.await_count > 40)
    assert not supervisor.remove_worker.called
    control.collect_reports.return_value = [GatewayReport(set(), {}, LatencySamples())]
    await wait_until(lambda: supervisor.remove_worker.called)
    running.cancel()
