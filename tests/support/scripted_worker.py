"""A fake worker that implements the real protocol and emits the tokens that a script returns.

async with run_scripted_cluster(lambda request: [5, 6, 7], chunk=2) as (info, workers):
    router = Router(info)
"""

import asyncio
import os
import secrets
from array import array
from contextlib import asynccontextmanager
from dataclasses import dataclass

from kvferry.core import rpc
from kvferry.core.config import ClusterInfo, WorkerInfo
from kvferry.core.hashing import split_hashes
from kvferry.core.index_store import IndexPublisher
from kvferry.core.math_utils import ceil_div
from kvferry.core.messages import (
    AbortRequest,
    GenerateRequest,
    KVCacheEvents,
    PrefillReport,
    RouterToWorkerMessage,
    SequenceOutput,
    SubscribeRequest,
    TokenLogprobs,
    WorkerOutputs,
    WorkerStats,
)
from kvferry.core.pooling import PoolingOutput
from kvferry.core.receipts import TransferReceipt
from kvferry.core.request_codec import RequestDecoder
from kvferry.core.trace import now_us

BLOCK_SIZE = 16
EMBEDDING_SIZE = 1024


@dataclass
class _ScriptedSequence:
    request: GenerateRequest
    channel: rpc.RpcChannel
    tokens: list
    finish: str
    error: str | None = None
    num_sent: int = 0


