"""Fairness among tenants, measured in scheduler steps. A dict represents the KV memory."""

import itertools
import random
from collections import Counter

import pytest

from kvferry.kv_cache.block_table import FULL_RETENTION
from kvferry.scheduler.policy import SchedulerConfig
from kvferry.scheduler.sequence import SequenceStatus
from tests.engine.test_scheduler import (
    LAYOUTS,
    count_min_blocks,
    execute_batch,
    make_scheduler,
    make_sequence,
)

STEP_US = 10_000
CONFIG = SchedulerConfig(
    max_num_seqs=32, max_num_batched_tokens=512, mixed_batch_tokens=512, attention_parity_tokens=1000
)


class Simulation:
    """Samples a token at the end of each step. With `checks_kv`, it verifies the KV that each step reads."""

    def __init__(self, num_blocks, config=CONFIG, groups=(FULL_RETENTION,), checks_kv=False):
        self.now_us, self.groups = 0, groups
        self.scheduler = make_scheduler(num_blocks, config, groups, clock=lambda: self.now_us)
        self.pool = self.scheduler.block_pool
        self._memory = {} if checks_kv else None
        self._token_ids = itertools.count()

    def add(self, tenant, prompt, max_tokens=10_000, salt="", priority=0, is_prefill_only=False):
        """An integer `prompt` is the length of a prompt that no other sequence has."""
        token_ids = [next(self._token_ids)] * prompt if isinstance(prompt, int) else prompt
        root_hash = f"{tenant}/{salt}".encode()
        sequence = make_sequence(self.scheduler, token_ids, max_tokens, root_hash, priority)
        sequence.tenant = tenant
        if is_prefill_only:
            sequence.sampling_params, sequence.needs_remote_kv = None, True
        self.scheduler.add_request(sequence)
        return sequence

    def run_step(self):
        """Return the step's requests by sequence."""
        self.now_us += STEP_US
        batch = self.scheduler.schedule()
        if self._memory is not None:
            execute_batch(batch, self.groups, self._memory)
        requests = dict(zip(batch.sequences, batch.output.requests, strict=True))
        assert len(requests) == len(batch.sequences)
        for sequence, request in requests.items():
            if sequence.sampling_params and request.end == len(sequence.token_ids):
                sequence.token_ids.append(next(self._token_ids))
                if not sequence.num_remaining_tokens:
                    self.scheduler.finish_request(sequence)
        for sequence in list(self.scheduler.holding_kv):
            self.scheduler.finish_request(sequence)
        for sequence in list(self.scheduler.waiting_for_kv):
            if sequence.sampling_params is None:
                self.scheduler.resume_request(sequence)
        return requests

    def run_steps(self, count):
        return [self.run_step() for _ in range(count)]

    def count_steps_to_finish(self, sequence, max_steps=2000):
        for count in range(1, max_steps):
            self.run_step()
            if sequence.status is SequenceStatus.FINISHED:
                return count
        pytest.fail(f"the sequence did not finish in {max_steps} steps")

    def count_slots(self):
        return Counter(sequence.tenant for sequence in self.scheduler.running)


def compute_step_cost(requests):
    return sum((r.end - r.start) * (1 + r.start / CONFIG.attention_parity_tokens) for r in requests.values())


FLOODS = {
    "choices": lambda index: {"prompt": [1] * 40},
    "salts": lambda index: {"prompt": [1] * 40, "salt": str(index)},
    "priorities": lambda index: {"prompt": 40, "priority": -1000 - index},
    "long prompts": lambda index: {"prompt": 1000},
    "prompts that fill the pool": lambda index: {"prompt": 3980, "max_tokens": 12},
    "choices that fill the pool": lambda index: {"prompt": [1] * 3600, "max_tokens": 390},
}


@pytest.mark.parametrize("flood", FLOODS)
@pytest.mark.parametrize("warm_up_steps", [3, 40])
def test_a_flood_delays_no_token_of_another_tenant(flood, warm_up_steps):
    simulation = Simulation(num_blocks=1000)
    for index in range(64):
        simulation.add("flood", **FLOODS[flood](index))
    simulation.run_steps(warm_up_steps)
    for _ in range(3):
        victim = simulation.add("victim", 30, max_tokens=20, priority=1000)
        assert simulation.count_steps_to_finish(victim) == 20


def test_a_prefill_worker_serves_another_tenant_between_the_chunks_of_a_flood():
    simulation = Simulation(num_blocks=4000)
    for _ in range(20):
        simulation.add("flood", 3000, is_prefill_only=True)
    simulation.run_steps(5)
    # One step admits it, and the next computes it.
    assert simulation.count_steps_to_finish(simulation.add("victim", 100, is_prefill_only=True)) == 2


def test_sequences_that_wait_for_remote_kv_leave_blocks_for_another_tenant():
    simulation = Simulation(num_blocks=1000)
    for _ in range(20):
        simulation.add("flood", 600).needs_remote_kv = True
    simulation.run_step()
    victim = simulation.add("victim", 100)
    victim.needs_remote_kv = True
    simulation.run_step()
    assert victim.status is SequenceStatus.WAITING_FOR_REMOTE_KV


def test_slots_are_divided_equally_and_then_stay_assigned():
    simulation = Simulation(num_blocks=10_000)
    for tenant, count in ("first", 100), ("second", 50), ("small", 4):
        for _ in range(count):
            simulation.add(tenant, 4)
        simulation.run_steps(5)
    assert simulation.count_slots() == {"first": 14, "second": 14, "small": 4}
    num_preemptions = simulation.scheduler.num_preemptions
    simulation.run_steps(50)
    assert simulation.scheduler.num_preemptions == num_preemptions


