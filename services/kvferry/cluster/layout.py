"""The assignment of workers to devices. A device is a GPU or a node's CPU cores."""

from kvferry.core.config import PrefillPlacement, WorkerRole

WorkerSlot = tuple[str, WorkerRole]


def assign_workers_to_devices(
    num_prefill_workers: int, num_decode_workers: int, num_devices: int, *, can_switch_roles: bool = False
) -> list[list[WorkerSlot]]:
    """Assign workers round-robin, decode workers first, so that devices are shared only if too few exist."""
    slots: list[WorkerSlot] = [(f"decode-{index}", "decode") for index in range(num_decode_workers)]
    slots += [(f"prefill-{index}", "prefill") for index in range(num_prefill_workers)]
    if can_switch_roles:  # The id must not suggest a role that may change.
        slots = [(f"worker-{index}", role) for index, (_, role) in enumerate(slots)]
    return [slots[device::num_devices] for device in range(min(num_devices, len(slots)))]


def count_active_workers(slots: list[WorkerSlot], num_decoders: int, prefill_at: PrefillPlacement) -> int:
    """Return how many of one device's workers receive requests, and therefore need KV memory."""
    num_local_decoders = sum(role == "decode" for _, role in slots)
    uses_prefill_workers = prefill_at == "remote" or (
        prefill_at == "auto" and num_local_decoders < num_decoders
    )
    return len(slots) if uses_prefill_workers else max(num_local_decoders, 1)
