"""Reads through a staging buffer, over real NIXL, on a GPU if there is one."""

import random

import torch
from nixl_cu13 import _bindings as nixl

from kvferry.device.runtime import DeviceEvent, get_local_device
from kvferry.kv_transfer.nixl_agent import NixlAgent, has_connected_to
from kvferry.kv_transfer.staged_agent import StagedNixlAgent, create_peer_agent

HOST, BLOCK_COUNT, BLOCK_BYTES = "127.0.0.1", 24, 4096


def create_buffer():
    buffer = torch.randint(256, (BLOCK_COUNT, BLOCK_BYTES), dtype=torch.uint8, device=get_local_device())
    DeviceEvent(buffer.device).synchronize()
    return buffer


def test_a_staged_read_changes_exactly_the_requested_blocks():
    source, buffer, rng = NixlAgent(create_buffer(), HOST), create_buffer(), random.Random(0)
    agent, region = StagedNixlAgent(buffer, HOST, buffer_bytes=5 * BLOCK_BYTES), source.export_region()
    assert not has_connected_to(region)
    for block_count in 1, 4, 5, 6, 10, 23:
        sources, destinations = (rng.sample(range(BLOCK_COUNT), block_count) for _ in range(2))
        expected = buffer.clone()
        expected[destinations] = source.buffer[sources]
        stats = agent.read(region, sources, destinations)
        assert stats.succeeded and stats.transport == "UCX" and buffer.equal(expected)
    assert has_connected_to(region)
    assert not agent.read(region, [*range(5), BLOCK_COUNT], list(range(6))).succeeded


def test_staging_is_used_only_if_it_is_requested_or_the_buffer_cannot_be_registered(monkeypatch, caplog):
    buffer, register = create_buffer(), NixlAgent.register_memory
    assert isinstance(create_peer_agent(buffer, HOST), NixlAgent)
    with monkeypatch.context() as patch:
        patch.setenv("KVFERRY_STAGE_TRANSFERS", "1")
        assert isinstance(create_peer_agent(buffer, HOST), StagedNixlAgent)

    def register_except_buffer(self, region, first_block, num_blocks):
        if region.address == buffer.data_ptr():
            raise nixl.nixlBackendError("NIXL_ERR_BACKEND")
        register(self, region, first_block, num_blocks)

    monkeypatch.setattr(NixlAgent, "register_memory", register_except_buffer)
    source = NixlAgent(create_buffer(), HOST)
    assert create_peer_agent(buffer, HOST).read(source.export_region(), [3], [7]).succeeded
    assert buffer[7].equal(source.buffer[3]) and "staging buffer" in caplog.text
