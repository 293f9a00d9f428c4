"""Compares placement and eviction with simpler policies, in the simulator of `kvferry plan`.

python -m benchmarks.routing TRACE [--host-cache-gb 1536] [--speed 1]
python -m benchmarks.routing --agents 384
"""

import argparse
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from kvferry.bench.trace import read_trace, trace_to_conversations
from kvferry.bench.workload import AgentWorkload, PrefixTreeLevel
from kvferry.router.placement import Placement, WorkerSelector
from kvferry.simulator.profile import QWEN3_8B_H100
from kvferry.simulator.simulation import Simulation, SimulationScenario, WorkerCounts

TRACE_BLOCK_SIZE = 512


class RoundRobin(WorkerSelector):
    request_counter = count()

    def _choose_placement(self, decoders, *_):
        return Placement(decoders[next(self.request_counter) % len(decoders)])


class OverlapPlusLoad(WorkerSelector):
    """Minimizes the blocks to prefill plus the blocks in use, counting only device cache hits."""

    def _choose_placement(self, decoders, prefillers, overlap, hashes, *_):
        def compute_cost(worker):
            queued = worker.num_backlog_tokens / worker.info.block_size
            return len(hashes) - overlap.num_device_blocks[worker.index] + queued + worker.stats.blocks_in_use

        return Placement(min(decoders, key=compute_cost))


POLICIES = {
    "kvferry": (WorkerSelector, True),
    "kvferry, plain LRU": (WorkerSelector, False),
    "overlap plus load": (OverlapPlusLoad, True),
    "round robin": (RoundRobin, True),
}


def simulate(scenario, num_workers, selector_class, uses_retention_priority):
    simulation = Simulation(scenario, WorkerCounts(0, num_workers))
    simulation.selector = selector_class(simulation.worker_states, simulation.index, "auto")
    for worker in [] if uses_retention_priority else simulation.workers:
        worker.pool.raise_retention_priority = lambda blocks: None
    return simulation.run()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, nargs="?", help="in Mooncake's format; without it, agents")
    parser.add_argument("--agents", type=int, default=384)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--host-cache-gb", type=float, default=1536)
    parser.add_argument("--gpus-per-node", type=int, default=8)
    parser.add_argument("--speed", type=float, default=1)
    parser.add_argument("--policy", action="append", choices=POLICIES)
    options = parser.parse_args()
    profile = replace(QWEN3_8B_H100, gpus_per_node=options.gpus_per_node)
    if options.trace:
        profile = replace(profile, block_size=TRACE_BLOCK_SIZE)
        conversations = trace_to_conversations(
            read_trace(options.trace, TRACE_BLOCK_SIZE), TRACE_BLOCK_SIZE, options.speed
        )
    else:
        conversations = AgentWorkload(
            shared=[PrefixTreeLevel(13, 16384)],
            turns=6,
            task_tokens=512,
            result_tokens=256,
            output_tokens=160,
            tool_seconds=0.5,
            jitter=0.5,
        ).generate_conversations(options.agents)
    scenario = SimulationScenario(
        profile=profile,
        clients=[[conversation] for conversation in conversations],
        ramp_s=0 if options.trace else 3,
        host_cache_gb=options.host_cache_gb,
    )
    for name in options.policy or POLICIES:
        summary = simulate(scenario, options.workers, *POLICIES[name])
        ttft = summary.first_token_ms
        print(
            f"{name:20} hits {summary.cached_tokens / summary.prompt_tokens:.1%}, "
            "first token mean/p50/p90/p99 "
            f"{ttft.mean:.0f}/{ttft.p50:.0f}/{ttft.p90:.0f}/{ttft.p99:.0f} ms, "
            f"per token p50/p90 {summary.per_token_ms.p50:.1f}/{summary.per_token_ms.p90:.1f} ms, "
            f"{summary.output_tokens_per_s:,.0f} tokens/s",
            flush=True,
        )


if __name__ == "__main__":
    main()
