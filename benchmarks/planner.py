"""Checks that the autoscaler converges, by applying its policy to the simulator under steady loads.

python -m benchmarks.planner [--minutes 30] [--verbose]
"""

import argparse
import random
from functools import partial
from itertools import product

from msgspec.structs import replace

from kvferry.bench.workload import BenchConversation, ConversationTurn, PromptPiece
from kvferry.cluster.autoscaler_policy import OPPOSITE_ROLE, AutoscalerPolicy, WorkerPoolStats
from kvferry.cluster.config import AutoscalerConfig
from kvferry.cluster.control_client import LatencyCollector
from kvferry.core.trace import RequestTrace
from kvferry.router.placement import WorkerSelector
from kvferry.simulator.profile import QWEN3_8B_H100
from kvferry.simulator.simulation import Simulation, SimulationScenario, WorkerCounts

MIN_WORKERS, MAX_WORKERS = 3, 8
WORKER_STARTUP_S = 60
SAMPLES_PER_INTERVAL = 10
# Each load is: requests per second, prompt tokens, output tokens, and the TTFT and TPOT limits in seconds.
LOADS = [
    (1.0, 16384, 64, 1.2, 0.025),
    (2.5, 8192, 256, 0.6, 0.012),
    (6.0, 8192, 256, 1.0, 0.012),
    (3.0, 4096, 1024, 0.5, 0.007),
]


class AutoscaledSimulation(Simulation):
    def __init__(self, scenario, config, prefill_at):
        super().__init__(scenario, WorkerCounts(0, MAX_WORKERS))
        self.selector = WorkerSelector(self.worker_states, self.index, prefill_at)
        self.config, self.policy = config, AutoscalerPolicy(config, can_switch_roles=True)
        self.actions, self.traces, self.running = [], [], {}
        self.pools = {"prefill": self._prefillers, "decode": self._decoders}
        self._decoders.clear()
        for state, role in zip(
            self.worker_states, ["prefill"] + ["decode"] * (MIN_WORKERS - 1), strict=False
        ):
            self.add_worker(state, role)
        for worker in self.workers:
            worker.run_prefill = partial(self.trace_prefill, worker.run_prefill)
            worker.scheduler.finish_request = partial(self.trace_finish, worker.scheduler.finish_request)
        self.is_worker_starting = False

    async def trace_prefill(self, prefill, sequence, *source_workers):
        trace = self.running[sequence] = RequestTrace(
            request_id=str(len(self.traces)), submit_us=sequence.arrival_us
        )
        self.traces.append(trace)
        num_cached_tokens = await prefill(sequence, *source_workers)
        trace.first_token_us = self._clock.now_us()
        return num_cached_tokens

    def trace_finish(self, finish_request, sequence):
        if trace := self.running.get(sequence):
            trace.end_us = self._clock.now_us()
        finish_request(sequence)

    def add_worker(self, state, role):
        state.info = replace(state.info, role=role)
        state.add_load()
        self.pools[role].append(state)
        self.is_worker_starting = False
        self.policy.reset()

    async def run_autoscaler(self, seconds):
        collector = LatencyCollector()
        while self._clock.now_s < seconds:
            loads = {role: [] for role in OPPOSITE_ROLE}
            for _ in range(SAMPLES_PER_INTERVAL):
                await self._clock.sleep(self.config.interval_s / SAMPLES_PER_INTERVAL)
                for role, pool in self.pools.items():
                    loads[role] += [state.stats for state in pool]
            # End each run of decode steps, because its tokens are appended only when it ends.
            for worker in self.workers:
                worker.wake_up()
            await self._clock.sleep(0.05)
            for sequence, trace in list(self.running.items()):
                trace.output_tokens = len(sequence.token_ids) - sequence.num_prompt_tokens
                if trace.end_us:
                    collector.finished_traces.append(self.running.pop(sequence))
            latencies = collector.collect_latencies(list(self.running.values()), self._clock.now_us())
            size = sum(map(len, self.pools.values()))
            bounds = (
                not self.is_worker_starting and size < MAX_WORKERS,
                not self.is_worker_starting and size > MIN_WORKERS,
            )
            pools = {
                role: WorkerPoolStats.from_samples(role, len(self.pools[role]), loads[role], *bounds)
                for role in OPPOSITE_ROLE
            }
            if decision := self.policy.decide(pools, latencies):
                self.apply_decision(decision)
                self.policy.reset()

    def apply_decision(self, decision):
        role = decision.role
        self.actions.append((self._clock.now_s, decision))
        if decision.action == "add":
            unused_worker = next(
                state
                for state in self.worker_states
                if all(state not in pool for pool in self.pools.values())
            )
            self.is_worker_starting = True
            self._clock.call_later(WORKER_STARTUP_S, partial(self.add_worker, unused_worker, role))
        elif decision.action == "drain":
            self.pools[role].pop()
        else:
            starting = self.is_worker_starting
            self.add_worker(self.pools[OPPOSITE_ROLE[role]].pop(), role)
            self.is_worker_starting = starting


def simulate(load, prefill_at, seconds, seed=0):
    """Arrivals are a Poisson process, and prompt lengths vary uniformly by 50%."""
    rate, num_prompt_tokens, num_output_tokens, ttft_s, tpot_s = load
    rng, clients, time_s = random.Random(seed), [], 0.0
    while (time_s := time_s + rng.expovariate(rate)) < seconds:
        piece = PromptPiece(str(len(clients)), int(num_prompt_tokens * rng.uniform(0.5, 1.5)))
        clients.append([BenchConversation((), (ConversationTurn(time_s, (piece,), num_output_tokens),))])
    scenario = SimulationScenario(profile=replace(QWEN3_8B_H100, block_size=256), clients=clients)
    simulation = AutoscaledSimulation(scenario, AutoscalerConfig(ttft_s=ttft_s, tpot_s=tpot_s), prefill_at)
    simulation._clock.start_process(simulation.run_autoscaler(seconds))
    simulation.run()
    return simulation


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--verbose", action="store_true", help="print each action")
    options = parser.parse_args()
    seconds = 60 * options.minutes
    print(
        "load, --prefill-at: prefill + decode at the end; actions in each half; second half within the goals"
    )
    for load, prefill_at in product(LOADS, ("auto", "remote")):
        simulation = simulate(load, prefill_at, seconds)
        num_late_actions = sum(time_s > seconds / 2 for time_s, _ in simulation.actions)
        traces = [trace for trace in simulation.traces if trace.submit_us > seconds / 2 * 1e6]
        ttft_attainment = sum(
            trace.first_token_us - trace.submit_us <= load[3] * 1e6 for trace in traces
        ) / len(traces)
        tpot_attainment = sum(
            trace.end_us - trace.first_token_us <= load[4] * load[2] * 1e6 for trace in traces
        ) / len(traces)
        print(
            f"{load}, {prefill_at}: {len(simulation.pools['prefill'])} + {len(simulation.pools['decode'])}; "
            f"{len(simulation.actions) - num_late_actions}, {num_late_actions}; "
            f"{ttft_attainment:.0%}, {tpot_attainment:.0%}",
            flush=True,
        )
        for time_s, decision in simulation.actions if options.verbose else ():
            print(f"  {time_s:5.0f} s: {decision.action} {decision.role}; {decision.reason}")


if __name__ == "__main__":
    main()
