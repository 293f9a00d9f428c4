"""Tests of the scheduler and the KV cache manager without a model. A dict represents the KV memory."""

import random
from array import array

import msgspec
import pytest

from kvferry.core.messages import SamplingParams
from kvferry.kv_cache.block_pool import BlockPool
from kvferry.kv_cache.block_table import FULL_RETENTION, NULL_BLOCK, RECURRENT_RETENTION, KVRetention
from kvferry.kv_cache.manager import KVCacheManager
from kvferry.scheduler.output import SchedulerOutput
from kvferry.scheduler.policy import SchedulerConfig
from kvferry.scheduler.scheduler import Scheduler
from kvferry.scheduler.sequence import SequenceStatus

BLOCK_SIZE = 4
LAYOUTS = [
    [FULL_RETENTION],
    [FULL_RETENTION, FULL_RETENTION],
    [FULL_RETENTION, KVRetention(9), KVRetention(9)],
    [FULL_RETENTION, RECURRENT_RETENTION, RECURRENT_RETENTION],
    [KVRetention(4)],
]


def make_scheduler(num_blocks, config, groups=(FULL_RETENTION,), **options):
    return Scheduler(KVCacheManager(BlockPool(range(num_blocks)), groups, BLOCK_SIZE), config, **options)


def make_sequence(scheduler, token_ids, max_tokens=5, root_hash=b"root", priority=0, request_id=""):
    params = SamplingParams(max_tokens=max_tokens)
    sequence = scheduler.create_sequence(request_id, array("i", token_ids), root_hash, params)
    sequence.priority = priority
    return sequence


def count_min_blocks(groups, num_tokens):
    return sum(retention.get_num_blocks(num_tokens, BLOCK_SIZE) for retention in groups)


