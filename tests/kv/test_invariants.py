"""Runs two schedulers, a quota allocator, an offload store and verified transfers in random order.

There is no model. A token's KV is a digest of its group, its tenant and all tokens up to it, so a step
detects any block that is stale, corrupted or another sequence's. A recurrent block holds only the digest of
its latest token. Transfers use NIXL.
"""

import asyncio
import os
from array import array
from collections import Counter, deque
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from types import SimpleNamespace

import torch
from hypothesis import HealthCheck, event, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kvferry.core.config import WorkerInfo
from kvferry.core.messages import SamplingParams, WorkerStats
from kvferry.device.runtime import DeviceEvent
from kvferry.device.shared_memory import SharedDeviceMemory
from kvferry.kv_cache.block_pool import BlockPool
from kvferry.kv_cache.block_table import FULL_RETENTION, NULL_BLOCK, RECURRENT_RETENTION, KVRetention
from kvferry.kv_cache.manager import KVCacheManager
from kvferry.kv_cache.quota import BlockQuotaAllocator, QuotaRequest, ReleaseBlocks
from kvferry.kv_offload.server import LeaseResponse
from kvferry.kv_offload.store import OffloadStore
from kvferry.kv_transfer.manager import KVTransferManager, KVTransferMetadata, create_host_buffer
from kvferry.kv_transfer.nixl_agent import NixlAgent
from kvferry.scheduler.policy import SchedulerConfig
from kvferry.scheduler.scheduler import Scheduler
from kvferry.scheduler.sequence import Sequence, SequenceStatus
from kvferry.worker.engine_client import EngineClient
from kvferry.worker.kv_loaders.base import KVSource, LoadResult
from kvferry.worker.kv_loaders.offload import OffloadLoader, StoreOffloadBackend
from kvferry.worker.kv_loaders.puller import KVPuller

BLOCK_SIZE, TOKEN_BYTES, NUM_BUFFER_BLOCKS, NUM_HOST_SLOTS = 4, 32, 36, 16
MAX_MODEL_LEN = 7 * BLOCK_SIZE
LAYOUTS = [
    [FULL_RETENTION],
    [FULL_RETENTION, KVRetention(5)],
    [FULL_RETENTION, RECURRENT_RETENTION],
    [FULL_RETENTION, KVRetention(5), RECURRENT_RETENTION],
    [KVRetention(9)],
]
CPU = torch.device("cpu")
ROLES = "decode", "prefill"
INDICES = st.integers(0, 7)
ROOT_HASHES = st.sampled_from([b"one tenant", b"another"])


def make_worker_info(role):
    return WorkerInfo(
        id=role,
        role=role,
        epoch=1,
        pid=0,
        address=("127.0.0.1", 0),
        device="",
        identity=b"model",
        block_size=BLOCK_SIZE,
        max_model_len=MAX_MODEL_LEN,
        vocab_size=3,
    )


@cache
def get_shared_resources():
    """All examples share these, because creating a NIXL agent is slow."""
    buffer = torch.zeros(NUM_BUFFER_BLOCKS, BLOCK_SIZE * TOKEN_BYTES, dtype=torch.uint8)
    agent = NixlAgent(buffer, "127.0.0.1")
    host_memory = SharedDeviceMemory(NUM_HOST_SLOTS * BLOCK_SIZE * TOKEN_BYTES, CPU)
    host_buffer = create_host_buffer(host_memory.get_handle(), buffer)
    transfer_manager = KVTransferManager(
        make_worker_info("decode"), "run", buffer, agent.export_region(), host_buffer=host_buffer
    )
    return buffer, transfer_manager, asyncio.new_event_loop(), agent, host_memory


def compute_expected_kv(sequence, group, position):
    return sha256(bytes([group]) + sequence.root_hash + sequence.token_ids[: position + 1].tobytes()).digest()