class ScriptedWorker:
    """A fake worker. `script(request: GenerateRequest)` returns a sequence's output tokens.

    They are truncated at `max_tokens` or a stop token; otherwise the sequence finishes with "stop" after
    the last one. If the script raises, it finishes with "error". Each step sends `chunk` tokens per sequence
    (a number, or a function that returns one) after `step_s` seconds. Clear `step_gate` to pause all output.
    """

    def __init__(self, script, *, chunk=1, step_s=0.0, keep_requests=True):
        self.script = script
        self.chunk = chunk
        self.step_s = step_s
        self.requests = []
        self.aborted_ids = []
        self.running = {}
        self.blocks = {}
        self.rates = {}  # Additional fields of `WorkerStats`.
        self.step_gate = asyncio.Event()
        self.step_gate.set()
        self._keep_requests = keep_requests
        self._subscribers = {}
        self._work_event = asyncio.Event()
        self._publisher = None

    async def start(self, worker_id, role, *, run_id, secret, redis_url=None, **info):
        self._run_id = run_id
        self._server, address = await rpc.listen("127.0.0.1", secret, self._serve_channel)
        defaults = {"epoch": 1, "device": worker_id, "max_model_len": 32768, "vocab_size": 49152}
        self.info = WorkerInfo(
            id=worker_id,
            role=role,
            pid=os.getpid(),
            address=address,
            identity=b"scripted",
            block_size=BLOCK_SIZE,
            **defaults | info,
        )
        self._tasks = [asyncio.create_task(self._run_step_loop())]
        if redis_url:
            self._publisher = IndexPublisher(
                redis_url, run_id, worker_id, self.info.epoch, self._make_snapshot
            )
            self._tasks.append(asyncio.create_task(self._publisher.run()))

    async def stop(self):
        """Drop every connection, as a crash would."""
        self._server.close()
        for channel in list(self._subscribers):
            channel.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def update_cache(self, stored=(), removed=()):
        self.blocks.update(dict.fromkeys(stored))
        for block in removed:
            del self.blocks[block]
        events = self._make_block_events(stored, removed)
        if self._publisher:
            self._publisher.publish(events)
        for channel, is_subscribed_to_events in self._subscribers.items():
            if is_subscribed_to_events:
                channel.send(events)

    def send_stats(self, outputs=None):
        stats = WorkerStats(running=len(self.running), blocks_in_use=len(self.running), **self.rates)
        for channel in self._subscribers:
            channel.send(WorkerOutputs((outputs or {}).get(channel, []), stats))

    def _make_block_events(self, stored, removed):
        return KVCacheEvents(
            worker_id=self.info.id, epoch=self.info.epoch, stored=[*stored], removed=[*removed]
        )

    def _make_snapshot(self):
        return self._make_block_events(self.blocks, [])

    async def _serve_channel(self, channel):
        decoder = RequestDecoder()
        async for message in channel.iter_messages(RouterToWorkerMessage):
            if isinstance(message, GenerateRequest):
                self._admit_request(decoder.decode(message), channel)
            elif isinstance(message, AbortRequest):
                self.aborted_ids.append(message.request_id)
                self.running.pop(message.request_id, None)
                self.send_stats()
            elif isinstance(message, SubscribeRequest):
                self._subscribers[channel] = message.block_events
                if message.block_events:
                    channel.send(self._make_snapshot())
                self.send_stats()
        self._subscribers.pop(channel, None)
        self.running = {
            key: sequence for key, sequence in self.running.items() if sequence.channel is not channel
        }

    def _admit_request(self, request, channel):
        if self._keep_requests:
            self.requests.append(request)
        try:
            tokens = list(self.script(request))[: request.params.max_tokens]
        except Exception as error:
            sequence = _ScriptedSequence(request, channel, [], "error", str(error))
        else:
            stops = [i for i, token in enumerate(tokens) if token in request.params.stop_token_ids]
            finish = "length" if not stops and len(tokens) == request.params.max_tokens else "stop"
            sequence = _ScriptedSequence(
                request, channel, tokens[: stops[0] + 1] if stops else tokens, finish
            )
        self.running[request.request_id] = sequence
        self._work_event.set()

    async def _run_step_loop(self):
        while await self._work_event.wait():
            await asyncio.sleep(self.step_s)
            await self.step_gate.wait()
            outputs = {}
            for sequence in list(self.running.values()):
                outputs.setdefault(sequence.channel, []).append(self._advance_sequence(sequence))
            self.send_stats(outputs)
            if not self.running:
                self._work_event.clear()

    def _advance_sequence(self, sequence):
        request = sequence.request
        count = self.chunk() if callable(self.chunk) else self.chunk
        output = SequenceOutput(
            request.request_id, sequence.tokens[sequence.num_sent : sequence.num_sent + count]
        )
        if not sequence.num_sent and output.token_ids:
            output.prefill = self._make_prefill_report(request)
            if readout := request.params.readout:
                output.readings = _make_pooling_output(readout, len(request.tokens) // 4)
                if readout.alone:
                    output.token_ids, sequence.tokens, sequence.finish = [], [], "length"
        if (top := request.params.logprobs) is not None:
            output.logprobs = [
                TokenLogprobs(-0.5, [((token + i) % self.info.vocab_size, -0.5 - i) for i in range(top)])
                for token in output.token_ids
            ]
        sequence.num_sent += count
        if sequence.num_sent >= len(sequence.tokens):
            output.finish, output.error = sequence.finish, sequence.error
            del self.running[request.request_id]
        return output

    def _make_prefill_report(self, request):
        hashes, length = split_hashes(request.hashes), len(request.tokens) // 4
        num_cached_blocks = next(
            (i for i, block in enumerate(hashes) if block not in self.blocks), len(hashes)
        )
        self.update_cache(hashes[num_cached_blocks:])
        cached = min(num_cached_blocks, (length - 1) // BLOCK_SIZE) * BLOCK_SIZE
        remote = length - 1 - cached if request.prefill else 0
        transfers = [self._make_transfer_receipt(request, ceil_div(remote, BLOCK_SIZE))] if remote else []
        return PrefillReport(
            cached_tokens=cached,
            remote_tokens=remote,
            local_tokens=length - cached - remote,
            transfers=transfers,
        )

    def _make_transfer_receipt(self, request, blocks):
        return TransferReceipt(
            run_id=self._run_id,
            request_id=request.request_id,
            source_worker=request.prefill.id,
            source_tier="host",
            source_epoch=request.prefill.epoch,
            destination_worker=self.info.id,
            destination_tier="host",
            direction="prefill_to_decode",
            transport="scripted",
            blocks=blocks,
            bytes=blocks * 1024,
            descriptors=1,
            submit_us=now_us(),
            completion_us=now_us() + 1,
            verify_us=0,
            hash_root=request.root.hex(),
            last_block_hash=request.hashes[-16:].hex(),
            checksum="0",
            status="ok",
        )


def _make_pooling_output(readout, length):
    if readout.pooling:
        return PoolingOutput((array("f", [0.3]) * EMBEDDING_SIZE).tobytes())
    rows, width = len(readout.get_output_positions(length)), 1 + readout.top
    return PoolingOutput(
        (array("f", [-0.3]) * rows * width).tobytes(), (array("i", range(500, 500 + width)) * rows).tobytes()
    )


@asynccontextmanager
async def run_scripted_cluster(
    script,
    *,
    decode=1,
    prefill=0,
    prefill_at="auto",
    redis_url=None,
    chunk=1,
    step_s=0.0,
    keep_requests=True,
    **info,
):
    """Yield a `ClusterInfo` and its workers, decode workers first. `info` goes to each `WorkerInfo`."""
    run_id, secret = secrets.token_hex(8), secrets.token_bytes(32)
    workers = []
    try:
        for role, count in (("decode", decode), ("prefill", prefill)):
            for index in range(count):
                worker = ScriptedWorker(script, chunk=chunk, step_s=step_s, keep_requests=keep_requests)
                await worker.start(
                    f"{role}-{index}", role, run_id=run_id, secret=secret, redis_url=redis_url, **info
                )
                workers.append(worker)
        infos = tuple(worker.info for worker in workers)
        cluster = ClusterInfo(
            run_id=run_id, secret=secret, workers=infos, redis_url=redis_url, prefill_at=prefill_at
        )
        yield cluster, workers
    finally:
        for worker in workers:
            await worker.stop()