def get_expected_kv(request, sequence, group, retention, positions):
    """Map the (block, offset) of each of `positions` to a value that identifies its prefix."""
    table, expected = request.block_ids[group], {}
    for position in positions:
        slot = table[position // BLOCK_SIZE], 0 if retention.is_recurrent else position % BLOCK_SIZE
        expected[slot] = group, sequence.root_hash, sequence.token_ids[: position + 1]
    return expected


def execute_batch(batch, groups, memory):
    """Write KV as the kernels do, and check that each token reads the KV of its own prefix."""
    scheduled = list(zip(batch.output.requests, batch.sequences, strict=True))
    for group, retention in enumerate(groups):
        previous_memory = dict(memory)
        for request, sequence in scheduled:
            assert request.token_ids == sequence.token_ids[request.start : request.end]
            written = get_expected_kv(request, sequence, group, retention, range(request.start, request.end))
            assert retention.is_recurrent or all(block != NULL_BLOCK for block, _ in written)
            memory.update((slot, value) for slot, value in written.items() if slot[0] != NULL_BLOCK)
        source = previous_memory if retention.is_recurrent else memory
        for request, sequence in scheduled:
            lookback = retention.lookback_tokens
            start = 0 if lookback is None else max(request.start - lookback, 0)
            end = request.start if retention.is_recurrent else request.end
            expected = get_expected_kv(request, sequence, group, retention, range(start, end))
            assert all(source[slot] == value for slot, value in expected.items())


def run_step(scheduler):
    """Schedule one step, and append a sampled token to each sequence that reaches its end."""
    batch = scheduler.schedule()
    for request, sequence in zip(batch.output.requests, batch.sequences, strict=True):
        if sequence.sampling_params and request.end == len(sequence.token_ids):
            sequence.token_ids.append(0)
    return batch


def run_to_completion(scheduler, sequence):
    """Return the number of cached prompt tokens, and the peak number of blocks in use."""
    scheduler.add_request(sequence)
    peak_num_blocks = 0
    while sequence.num_remaining_tokens:
        assert run_step(scheduler).sequences == [sequence]
        peak_num_blocks = max(peak_num_blocks, scheduler.block_pool.num_used_blocks)
    scheduler.finish_request(sequence)
    return sequence.prefill_report.cached_tokens, peak_num_blocks


@pytest.mark.parametrize("seed", range(100))
def test_every_step_reads_its_own_prefix_and_no_block_leaks(seed):
    rng = random.Random(seed)
    groups, config = LAYOUTS[seed % len(LAYOUTS)], SchedulerConfig(6, 24, 12)
    num_blocks = count_min_blocks(groups, 70) + rng.randint(0, 60)
    scheduler = make_scheduler(num_blocks, config, groups)
    pool, memory, unfinished, index = scheduler.block_pool, {}, [], set()
    prefixes = [rng.choices(range(3), k=rng.randint(0, 30)) for _ in range(3)]
    for step in range(5000):
        if step < 150 and rng.random() < 0.3:
            token_ids = rng.choice(prefixes) + rng.choices(range(3), k=rng.randint(1, 10))
            root_hash = rng.choice([b"one tenant", b"another"])
            unfinished.append(
                make_sequence(scheduler, token_ids, rng.randint(1, 30), root_hash, rng.randint(0, 1))
            )
            scheduler.add_request(unfinished[-1])
        if unfinished and rng.random() < 0.02:
            scheduler.finish_request(unfinished.pop(rng.randrange(len(unfinished))))
        output, sequences = batch = scheduler.schedule()
        assert (
            sum(request.end - request.start for request in output.requests) <= config.max_num_batched_tokens
        )
        assert len(set(sequences)) == len(sequences) <= config.max_num_seqs
        execute_batch(batch, groups, memory)
        for request, sequence in zip(output.requests, sequences, strict=True):
            if request.end == len(sequence.token_ids):
                sequence.token_ids.append(rng.randrange(3))
                if not sequence.num_remaining_tokens:
                    scheduler.finish_request(sequence)
                    unfinished.remove(sequence)
        changed = pool.take_changed_hashes()
        index = (index - set(changed)) | {key for key in changed if key in pool}
        if step >= 150 and not unfinished:
            break
    assert not unfinished
    assert (pool.num_used_blocks, pool.num_available_blocks) == (0, num_blocks)
    assert index == set(pool.get_cached_hashes())


@pytest.mark.parametrize("retention", [KVRetention(7), RECURRENT_RETENTION])
def test_a_windowed_group_holds_only_its_window_and_caches_it_where_prompts_diverge(retention):
    scheduler = make_scheduler(200, SchedulerConfig(4, 16, 16), [FULL_RETENTION, retention])
    pool, prefix = scheduler.block_pool, list(range(100))

    def run_request(token_ids):
        result = run_to_completion(scheduler, make_sequence(scheduler, token_ids))
        pool.release(pool.allocate(pool.num_reclaimable_blocks))  # Evict as other traffic would.
        return result

    num_cached_tokens, peak_num_blocks = run_request(prefix + [1] * 21)
    assert num_cached_tokens == 0 and peak_num_blocks <= 32 + 7
    assert run_request(prefix + [1] * 21 + [7] * 9)[0] == 120  # The conversation's next turn.
    assert run_request(prefix + [2] * 21)[0] == 0  # This request creates a checkpoint at the prefix's end.
    assert run_request(prefix + [3] * 21)[0] == 100


@pytest.mark.parametrize("retention", [KVRetention(7), RECURRENT_RETENTION])
def test_a_sequence_with_a_cache_hit_is_admitted_to_a_pool_of_minimum_size(retention):
    groups, prefix = [FULL_RETENTION, retention], list(range(20))
    scheduler = make_scheduler(count_min_blocks(groups, 60), SchedulerConfig(4, 16, 16), groups)
    run_to_completion(scheduler, make_sequence(scheduler, [*prefix, 1], max_tokens=1))
    assert run_to_completion(scheduler, make_sequence(scheduler, prefix + [2] * 39, max_tokens=1))[0] == 20


# 100 blocks are too few to admit the second sequence, and 130 are too few for its full chunk.
@pytest.mark.parametrize("num_blocks", [100, 130])
def test_window_blocks_stay_reserved_while_a_sequence_waits_for_remote_kv(num_blocks):
    groups = [FULL_RETENTION, KVRetention(63), KVRetention(63)]
    scheduler = make_scheduler(num_blocks, SchedulerConfig(4, 128, 128), groups)
    remote, local = (make_sequence(scheduler, [token_id] * 100) for token_id in range(2))
    remote.needs_remote_kv = True
    scheduler.add_request(remote)
    scheduler.add_request(local)
    scheduler.schedule()
    assert scheduler.kv_cache_manager.allocate_receive_blocks(remote.block_tables, 0, 99)


def test_a_preempted_prefill_that_is_fully_cached_on_readmission_holds_its_kv():
    scheduler = make_scheduler(20, SchedulerConfig(4, 8, 8))
    prefill = make_sequence(scheduler, range(16))
    prefill.sampling_params = None
    scheduler.add_request(prefill)
    scheduler.schedule()
    scheduler._preempt(prefill)
    scheduler.finish_request(prefill)
    run_to_completion(scheduler, make_sequence(scheduler, range(17)))
    scheduler.add_request(prefill)
    assert not scheduler.schedule().sequences and prefill.status is SequenceStatus.HOLDING_KV


class FakeOffloadBackend:
    can_offload = False

    def __init__(self):
        self.block_hashes = set()

    def find_match_end(self, sequence, start, end):
        return next((i for i in range(start, end) if sequence.block_hashes[i] not in self.block_hashes), end)


@pytest.mark.parametrize("is_offloaded", [True, False])
def test_a_preempted_sequence_is_admitted_to_load_its_offloaded_kv(is_offloaded):
    backend = FakeOffloadBackend()
    scheduler = make_scheduler(12, SchedulerConfig(4, 64, 64), offload_backend=backend)
    first = make_sequence(scheduler, [1] * 8, max_tokens=40, request_id="first")
    victim = make_sequence(scheduler, [2] * 8, max_tokens=40, request_id="victim")
    scheduler.add_request(first)
    scheduler.add_request(victim)
    while not (preempted_ids := run_step(scheduler).output.preempted_ids):
        pass
    assert preempted_ids == ["victim"] and len(victim.token_ids) == 25
    if is_offloaded:
        backend.block_hashes.update(victim.block_hashes)
    while first.num_remaining_tokens:  # Its growth evicts the victim's blocks from the device.
        run_step(scheduler)
    scheduler.finish_request(first)

    output = scheduler.schedule().output
    assert (output.admitted_ids, output.finished_ids) == (["victim"], ["first"])
    if is_offloaded:
        assert victim.status is SequenceStatus.WAITING_FOR_REMOTE_KV and not output.requests
        assert (victim.num_computed_tokens, victim.num_reusable_blocks) == (0, 6)
        scheduler.advance_to(victim, 24)
        scheduler.resume_request(victim)
        output = scheduler.schedule().output
    assert [(request.start, request.end) for request in output.requests] == [(24 if is_offloaded else 0, 25)]


def test_scheduler_output_is_serializable_and_marks_a_pending_token():
    scheduler = make_scheduler(10, SchedulerConfig(4, 64, 64))
    sequence = make_sequence(scheduler, [7, 8, 9], request_id="request")
    sequence.lora_slot = 2
    scheduler.add_request(sequence)
    output = scheduler.schedule().output
    encoded = msgspec.msgpack.encode(output, enc_hook=array.tobytes)
    assert (
        msgspec.msgpack.decode(encoded, type=SchedulerOutput, dec_hook=lambda _, data: array("i", data))
        == output
    )
    sequence.pending_sample_index = 5
    (request,) = scheduler.schedule().output.requests
    assert (request.start, request.end, len(request.token_ids)) == (3, 4, 0)
    assert (request.request_id, request.pending_sample_index, request.lora_slot) == ("request", 5, 2)


def test_a_lease_waits_for_memory_and_holds_its_blocks_until_it_is_released():
    scheduler = make_scheduler(10, SchedulerConfig(4, 64, 64))
    sequence, lease = make_sequence(scheduler, range(20)), scheduler.kv_cache_manager.create_lease("lease")
    scheduler.add_request(sequence)
    run_step(scheduler)
    scheduler.add_lease(lease, 8, sequence.tenant, 0)
    run_step(scheduler)
    assert lease.num_tokens == 0 and scheduler.num_missing_blocks > 0
    scheduler.finish_request(sequence)
    output = scheduler.schedule().output
    assert output.admitted_ids == ["lease"] and not output.requests
    assert lease.num_tokens == 8 * BLOCK_SIZE and scheduler.block_pool.num_used_blocks == 8
    scheduler.release_lease(lease)
    assert scheduler.block_pool.num_used_blocks == 0 and not scheduler.unfinished_sequences


def test_a_finished_sequence_can_keep_its_blocks_until_they_are_freed():
    scheduler = make_scheduler(10, SchedulerConfig(4, 64, 64))
    sequence = make_sequence(scheduler, range(10), max_tokens=1)
    sequence.keep_blocks_on_finish = True
    run_to_completion(scheduler, sequence)
    assert len(sequence.block_tables) == scheduler.block_pool.num_used_blocks == 3
    scheduler.free_blocks(sequence)
    assert scheduler.block_pool.num_used_blocks == 0


@pytest.mark.parametrize(("max_tokens", "exceeds_device"), [(2, False), (3, True)])
def test_a_sequence_stops_at_max_device_tokens(max_tokens, exceeds_device):
    scheduler = make_scheduler(10, SchedulerConfig(4, 64, 64))
    sequence = make_sequence(scheduler, range(10), max_tokens)
    sequence.max_device_tokens = 12
    run_to_completion(scheduler, sequence)
    assert (len(sequence.token_ids), sequence.exceeds_device) == (12, exceeds_device)


def test_lower_priority_values_are_admitted_first():
    scheduler = make_scheduler(50, SchedulerConfig(1, 64, 64))
    background, urgent = make_sequence(scheduler, [1, 2], priority=5), make_sequence(scheduler, [3, 4])
    scheduler.add_request(background)
    scheduler.add_request(urgent)
    assert scheduler.schedule().sequences == [urgent]
    assert background.status is SequenceStatus.WAITING


def test_a_block_is_evicted_before_the_blocks_of_its_prefix():
    scheduler = make_scheduler(3, SchedulerConfig(1, 64, 64))
    sequence = make_sequence(scheduler, range(12))
    scheduler.kv_cache_manager.allocate_slots(sequence.block_tables, 12)
    scheduler.advance_to(sequence, 12)
    scheduler.free_blocks(sequence)
    scheduler.block_pool.allocate(1)
    assert len(scheduler.block_pool.get_cached_blocks(sequence.block_hashes)) == 2
