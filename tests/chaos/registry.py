"""The faults of `python -m tests.chaos run`: every public method that one of these classes defines."""

from tests.chaos.faults import FaultInjector
from tests.chaos.process_faults import RayFaults
from tests.chaos.storage_faults import StorageFaults
from tests.chaos.tenant_faults import TenantFaults

FAULT_CLASSES = [
    FaultInjector,
    RayFaults,
    TenantFaults,
    StorageFaults,
]
FAULT_CLASSES_BY_NAME = {
    name: cls
    for cls in FAULT_CLASSES
    for name in vars(cls)
    if not name.startswith("_") and name != "wait_for_recovery"
}