def test_priority_orders_admission_and_preemption_within_a_tenant():
    simulation = Simulation(num_blocks=1000, config=SchedulerConfig(4, 64, 64))
    flood = [simulation.add("flood", 4, priority=priority) for priority in (3, 0, 2, 1)]
    simulation.run_step()
    others = [simulation.add("other", 4, priority=priority) for priority in (9, 8, 7)]
    simulation.run_step()
    assert set(simulation.scheduler.running) == {flood[1], flood[3], others[1], others[2]}


def test_a_shared_prefix_counts_once_toward_a_tenants_kv():
    simulation = Simulation(num_blocks=300)
    sharers = [simulation.add("sharing", [1] * 200) for _ in range(8)]
    for _ in range(8):
        simulation.add("large", 100)
    simulation.run_steps(5)
    for _ in range(25):
        simulation.run_step()
        assert all(sequence.status is SequenceStatus.RUNNING for sequence in sharers)
    assert simulation.scheduler.num_preemptions > 0


def test_long_prompts_cost_a_decoding_tenant_at_most_two_full_batches_per_step():
    config = SchedulerConfig(128, 2048, 2048, attention_parity_tokens=CONFIG.attention_parity_tokens)
    simulation = Simulation(num_blocks=10_000, config=config)
    for _ in range(8):
        simulation.add("flood", 4000, max_tokens=1)
    assert max(map(compute_step_cost, simulation.run_steps(6))) <= config.max_num_batched_tokens + 32 * 5
    simulation.add("victim", 20)
    costs = list(map(compute_step_cost, simulation.run_steps(100)))
    assert config.max_num_seqs < min(costs) and max(costs) <= 2 * config.max_num_seqs + 1


def test_long_contexts_decode_round_robin_only_while_a_smaller_tenant_decodes():
    simulation = Simulation(num_blocks=10_000, config=SchedulerConfig(32, 512, 512, max_decode_blocks=1000))
    flood = [simulation.add("flood", 800) for _ in range(10)]
    assert len(simulation.run_steps(30)[-1]) == len(flood)
    victim = simulation.add("victim", 8)
    simulation.run_step()
    steps = simulation.run_steps(20)
    counts = Counter(itertools.chain(*steps))
    assert counts == {victim: 20} | dict.fromkeys(flood, 8)
    assert all(
        sum(len(sequence.block_tables) for sequence in step if sequence in flood) <= 1000 for step in steps
    )


def test_tenants_with_prompts_to_compute_get_equal_prefill_tokens():
    simulation = Simulation(num_blocks=10_000)
    for tenant, count, length in ("many", 200, 100), ("few", 40, 500):
        for _ in range(count):
            simulation.add(tenant, length, max_tokens=1)
    totals = Counter()
    for requests in simulation.run_steps(40):
        for sequence, request in requests.items():
            totals[sequence.tenant] += request.end - request.start
    assert totals["many"] == pytest.approx(totals["few"], rel=0.15)


def test_a_prompt_larger_than_an_equal_share_is_not_starved():
    simulation = Simulation(num_blocks=200)
    large = None
    for step in range(1500):
        while sum(sequence.tenant == "flood" for sequence in simulation.scheduler.unfinished_sequences) < 24:
            simulation.add("flood", 40, max_tokens=10 + step % 17)
        if step == 10:
            large = simulation.add("large", 600, max_tokens=30)
        simulation.run_step()
        if large and large.status is SequenceStatus.FINISHED:
            break
    assert large.status is SequenceStatus.FINISHED


@pytest.mark.parametrize("seed", range(30))
def test_random_floods_corrupt_no_kv_and_delay_a_small_request_by_few_steps(seed):
    rng, groups = random.Random(seed), LAYOUTS[seed % len(LAYOUTS)]
    num_blocks = 2 * count_min_blocks(groups, 70) + rng.randint(0, 40)
    config = SchedulerConfig(6, 24, 12, attention_parity_tokens=50, max_decode_blocks=rng.choice([8, 1000]))
    simulation = Simulation(num_blocks, config, groups, checks_kv=True)
    scheduler, victim, victim_step = simulation.scheduler, None, 0
    prefixes = [rng.choices(range(3), k=rng.randint(0, 30)) for _ in range(3)]
    for step in range(5000):
        if step < 80 and rng.random() < 0.6:
            prompt = rng.choice(prefixes) + rng.choices(range(3), k=rng.randint(1, 10))
            tenant, salt, priority = rng.choice(["a", "a", "b"]), rng.choice("xy"), rng.randint(-5, 5)
            simulation.add(tenant, prompt, rng.randint(1, 30), salt, priority)
        if rng.random() < 0.05 and (queued := scheduler.unfinished_sequences):
            scheduler.finish_request(rng.choice(queued))
        if step < 80 and step % 16 == 15:
            victim, victim_step = simulation.add("victim", 3, max_tokens=2), step
        requests = simulation.run_step().values()
        assert sum(request.end - request.start for request in requests) <= config.max_num_batched_tokens
        assert len(scheduler.running) + len(scheduler.waiting_for_kv) <= config.max_num_seqs
        assert victim is None or victim.status is SequenceStatus.FINISHED or step - victim_step < 4
        if step >= 80 and not scheduler.unfinished_sequences:
            break
    assert not scheduler.unfinished_sequences
    assert (simulation.pool.num_used_blocks, simulation.pool.num_available_blocks) == (0, num_blocks)


def test_an_arriving_tenant_waits_for_at_most_the_multi_tenant_step_cost():
    simulation = Simulation(10_000, SchedulerConfig(32, 1024, 1024, max_multi_tenant_step_cost=256))
    simulation.add("flood", 4000, max_tokens=1)
    token_counts = [sum(each.end - each.start for each in simulation.run_step().values()) for _ in range(5)]
    assert 200 < min(token_counts) <= max(token_counts) <= 256
