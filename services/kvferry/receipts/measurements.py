"""Numeric values labelled with the method that produced them."""

from typing import Literal

from msgspec import Struct

from kvferry.receipts.energy_allocation import ResourceUsage
from kvferry.receipts.facility import FacilityConfig

# Measured: read from a clock or counter. Allocated: a fraction of a measured total, by a documented rule.
# Modelled: computed from a formula or a configured factor. A combination has the weakest basis of its inputs.
MeasurementBasis = Literal["measured", "allocated", "modelled"]


class Measurement(Struct, frozen=True):
    """The measurement's key states its unit. If it is unknown, `value` and `basis` are None."""

    value: int | float | None
    basis: MeasurementBasis | None


Measurements = dict[str, Measurement]


def make_measurements(basis: MeasurementBasis, **values: float | None) -> Measurements:
    return {name: Measurement(value, None if value is None else basis) for name, value in values.items()}


def get_memory_traffic(usage: ResourceUsage | None) -> Measurements:
    read, written = (round(usage.bytes_read), round(usage.bytes_written)) if usage else (None, None)
    return make_measurements("modelled", bytes_read=read, bytes_written=written)


def compute_cost_measurements(
    usage: ResourceUsage | None, site: FacilityConfig, basis: MeasurementBasis
) -> Measurements:
    """Return time, energy, water and cost. `basis` applies to the time and energy of `usage`."""
    joules, seconds = (usage.joules, usage.seconds) if usage else (None, None)
    return make_measurements(basis, device_seconds=seconds, device_energy_j=joules) | make_measurements(
        "modelled",
        facility_energy_kwh=site.compute_facility_kwh(joules),
        cooling_energy_kwh=site.compute_cooling_kwh(joules),
        water_liters_consumed=site.compute_water_liters(joules),
        cost_usd=site.compute_cost_usd(joules, seconds),
    )