class FakeStoreClient:
    """Reads from `store` in place of an `OffloadStoreClient`. It flips a bit in lease `corrupted_call_id`."""

    info, is_responsive = make_worker_info("store"), True

    def __init__(self, store, slots, corrupted_call_id):
        self.cached_hashes = self._store = store
        self._slots, self._corrupted_call_id, self._leases = slots, corrupted_call_id, []

    async def begin_read(self, keys):
        lease, checksums, _ = await self._store.begin_read(keys)
        if len(self._leases) == self._corrupted_call_id and lease.slots:
            self._slots[lease.slots[0], 5] ^= 1
        self._leases.append(lease)
        return LeaseResponse(len(self._leases) - 1, lease.keys, lease.slots, checksums)

    def end_lease(self, completion):
        lease = self._leases[completion.call_id]
        assert completion.corrupted == (completion.call_id == self._corrupted_call_id and bool(lease.slots))
        self._store.end_read(lease, completion.copied, completion.corrupted)


@dataclass(eq=False)
class RemotePrefill:
    receiver: Sequence
    sender: Sequence
    metadata: KVTransferMetadata | None = None


class NodeStateMachine(RuleBasedStateMachine):
    groups = None

    @initialize(groups=st.sampled_from(LAYOUTS))
    def start_node(self, groups):
        self.groups = groups
        self.min_blocks = sum(retention.get_num_blocks(MAX_MODEL_LEN, BLOCK_SIZE) for retention in groups)
        self.num_blocks = 2 * self.min_blocks + 10
        buffer, self.transfer_manager, loop, *_ = get_shared_resources()
        self.run = loop.run_until_complete
        self.kv_memory = buffer.zero_().numpy().reshape(NUM_BUFFER_BLOCKS, BLOCK_SIZE, TOKEN_BYTES)
        self.allocator = BlockQuotaAllocator(self.num_blocks)
        self.store = OffloadStore(NUM_HOST_SLOTS, None, None, lambda: None)
        self.schedulers, self.quotas, self.index = {}, {}, {}
        self.pending_grants = {role: deque() for role in ROLES}
        self.sequences = {role: [] for role in ROLES}
        self.remote_prefills = []
        for role in ROLES:
            self.start_worker(role)
        for role in ROLES * 2:
            self.rebalance_quota(role)
        for token_id in range(2):  # Populate the store.
            self.submit_request(token_id, 12, b"one tenant", 1, is_remote=False)
            self.run_steps(["decode"] * 3)
        self.offload_blocks(NUM_HOST_SLOTS, completes=True, evicts=True)

    def start_worker(self, role):
        manager = KVCacheManager(BlockPool(), self.groups, BLOCK_SIZE)
        self.schedulers[role] = Scheduler(manager, SchedulerConfig(3, 12, 8), clock=lambda: 1 << 62)
        self.quotas[role], self.index[role] = 0, set()
        self.send_to_allocator(role, QuotaRequest(role, self.min_blocks))

    def send_to_allocator(self, role, message):
        for recipient, grant in self.allocator.update(role, message).items():
            self.pending_grants[recipient].append(grant)

    def add_sequence(self, role, token_ids, root_hash, params=None, needs_remote_kv=False):
        sequence = self.schedulers[role].create_sequence("", array("i", token_ids), root_hash, params)
        sequence.needs_remote_kv = needs_remote_kv
        sequence.arrival_us = 0  # `_BYPASS_TIMEOUT_US` has expired for every sequence.
        self.sequences[role].append(sequence)
        self.schedulers[role].add_request(sequence)
        return sequence

    def finish_sequence(self, role, sequence):
        if sequence in self.sequences[role]:
            self.sequences[role].remove(sequence)
            self.schedulers[role].finish_request(sequence)

    def start_remote_prefill(self, receiver, prompt):
        sender = self.add_sequence("prefill", prompt[:-1], receiver.root_hash)
        self.remote_prefills.append(RemotePrefill(receiver, sender))

    def end_remote_prefill(self, prefill):
        self.remote_prefills.remove(prefill)
        self.finish_sequence("prefill", prefill.sender)
        if prefill.receiver in self.sequences["decode"]:
            self.schedulers["decode"].resume_request(prefill.receiver)

    @rule(
        token_id=st.integers(0, 2),
        length=st.integers(2, 16),
        root_hash=ROOT_HASHES,
        max_tokens=st.integers(1, 12),
        is_remote=st.booleans(),
    )
    def submit_request(self, token_id, length, root_hash, max_tokens, is_remote):
        prompt = [0] * BLOCK_SIZE + [token_id] * length
        params = SamplingParams(max_tokens=min(max_tokens, MAX_MODEL_LEN - len(prompt)))
        sequence = self.add_sequence("decode", prompt, root_hash, params, is_remote)
        if is_remote:
            self.start_remote_prefill(sequence, prompt)
            self.export_prefilled_blocks()

    @rule(roles=st.lists(st.sampled_from(ROLES), min_size=1, max_size=6))
    def run_steps(self, roles):
        for role in roles:
            output, sequences = self.schedulers[role].schedule()
            scheduled = list(zip(output.requests, sequences, strict=True))
            for group, retention in enumerate(self.groups):
                self.execute_group(scheduled, group, retention)
            for request, sequence in scheduled:
                if sequence.sampling_params and request.end == len(sequence.token_ids):
                    sequence.token_ids.append(sequence.token_ids[-1])
                    if not sequence.num_remaining_tokens:
                        self.finish_sequence(role, sequence)

    def execute_group(self, scheduled, group, retention):
        """As in the kernels, attention reads after the step's writes, and a recurrent layer before them."""

        def get_slot(request, position):
            block = request.block_ids[group][position // BLOCK_SIZE]
            if block == NULL_BLOCK:
                return None
            return self.kv_memory[block, 0 if retention.is_recurrent else position % BLOCK_SIZE]

        def check_reads():
            for request, sequence in scheduled:
                lookback = retention.lookback_tokens
                start = 0 if lookback is None else max(request.start - lookback, 0)
                for position in range(start, request.start if retention.is_recurrent else request.end):
                    expected = compute_expected_kv(sequence, group, position)
                    assert get_slot(request, position).tobytes() == expected

        if retention.is_recurrent:
            check_reads()
        for request, sequence in scheduled:
            assert get_slot(request, request.end - 1) is not None
            for position in range(request.start, request.end):
                if (slot := get_slot(request, position)) is not None:
                    slot[:] = list(compute_expected_kv(sequence, group, position))
        if not retention.is_recurrent:
            check_reads()

    def create_engine_client(self):
        runner = SimpleNamespace(device=CPU)
        engine = SimpleNamespace(
            scheduler=self.schedulers["decode"], model_runner=runner, stats=WorkerStats()
        )
        return EngineClient(engine)

    def pull_blocks(self, metadata, sequence, direction):
        """Return whether the KV arrived. The metadata always has the requested identity."""
        puller, result = (
            KVPuller(self.create_engine_client(), self.transfer_manager),
            LoadResult(KVSource.PEER),
        )
        self.run(puller.pull(metadata, sequence, DeviceEvent(CPU), direction, result))
        statuses = [receipt.status for receipt in result.transfers]
        event(f"{direction}: {statuses}")
        assert "wrong_identity" not in statuses
        return result.error is None

    @precondition(lambda self: self.remote_prefills)
    @rule()
    def export_prefilled_blocks(self):
        self.run_steps(ROLES)
        has_windows = self.schedulers["prefill"].kv_cache_manager.windowed_groups
        for prefill in self.remote_prefills:
            start, end = prefill.receiver.num_computed_tokens, prefill.sender.num_computed_tokens
            if end < len(prefill.sender.token_ids):
                end = 0 if has_windows else end - end % BLOCK_SIZE
            is_ready = (
                prefill.receiver.status is SequenceStatus.WAITING_FOR_REMOTE_KV
                and prefill.sender in self.sequences["prefill"]
            )
            if is_ready and start < end and not prefill.metadata:
                prefill.metadata = self.run(self.transfer_manager.export_blocks(prefill.sender, start, end))

    @rule(index=INDICES, is_corrupted=st.booleans(), is_overwritten=st.booleans())
    def pull_prefilled_blocks(self, index, is_corrupted, is_overwritten):
        self.submit_request(index % 3, 8 + index, b"another", 3, is_remote=not self.remote_prefills)
        self.export_prefilled_blocks()
        if not (exported := [prefill for prefill in self.remote_prefills if prefill.metadata]):
            return
        prefill = exported[index % len(exported)]
        metadata, prefill.metadata = prefill.metadata, None
        if is_overwritten:  # The lease expires first, and another prompt reuses the blocks.
            self.finish_sequence("prefill", prefill.sender)
            other = self.add_sequence("prefill", [index] * MAX_MODEL_LEN, b"a third")
            self.run_steps(["prefill"] * 3)
            self.finish_sequence("prefill", other)
        elif is_corrupted:
            metadata.blocks[-1] = (metadata.blocks[-1] + 1) % NUM_BUFFER_BLOCKS
        succeeded = self.pull_blocks(metadata, prefill.receiver, "prefill_to_decode")
        if not succeeded or metadata.end == len(prefill.sender.token_ids):
            self.end_remote_prefill(prefill)

    @precondition(lambda self: self.remote_prefills)
    @rule(index=INDICES, notifies_receiver=st.booleans())
    def expire_lease(self, index, notifies_receiver):
        prefill = self.remote_prefills[index % len(self.remote_prefills)]
        self.finish_sequence("prefill", prefill.sender)
        if notifies_receiver:
            self.end_remote_prefill(prefill)

    @precondition(lambda self: self.sequences["decode"])
    @rule(index=INDICES)
    def abort_request(self, index):
        sequence = self.sequences["decode"][index % len(self.sequences["decode"])]
        self.finish_sequence("decode", sequence)
        for prefill in list(self.remote_prefills):
            if prefill.receiver is sequence:
                self.end_remote_prefill(prefill)

    @precondition(lambda self: self.schedulers["decode"].block_pool.num_evictable_blocks)
    @rule(num_blocks=st.integers(1, 6), completes=st.booleans(), evicts=st.booleans())
    def offload_blocks(self, num_blocks, completes, evicts):
        pool, manager = self.schedulers["decode"].block_pool, self.transfer_manager
        blocks = pool.acquire_eviction_candidates(num_blocks)
        blocks_by_hash = {pool.get_block_hash(block): block for block in blocks}
        lease, checksums = self.store.begin_write(list(blocks_by_hash), [False] * len(blocks)), []
        if lease.slots and completes:
            sources = [blocks_by_hash[key] for key in lease.keys]
            checksums = self.run(manager.compute_checksums(sources))
            self.run(
                manager.offload_blocks(sources, checksums, lease.keys[0], FakeStoreClient.info, lease.slots)
            )
        self.store.end_write(lease, checksums, set(), False)
        pool.release(blocks, is_offloaded=True)
        for key in blocks_by_hash if evicts else ():
            pool.evict(key)

    @rule(
        token_id=st.integers(0, 4),
        root_hash=ROOT_HASHES,
        corrupted_call_id=st.integers(0, 4),
        peer=st.sampled_from([None, "intact", "corrupted"]),
        is_remote=st.booleans(),
    )
    def load_from_all_sources(self, token_id, root_hash, corrupted_call_id, peer, is_remote):
        """Load from the store, then from the other worker's cache, then prefill remotely or locally."""
        prompt = [0] * BLOCK_SIZE + [token_id] * 19
        sequence = self.add_sequence("decode", prompt, root_hash, SamplingParams(max_tokens=2), True)
        self.run_steps(["decode"])
        if sequence.status is SequenceStatus.WAITING_FOR_REMOTE_KV:
            self.load_from_store(sequence, corrupted_call_id)
            if peer:
                self.load_from_peer(sequence, is_corrupted=peer == "corrupted")
        if is_remote:
            self.start_remote_prefill(sequence, prompt)
        else:
            self.schedulers["decode"].resume_request(sequence)

    def load_from_store(self, sequence, corrupted_call_id):
        client, host_buffer = self.create_engine_client(), self.transfer_manager.host_buffer
        store = FakeStoreClient(self.store, host_buffer.slots, corrupted_call_id)
        backend = StoreOffloadBackend(store, host_buffer, client.scheduler.kv_cache_manager, client.stats)
        for receipt in self.run(
            OffloadLoader(client, backend, self.transfer_manager).load(sequence)
        ).transfers:
            event(f"restore: {receipt.status}")

    def load_from_peer(self, sequence, is_corrupted):
        earlier = self.add_sequence("prefill", sequence.token_ids[:17], sequence.root_hash)
        self.run_steps(["prefill"] * 2)
        self.finish_sequence("prefill", earlier)
        scheduler, block_hashes = (
            self.schedulers["prefill"],
            sequence.block_hashes[: sequence.num_reusable_blocks],
        )
        lease = scheduler.kv_cache_manager.lease_cached_prefix("", sequence.root_hash, block_hashes)
        if (start := sequence.num_computed_tokens) < lease.num_tokens:
            metadata = self.run(self.transfer_manager.export_blocks(lease, start, lease.num_tokens))
            metadata.blocks[0] = (metadata.blocks[0] + is_corrupted) % NUM_BUFFER_BLOCKS
            self.pull_blocks(metadata, sequence, "peer")
        scheduler.release_lease(lease)

    @rule(role=st.sampled_from(ROLES), desired_blocks=st.none() | st.integers(0, NUM_BUFFER_BLOCKS))
    def rebalance_quota(self, role, desired_blocks=None):
        pool = self.schedulers[role].block_pool
        while self.pending_grants[role]:
            grant = self.pending_grants[role].popleft()
            self.quotas[role] = grant.target_num_blocks
            pool.add_blocks(grant.granted_blocks)
        if (surplus := min(pool.num_total_blocks - self.quotas[role], pool.num_available_blocks)) > 0:
            self.send_to_allocator(role, ReleaseBlocks(pool.remove_blocks(surplus)))
        if desired_blocks is not None:
            self.send_to_allocator(role, QuotaRequest(role, self.min_blocks, desired_blocks))

    @rule(role=st.sampled_from(ROLES), random_value=st.integers(0, 3))
    def maybe_restart_worker(self, role, random_value):
        if random_value == 3:
            self.sequences[role].clear()
            self.pending_grants[role].clear()
            for prefill in list(self.remote_prefills) if role == "decode" else ():
                self.end_remote_prefill(prefill)
            self.send_to_allocator(role, None)
            self.start_worker(role)

    @invariant()
    def check_each_block_has_one_owner(self):
        owned = list(self.allocator._unowned)
        for role, scheduler in self.schedulers.items():
            pool = scheduler.block_pool
            tables = [table for sequence in self.sequences[role] for table in sequence.block_tables.block_ids]
            ref_counts = Counter(block for table in tables for block in table if block != NULL_BLOCK)
            assert ref_counts == pool._ref_counts
            owned += [*pool._free_blocks, *ref_counts, *pool._eviction_queue._queue_by_block]
            owned += [block for grant in self.pending_grants[role] for block in grant.granted_blocks]
        assert sorted(owned) == list(range(self.num_blocks))
        assert self.store.pool.num_available_blocks == NUM_HOST_SLOTS

    @invariant()
    def check_index_matches_cache(self):
        for role, scheduler in self.schedulers.items():
            for key in scheduler.block_pool.take_changed_hashes():
                (self.index[role].add if key in scheduler.block_pool else self.index[role].discard)(key)
            assert self.index[role] == set(scheduler.block_pool.get_cached_hashes())

    def teardown(self):
        """After every lease has expired, every request must finish and no block may remain in use."""
        if self.groups is None:
            return
        for prefill in list(self.remote_prefills):
            self.end_remote_prefill(prefill)
        for _ in range(1000):
            if not self.sequences["decode"]:
                break
            for role in ROLES:
                self.rebalance_quota(role)
            self.run_steps(ROLES)
        assert not self.sequences["decode"]
        assert not any(scheduler.block_pool.num_used_blocks for scheduler in self.schedulers.values())


TestNode = NodeStateMachine.TestCase
TestNode.settings = settings(
    max_examples=int(os.environ.get("KVFERRY_EXAMPLES", 50)),
    stateful_step_count=40,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
