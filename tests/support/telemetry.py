"""Synthetic worker telemetry records for a fictitious GPU."""

from pathlib import Path

from kvferry.core.messages import WorkerOutputs, WorkerStats
from kvferry.core.telemetry import (
    LATENCY_BUCKETS_S,
    EngineRecord,
    IntervalRecord,
    IntervalReport,
    KernelInfo,
    PrecisionInfo,
)
from kvferry.receipts.facility import read_facility_config

FACILITY_FILE = Path(__file__).parents[2] / "deploy/site.example.toml"
FACILITY_CONFIG = read_facility_config(FACILITY_FILE)
GPU_ID = "gpu-0"


def make_engine_record(worker, run_id="run", **fields):
    types = dict.fromkeys(PrecisionInfo.__struct_fields__, ["bfloat16"])
    defaults = {
        "devices": [GPU_ID],
        "kernels": [KernelInfo(name="k", variants=1, sha256="0")],
        "self_check_error": 0.01,
    }
    return EngineRecord(
        run_id=run_id,
        worker=worker,
        epoch=1,
        architecture="sm_90",
        versions={},
        identity="0",
        precision=PrecisionInfo(**types),
        settings={},
        **defaults | fields,
    )


def make_interval_record(
    worker, start_s, end_s, joules, work=None, run_id="run", devices=(GPU_ID,), **fields
):
    """`joules` is the energy counter at the start and the end; `work` maps request ids to seconds."""
    counter = tuple(None if value is None else round(value * 1000) for value in joules)
    return IntervalRecord(
        run_id=run_id,
        worker=worker,
        epoch=1,
        start_us=round(start_s * 1e6),
        end_us=round(end_s * 1e6),
        energy_mj=dict.fromkeys(devices, counter),
        work_us={name: round(seconds * 1e6) for name, seconds in (work or {}).items()},
        **fields,
    )


def send_telemetry(scripted_worker, record):
    """Have a scripted worker send an `EngineRecord` or an `IntervalRecord` to its gateways."""
    itl_bucket_counts = [0] * (len(LATENCY_BUCKETS_S) + 1)
    fields = (
        {"engine": record}
        if isinstance(record, EngineRecord)
        else {"tick": IntervalReport(record, itl_bucket_counts, 0)}
    )
    for channel in scripted_worker._subscribers:
        channel.send(WorkerOutputs([], WorkerStats(), **fields))
