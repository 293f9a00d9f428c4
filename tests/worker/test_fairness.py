"""Two tenants on a real gateway with a real prefill worker and decode worker."""

import asyncio
from types import SimpleNamespace

import pytest

from kvferry.core.config import LoraConfig
from kvferry.core.lora import LoraRequest
from kvferry.gateway.auth.tenants import read_tenants
from kvferry.scheduler.sequence import SequenceStatus
from kvferry.worker import lora_slots
from tests.support.engines import EngineHarness
from tests.support.real_gateway import run_real_gateway, run_real_workers
from tests.support.tiny_models import save_tiny_model
from tests.support.waiting import wait_until

FLOOD_HEADERS, VICTIM_HEADERS = ({"authorization": f"Bearer {key}"} for key in ("flood", "victim"))


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


async def test_flood_changes_no_response_and_grammar_over_limits_returns_400(model_directory):
    request = {"prompt": list(range(10, 110)), "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    async with (
        run_real_workers(model_directory) as (info, workers),
        run_real_gateway(model_directory, info, tenants=read_tenants(["flood", "victim"])) as api,
    ):
        expected = await api.post("/v1/completions", request, headers=VICTIM_HEADERS)
        prefill_scheduler, decode_scheduler = (worker.engine.scheduler for worker in workers)
        flood_request = request | {"n": 128, "max_tokens": 1900}
        flood = asyncio.create_task(api.post("/v1/completions", flood_request, headers=FLOOD_HEADERS))
        await wait_until(lambda: len(decode_scheduler.running) == decode_scheduler.config.max_num_seqs)
        reply = await api.post("/v1/completions", request | {"cache_salt": "new"}, headers=VICTIM_HEADERS)
        assert reply["choices"] == expected["choices"]
        assert decode_scheduler.num_preemptions > 0 and not flood.done()
        flood.cancel()

        # The first regex exceeds the limits during decoding, and the second in its first mask.
        for regex in "[ab]c{400000}", "c{400000}":
            body = {"prompt": [5], "max_tokens": 1900, "structured_outputs": {"regex": regex}}
            reply = await api.post("/v1/completions", body, headers=FLOOD_HEADERS, status=400)
            assert reply["error"]["code"] == "invalid_grammar"
        await wait_until(
            lambda: (
                not (
                    prefill_scheduler.block_pool.num_used_blocks
                    or decode_scheduler.block_pool.num_used_blocks
                )
            )
        )


async def test_a_tenant_leaves_an_adapter_slot_for_the_others(model_directory, monkeypatch):
    engine = EngineHarness(model_directory, lora=LoraConfig(max_loras=2)).engine
    runner = engine.model_runner
    monkeypatch.setattr(lora_slots, "_load_packed_adapter", lambda weight_pool, adapter: [adapter.digest])
    monkeypatch.setattr(engine.executor, "load_lora", lambda slot, weights: None)
    slots = lora_slots.LoraSlotManager(engine.executor, runner.lora_manager.weight_pool, runner.device)

    def request_slot(tenant, digest):
        sequence = SimpleNamespace(tenant=tenant, status=SequenceStatus.RUNNING, lora_slot=-1)
        return sequence, asyncio.create_task(slots.acquire_slot(sequence, LoraRequest(digest, ())))

    first, first_task = request_slot("flood", b"first")
    second, second_task = request_slot("flood", b"second")
    victim, victim_task = request_slot("victim", b"third")
    await asyncio.wait_for(asyncio.gather(first_task, victim_task), 20)
    assert {first.lora_slot, victim.lora_slot} == {0, 1} and not second_task.done()
    first.status = SequenceStatus.FINISHED
    await asyncio.wait_for(second_task, 20)
    assert second.lora_slot == first.lora_slot
