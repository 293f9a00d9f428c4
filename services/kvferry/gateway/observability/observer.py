"""Records a gateway's activity in receipts, the ledger, metrics, traces and the log."""

import asyncio
import hmac
import logging
from collections.abc import Sequence
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path

from msgspec.structs import replace

from kvferry.chat.request import GenerationRequest
from kvferry.core.config import ClusterInfo
from kvferry.core.errors import RequestError
from kvferry.core.hashing import HASH_BYTES
from kvferry.core.messages import WorkerOutputs
from kvferry.core.receipts import TransferReceipt
from kvferry.core.telemetry import REPORT_INTERVAL_US, LedgerRecord
from kvferry.core.trace import now_us
from kvferry.gateway.caller import CallerInfo, check_name
from kvferry.gateway.config import GatewayConfig
from kvferry.gateway.generation import Generation, GenerationOutcome
from kvferry.gateway.observability.metrics import GatewayMetrics
from kvferry.receipts.receipt import Receipt
from kvferry.receipts.records import OffloadRecord, RunRecord, TaskOutcome, make_response_record
from kvferry.receipts.store import ReceiptStore
from kvferry.receipts.usage_recorder import UsageRecorder

logger = logging.getLogger("kvferry.responses")

_FINALIZE_TIMEOUT_S, _POLL_INTERVAL_S = 3.0, 0.05
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json")
_LOGGED_FIELDS = (
    "tenant",
    "task_id",
    "trace_id",
    "api",
    "outcome",
    "cached_tokens",
    "output_tokens",
    "workers",
)


