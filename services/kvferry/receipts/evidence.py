"""The nine categories of evidence, for one response or for a whole run."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct, to_builtins

from kvferry.core.receipts import TransferReceipt
from kvferry.core.telemetry import EngineRecord
from kvferry.receipts.energy_allocation import ResourceUsage
from kvferry.receipts.facility import FacilityConfig
from kvferry.receipts.measurements import (
    MeasurementBasis,
    Measurements,
    compute_cost_measurements,
    get_memory_traffic,
    make_measurements,
)
from kvferry.receipts.records import RunRecord

EVIDENCE_CATEGORIES = ("request", "software", "kernel", "hbm", "fabric", "power", "cooling", "water", "cost")
MAX_SELF_CHECK_ERROR = 1.0  # In nats: above 8-bit rounding error, far below an incorrect kernel's.
Facts = dict[str, Any]
_LINK_FIELDS = (
    "transport",
    "direction",
    "source_worker",
    "source_tier",
    "destination_worker",
    "destination_tier",
)


class EvidenceCategory(Struct, kw_only=True):
    name: str
    missing: str | None  # The reason why this evidence is missing, if it is.
    facts: Facts
    figures: Measurements


class LinkTotals:
    """Totals of successful transfers, by link."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, ...], Facts] = {}

    def add_transfers(self, transfers: Iterable[TransferReceipt]) -> None:
        for transfer in (transfer for transfer in transfers if transfer.status == "ok"):
            endpoints = {name: getattr(transfer, name) for name in _LINK_FIELDS}
            link = self._sums.setdefault(
                tuple(endpoints.values()),
                endpoints | {"bytes": 0, "start_us": transfer.submit_us, "end_us": 0},
            )
            link["bytes"] += transfer.bytes
            link["start_us"] = min(link["start_us"], transfer.submit_us)
            link["end_us"] = max(link["end_us"], transfer.completion_us)

    def get_totals(self) -> list[Facts]:
        return list(self._sums.values())


@dataclass(kw_only=True)
class Evidence:
    """The recorded facts about one response or one run."""

    run: RunRecord | None = None
    engines: list[EngineRecord] = field(default_factory=list)
    workers: set[str] = field(default_factory=set)  # The workers that participated.
    request: Facts | None = None
    harnesses: set[str] = field(default_factory=set)
    links: LinkTotals = field(default_factory=LinkTotals)
    usage: ResourceUsage | None = None
    basis: MeasurementBasis  # The basis of `usage`.
    # Additional facts for these categories.
    hbm: Facts = field(default_factory=dict)
    power: Facts = field(default_factory=dict)
    outcome: Facts | None = None


def build_evidence_categories(evidence: Evidence) -> list[EvidenceCategory]:
    run, usage, links = evidence.run, evidence.usage, evidence.links.get_totals()
    site = run.site if run else FacilityConfig()
    measurements = compute_cost_measurements(usage, site, evidence.basis)
    no_response = None if evidence.request else "no response has ended"
    no_usage = None if usage else "the workers have not reported on it"
    no_energy = no_usage or _get_missing_reason(
        measurements["device_energy_j"].value, "a device's energy counter was not read"
    )
    no_outcome = _get_missing_reason(evidence.outcome, "no task's outcome was reported")

    def make_category(
        name: str, missing: str | None, facts: Facts, *measurement_names: str, **extra_measurements: Any
    ) -> EvidenceCategory:
        return EvidenceCategory(
            name=name,
            missing=missing,
            facts=facts,
            figures={n: measurements[n] for n in measurement_names} | extra_measurements,
        )

    def get_facility_section(table: str) -> tuple[str | None, Facts]:
        facts = to_builtins(getattr(site, table))
        return _get_missing_reason(facts, f"--site declares no [{table}]"), facts or {}

    (no_cooling, cooling), (no_water, water), (no_tariff, tariff) = map(
        get_facility_section, ("cooling", "water", "tariff")
    )
    model_facts = {"model": run.model, "tokenizer_sha256": run.tokenizer_sha256} if run else {}
    transferred_bytes = make_measurements(
        "measured", bytes=None if no_response else sum(link["bytes"] for link in links)
    )
    power = {"meter": "NVML", "level": "device"} | get_facility_section("power")[1] | evidence.power
    no_cost = no_tariff or (no_energy if measurements["cost_usd"].value is None else None)
    kernel_facts = _select_engine_fields(
        evidence.engines, "architecture", "kernels", "self_check_error", "profile"
    )
    return [
        make_category("request", no_response, (evidence.request or {}) | model_facts),
        make_category("software", _check_engine_records(evidence), _get_software_facts(evidence)),
        make_category(
            "kernel",
            _check_engine_records(evidence) or _check_self_check_results(evidence.engines),
            {"engines": kernel_facts},
        ),
        make_category("hbm", no_usage, evidence.hbm, **get_memory_traffic(usage)),
        make_category("fabric", no_response, {"links": links}, **transferred_bytes),
        make_category(
            "power", no_energy, {} if no_energy else power, "device_energy_j", "facility_energy_kwh"
        ),
        make_category("cooling", no_cooling or no_energy, cooling, "cooling_energy_kwh"),
        make_category("water", no_water or no_energy, water, "water_liters_consumed"),
        make_category(
            "cost", no_cost or no_outcome, tariff | (evidence.outcome or {}), "device_seconds", "cost_usd"
        ),
    ]


def _get_missing_reason(value: object, reason: str) -> str | None:
    return reason if value is None else None


def _check_engine_records(evidence: Evidence) -> str | None:
    if unregistered := evidence.workers - {engine.worker for engine in evidence.engines}:
        return f"{min(unregistered)} has not said what it runs"
    return None if evidence.run and evidence.engines else "no worker has said what it runs"


def _check_self_check_results(engines: list[EngineRecord]) -> str | None:
    for engine in engines:
        if not engine.kernels:
            return f"{engine.worker} launched no kernel"
        if engine.self_check_error is None or engine.self_check_error > MAX_SELF_CHECK_ERROR:
            return f"{engine.worker} failed its self-check"
    return None


def _get_software_facts(evidence: Evidence) -> Facts:
    run = evidence.run
    return {
        "harnesses": sorted(evidence.harnesses),
        **({"kvferry": run.kvferry, "settings": run.settings} if run else {}),
        "engines": _select_engine_fields(evidence.engines, "versions", "identity", "precision", "settings"),
    }


def _select_engine_fields(engines: list[EngineRecord], *names: str) -> list[Facts]:
    return [{name: to_builtins(getattr(e, name)) for name in ("worker", "epoch", *names)} for e in engines]
