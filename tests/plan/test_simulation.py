import random

import pytest
from msgspec.structs import replace

from kvferry.bench.workload import (
    AgentWorkload,
    BenchConversation,
    ConversationTurn,
    PrefixTreeLevel,
    PromptPiece,
)
from kvferry.simulator import worker
from kvferry.simulator.profile import QWEN3_8B_H100, HardwareProfile
from kvferry.simulator.simulation import Simulation, SimulationScenario, WorkerCounts

# A step takes 10 ms plus 10 us per token, independent of the context length.
CONTEXT_FREE_PROFILE = HardwareProfile(
    name="flat",
    step_ms=[(1, 10.01), (1001, 20.01)],
    read_ns=1e-6,
    pair_ns=1e-6,
    request_ms=1,
    kv_tokens=16384,
    kv_bytes_per_token=1024,
    host_gb_per_s=10,
    link_gb_per_s=10,
)


def make_scenario(num_agents, profile=CONTEXT_FREE_PROFILE, host_cache_gb=0, echo=True, **overrides):
    defaults = {
        "shared": [PrefixTreeLevel(2, 1024)],
        "turns": 3,
        "task_tokens": 2048,
        "result_tokens": 128,
        "output_tokens": 64,
    }
    conversations = AgentWorkload(
        **defaults | {"tool_seconds": 1, "jitter": 0} | overrides
    ).generate_conversations(num_agents)
    clients = [[conversation] for conversation in conversations]
    return SimulationScenario(
        profile=profile, clients=clients, ramp_s=1, host_cache_gb=host_cache_gb, echo=echo
    )


def test_the_latency_of_one_request_matches_the_profile():
    summary = Simulation(make_scenario(1, turns=1), WorkerCounts(0, 1)).run()
    assert summary.first_token_ms.p50 == pytest.approx(1 + 10 + 30.72)
    assert summary.per_token_ms.p50 == pytest.approx(10.01)


@pytest.mark.parametrize(("echo", "expected_cached_tokens"), [(True, 3136 + 3392), (False, 3072 + 3328)])
def test_each_turn_reuses_the_full_blocks_of_the_previous_turn(echo, expected_cached_tokens):
    assert (
        Simulation(make_scenario(1, echo=echo, output_tokens=128), WorkerCounts(0, 1)).run().cached_tokens
        == expected_cached_tokens
    )


def test_a_host_tier_caches_the_blocks_that_the_pool_evicts():
    large_pool = Simulation(
        make_scenario(24, replace(CONTEXT_FREE_PROFILE, kv_tokens=200_000)), WorkerCounts(0, 1)
    ).run()
    without_tier, with_tier = (
        Simulation(make_scenario(24, host_cache_gb=size), WorkerCounts(0, 1)).run() for size in (0, 1)
    )
    assert without_tier.cached_tokens < 0.7 * large_pool.cached_tokens
    assert with_tier.cached_tokens == large_pool.cached_tokens


def test_a_shared_prefix_is_read_once():
    one_prefix, distinct_prefixes = (
        Simulation(
            make_scenario(
                16, QWEN3_8B_H100, shared=[PrefixTreeLevel(n, 16384)], output_tokens=512, task_tokens=64
            ),
            WorkerCounts(0, 1),
        ).run()
        for n in (1, 16)
    )
    assert one_prefix.per_token_ms.p50 < 0.6 * distinct_prefixes.per_token_ms.p50


def test_prefill_workers_keep_long_prompts_out_of_decode_steps():
    scenario = make_scenario(16, QWEN3_8B_H100, turns=1, task_tokens=8192, output_tokens=256)
    scenario = replace(scenario, ramp_s=5)
    colocated, disaggregated = (
        Simulation(scenario, layout).run() for layout in (WorkerCounts(0, 1), WorkerCounts(1, 1))
    )
    assert disaggregated.per_token_ms.p90 < 0.7 * colocated.per_token_ms.p90


def test_merging_decode_steps_changes_latency_by_less_than_one_percent(monkeypatch):
    scenario = make_scenario(12, QWEN3_8B_H100, jitter=0.5, output_tokens=200)
    merged = Simulation(scenario, WorkerCounts(0, 1)).run()
    monkeypatch.setattr(worker, "_count_steps_until_event", lambda sequence: 1)
    stepwise = Simulation(scenario, WorkerCounts(0, 1)).run()
    assert merged.cached_tokens == stepwise.cached_tokens
    assert merged.request_ms.mean == pytest.approx(stepwise.request_ms.mean, rel=0.01)


def test_a_continued_conversation_is_evicted_later_than_a_new_one():
    def make_client(name, *times):
        pauses = [later - earlier for earlier, later in zip((0, *times), times, strict=False)]
        pieces = [(PromptPiece(f"{name} {i}", 64 if i else 2048),) for i in range(len(times))]
        return [
            BenchConversation(
                (), tuple(ConversationTurn(s, piece, 1) for s, piece in zip(pauses, pieces, strict=True))
            )
        ]

    def count_last_turn_cached_tokens(*times):
        other_clients = [make_client(number, 10 + number) for number in range(10)]
        with_last, without = (
            Simulation(
                SimulationScenario(
                    profile=CONTEXT_FREE_PROFILE, clients=[make_client("x", *request_times), *other_clients]
                ),
                WorkerCounts(0, 1),
            ).run()
            for request_times in (times, times[:-1])
        )
        return with_last.cached_tokens - without.cached_tokens

    assert count_last_turn_cached_tokens(1, 30) == 0
    assert count_last_turn_cached_tokens(0, 1, 30) == 2112


def test_an_overloaded_simulation_is_aborted():
    assert Simulation(make_scenario(200), WorkerCounts(0, 1)).run(ttft_timeout_s=1) is None


@pytest.mark.parametrize("seed", range(12))
def test_any_cluster_finishes_every_request_and_frees_every_block(seed):
    rng = random.Random(seed)
    profile = replace(
        CONTEXT_FREE_PROFILE,
        kv_tokens=rng.choice([8192, 30_000]),
        gpus_per_node=2,
        max_num_seqs=rng.choice([3, 256]),
    )
    scenario = make_scenario(
        rng.randrange(1, 30),
        profile,
        rng.choice([0, 0.002, 0.1]),
        jitter=rng.choice([0, 1]),
        output_tokens=rng.choice([1, 63, 700]),
        tool_seconds=rng.choice([0, 1]),
    )
    simulation = Simulation(scenario, WorkerCounts(rng.randrange(3), rng.randrange(1, 4)))
    assert simulation.run().completed == scenario.num_requests
    for simulated_worker, state in zip(simulation.workers, simulation.worker_states, strict=False):
        assert simulated_worker.pool.num_used_blocks == state.num_sequences == state.num_prefill_tokens == 0
        assert simulation.index.count_worker_blocks(state.index) == len(
            simulated_worker.pool.get_cached_hashes()
        )
