"""The facility configuration (`--site`) and the energy, water and cost values derived from it."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta, Struct

from kvferry.core.errors import StartupError

JOULES_PER_KWH = 3.6e6
_NonNegativeFloat = Annotated[float, Meta(ge=0, le=1e9)]
_OverheadFactor = Annotated[float, Meta(ge=1, le=100)]
_ShortText = Annotated[str, Meta(min_length=1, max_length=200)]


class _FacilitySection(Struct, frozen=True, kw_only=True):
    """Stored in ledgers, so decoding ignores unknown keys. Only `read_facility_config` rejects them."""


class PowerConfig(_FacilitySection, frozen=True, kw_only=True):
    pue: _OverheadFactor  # Facility energy divided by IT equipment energy.
    it_kwh_per_gpu_kwh: _OverheadFactor = 1.0  # A value above 1 accounts for CPUs, memory, fans and network.


class CoolingConfig(_FacilitySection, frozen=True, kw_only=True):
    boundary: _ShortText
    mode: _ShortText
    kwh_per_it_kwh: _NonNegativeFloat  # Part of the overhead that `pue` includes.


class WaterConfig(_FacilitySection, frozen=True, kw_only=True):
    boundary: _ShortText
    liters_per_it_kwh: _NonNegativeFloat


class TariffConfig(_FacilitySection, frozen=True, kw_only=True):
    usd_per_kwh: _NonNegativeFloat = 0.0
    usd_per_gpu_hour: _NonNegativeFloat = 0.0
    usd_per_liter: _NonNegativeFloat = 0.0


class FacilityConfig(_FacilitySection, frozen=True, kw_only=True):
    """Sections have no default values: an omitted section is unknown."""

    power: PowerConfig | None = None
    cooling: CoolingConfig | None = None
    water: WaterConfig | None = None
    tariff: TariffConfig | None = None

    def compute_facility_kwh(self, joules: float | None) -> float | None:
        return self._scale_it_energy(joules, self.power.pue if self.power else None)

    def compute_cooling_kwh(self, joules: float | None) -> float | None:
        return self._scale_it_energy(joules, self.cooling.kwh_per_it_kwh if self.cooling else None)

    def compute_water_liters(self, joules: float | None) -> float | None:
        return self._scale_it_energy(joules, self.water.liters_per_it_kwh if self.water else None)

    def compute_cost_usd(self, joules: float | None, gpu_seconds: float | None) -> float | None:
        """Return the cost, or None if any quantity with a nonzero price is unknown."""
        if (tariff := self.tariff) is None:
            return None
        total = 0.0
        for price, amount in (
            (tariff.usd_per_kwh, self.compute_facility_kwh(joules)),
            (tariff.usd_per_liter, self.compute_water_liters(joules)),
            (tariff.usd_per_gpu_hour / 3600, gpu_seconds),
        ):
            if price and amount is None:
                return None
            total += price * (amount or 0)
        return total

    def _scale_it_energy(self, joules: float | None, factor: float | None) -> float | None:
        if joules is None or factor is None or self.power is None:
            return None
        return joules / JOULES_PER_KWH * self.power.it_kwh_per_gpu_kwh * factor


def read_facility_config(path: Path) -> FacilityConfig:
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        _reject_unknown_keys(tables)
        site = msgspec.convert(tables, FacilityConfig)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise StartupError(f"Cannot read --site {path}: {error}") from error
    if problem := _find_inconsistency(site):
        raise StartupError(f"--site {path}: {problem}")
    return site


def _reject_unknown_keys(tables: dict[str, Any]) -> None:
    section_types = {field.name: get_args(field.type)[0] for field in msgspec.structs.fields(FacilityConfig)}
    for name, table in tables.items():
        if name not in section_types:
            raise ValueError(f"unknown table `{name}`; valid tables are {', '.join(section_types)}")
        known = section_types[name].__struct_fields__
        if isinstance(table, dict) and (unknown := table.keys() - known):
            raise ValueError(
                f"unknown field `{min(unknown)}` in [{name}]; valid fields are {', '.join(known)}"
            )


def _find_inconsistency(site: FacilityConfig) -> str | None:
    power, cooling, tariff = site.power, site.cooling, site.tariff
    if site == FacilityConfig():
        return "it has none of the tables [power], [cooling], [water] and [tariff]."
    if tariff == TariffConfig():
        return "[tariff] sets no price."
    if power is None and (cooling or site.water or (tariff and tariff.usd_per_kwh)):
        return "cooling, water and a price for energy need a [power] table with `pue`."
    if tariff and tariff.usd_per_liter and site.water is None:
        return "`usd_per_liter` needs a [water] table."
    if power and cooling and cooling.kwh_per_it_kwh > power.pue - 1 + 1e-9:
        return "cooling's `kwh_per_it_kwh` is part of the overhead, so it cannot exceed `pue` - 1."
    return None
