"""Reads NVML's counters of the energy that each GPU has used since its driver was loaded."""

import logging
from collections.abc import Iterable
from typing import Any

logger = logging.getLogger(__name__)


class EnergyCounters:
    """`devices` are named as in `WorkerInfo`. A device that is not a GPU of this node reads as None."""

    def __init__(self, devices: Iterable[str]) -> None:
        self._handles = {device: _open_nvml_handle(device) for device in devices}

    def read(self) -> dict[str, int | None]:
        """Return each device's counter in millijoules. The call may block for milliseconds."""
        return {device: _read_energy_mj(handle) for device, handle in self._handles.items()}


def _open_nvml_handle(device: str) -> Any:
    if not device.startswith("gpu-"):
        return None
    try:
        import pynvml

        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID("GPU-" + device.removeprefix("gpu-").removeprefix("GPU-"))
        pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
    except Exception as error:  # No library, no driver, a MIG instance, or a GPU older than Volta.
        logger.warning("Receipts will lack the energy of %s, as NVML cannot read it: %r", device, error)
        return None
    return handle


def _read_energy_mj(handle: Any) -> int | None:
    if handle is None:
        return None
    import pynvml

    try:
        return int(pynvml.nvmlDeviceGetTotalEnergyConsumption(handle))
    except pynvml.NVMLError:
        return None