class GatewayObserver:
    def __init__(self, config: GatewayConfig, info: ClusterInfo) -> None:
        self._secret = info.secret
        run = RunRecord(
            run_id=info.run_id,
            kvferry=version("kvferry"),
            model=config.model_name,
            tokenizer_sha256=_hash_tokenizer_files(Path(config.model_path)),
            settings={"prefill_at": info.prefill_at},
            site=config.site,
        )
        self.metrics = GatewayMetrics(config)
        self.receipt_store = ReceiptStore(info.run_id, info.redis_url)
        self._usage_recorder = UsageRecorder(run, config.ledger)
        self._has_energy_readings = False
        self._trace_exporter = None
        if config.otlp_traces_endpoint:
            from kvferry.gateway.observability.tracing import TraceExporter

            self._trace_exporter = TraceExporter(config.otlp_traces_endpoint, run)

    def record_response(
        self,
        api: str,
        requests: Sequence[GenerationRequest],
        tenant: str,
        caller: CallerInfo,
        generation: Generation,
        outcome: GenerationOutcome,
    ) -> None:
        """Record a finished response. Call this before its last bytes are sent."""
        tools, adapter = generation.tools_digest, requests[0].adapter
        record = make_response_record(
            generation.id,
            [sequence.stream.trace for sequence in generation.sequences],
            run_id=self._usage_recorder.run.run_id,
            tenant=tenant,
            task_id=caller.task_id,
            trace_id=caller.trace_id,
            harness=caller.harness,
            api=api,
            adapter=adapter.digest.hex() if adapter else None,
            outcome=outcome,
            prompt_digest=self._compute_keyed_digest(
                tenant.encode(), *(prompt.tobytes() for prompt in generation.prompts)
            ),
            tools_digest=self._compute_keyed_digest(tenant.encode(), tools) if tools else None,
            received_us=generation.received_us,
            prepared_us=generation.prepared_us,
            routed_us=generation.routed_us,
            ended_us=generation.ended_us,
            tool_calls=sum(sequence.decoder.num_calls for sequence in generation.sequences),
        )
        record.transfers = [*map(self._rekey_transfer_digests, record.transfers)]
        if self._trace_exporter:
            record.trace_id = (
                self._trace_exporter.export_response(record, caller.trace_context) or record.trace_id
            )
        self._write_record(record)
        self.receipt_store.put_response(record)
        self.metrics.record_response(record)
        if logger.isEnabledFor(logging.INFO):
            fields = {
                "request_id": record.response_id,
                **{name: getattr(record, name) for name in _LOGGED_FIELDS},
            }
            fields["duration_ms"] = (record.ended_us - record.received_us) / 1000
            logger.info("response %s", outcome, extra={"fields": fields})

    def record_worker_report(self, message: WorkerOutputs) -> None:
        """Record a worker's report. Every gateway receives it, so only the primary writer counts it."""
        recorder, is_primary_writer = self._usage_recorder, self._usage_recorder.is_primary_writer()
        if message.engine:
            recorder.register_engine(message.engine)
        if message.moves and is_primary_writer:
            self._write_record(
                OffloadRecord(
                    run_id=recorder.run.run_id, transfers=[*map(self._rekey_transfer_digests, message.moves)]
                )
            )
            self.metrics.record_transfers(message.moves)
        if report := message.tick:
            self.metrics.record_interval(report)
            periods = recorder.record_interval(report.interval)
            self._has_energy_readings |= any(period.counter_mj for period in periods)
            if is_primary_writer:
                self._write_record(report.interval)
                self.metrics.record_usage(periods)

    async def get_receipt(self, response_id: str, tenant: str, wait: bool = False) -> Receipt:
        """Return the receipt. With `wait`, first wait for the workers to report its last interval."""
        if (record := await self.receipt_store.get_response(tenant, response_id)) is None:
            message = f"There is no receipt for `{response_id[:200]}`. A response gets one when it ends."
            raise RequestError(message, status=404, code="not_found")
        while (
            wait
            and not self._usage_recorder.get_usage(record)
            and now_us() < record.ended_us + _FINALIZE_TIMEOUT_S * 1e6
        ):
            await asyncio.sleep(_POLL_INTERVAL_S)
        outcome = await self.receipt_store.get_outcome(tenant, record.task_id) if record.task_id else None
        return self._usage_recorder.build_receipt(record, outcome)

    async def record_task_outcome(
        self, tenant: str, task_id: str, accepted: bool | None, verifier: str
    ) -> None:
        if accepted is None:
            raise RequestError("`accepted` must be true or false.", param="accepted")
        outcome = TaskOutcome(
            run_id=self._usage_recorder.run.run_id,
            tenant=tenant,
            task_id=check_name(task_id, "task_id"),
            accepted=accepted,
            verifier=check_name(verifier, "verifier"),
            reported_us=now_us(),
        )
        if not await self._usage_recorder.commit_record(outcome):
            raise RequestError("The ledger cannot be written. See the log.", status=503, code="unavailable")
        self.receipt_store.put_outcome(outcome)
        self.metrics.record_task_outcome(accepted)

    def rekey_digest(self, digest: str) -> str:
        return digest and self._compute_keyed_digest(digest.encode())

    async def wait_for_final_energy_reading(self) -> None:
        """Wait for the current report interval to end, so that the ledger has its energy readings."""
        if self._has_energy_readings:
            await asyncio.sleep(
                (REPORT_INTERVAL_US - now_us() % REPORT_INTERVAL_US) / 1e6 + 4 * _POLL_INTERVAL_S
            )

    async def close(self) -> None:
        await self.receipt_store.close()
        await asyncio.to_thread(self._usage_recorder.close)
        if self._trace_exporter:
            await asyncio.to_thread(self._trace_exporter.close)

    def _write_record(self, record: LedgerRecord) -> None:
        if not self._usage_recorder.write_record(record):
            self.metrics.record_ledger_drop()

    def _compute_keyed_digest(self, *parts: bytes) -> str:
        """Return an HMAC, as a plain digest would let a receipt's reader confirm a guessed prompt."""
        digest = hmac.new(self._secret, b"receipt", "sha256")
        for part in parts:
            digest.update(b" %d " % len(part))
            digest.update(part)
        return digest.digest()[:HASH_BYTES].hex()

    def _rekey_transfer_digests(self, transfer: TransferReceipt) -> TransferReceipt:
        root, last = self.rekey_digest(transfer.hash_root), self.rekey_digest(transfer.last_block_hash)
        return replace(transfer, hash_root=root, last_block_hash=last)


def _hash_tokenizer_files(directory: Path) -> str:
    files = [directory / name for name in _TOKENIZER_FILES]
    return sha256(b"".join(file.read_bytes() for file in files if file.is_file())).hexdigest()
