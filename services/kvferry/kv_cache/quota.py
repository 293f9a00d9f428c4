"""Divides one device's blocks among its workers according to their demand."""

from collections.abc import Sequence

from msgspec import Struct

from kvferry.core.config import WorkerRole

# A decode worker caches whole conversations, and a prefill worker can load their prefixes from it.
_ROLE_WEIGHTS: dict[WorkerRole, int] = {"decode": 4, "prefill": 1}


class QuotaRequest(Struct, tag=True, frozen=True):
    """A worker's demand, sent to the memory server."""

    role: WorkerRole
    min_blocks: int = 0  # Required to run its largest sequence.
    desired_blocks: int = 0  # Required to run all its sequences.


class ReleaseBlocks(Struct, tag=True):
    """Returns blocks that a worker no longer uses to the memory server."""

    blocks: list[int]


class QuotaGrant(Struct, tag=True):
    """Tells a worker its quota, and transfers the ownership of `granted_blocks` to it."""

    target_num_blocks: int
    granted_blocks: list[int]


def compute_quotas(num_blocks: int, requests: Sequence[QuotaRequest]) -> list[int]:
    """Grant each `min_blocks`, then each `desired_blocks` by weight, then the remaining blocks as cache."""
    quotas: list[int] = []
    for request in requests:
        quotas.append(min(request.min_blocks, num_blocks - sum(quotas)))
    weights = [_ROLE_WEIGHTS[request.role] for request in requests]
    _distribute_by_weight(quotas, [request.desired_blocks for request in requests], weights, num_blocks)
    has_decode_worker = any(request.role == "decode" for request in requests)
    _distribute_by_weight(
        quotas,
        [num_blocks if request.role == "decode" or not has_decode_worker else 0 for request in requests],
        weights,
        num_blocks,
    )
    return quotas


def _distribute_by_weight(quotas: list[int], limits: list[int], weights: list[int], num_blocks: int) -> None:
    """Raise the lowest `quotas`, relative to `weights`, until `num_blocks` or `limits` are reached."""

    def get_quotas_at_level(level: int) -> list[int]:
        return [
            max(quota, min(limit, level * weight))
            for quota, limit, weight in zip(quotas, limits, weights, strict=True)
        ]

    low, high = 0, num_blocks
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if sum(get_quotas_at_level(middle)) <= num_blocks else (low, middle - 1)
    quotas[:] = get_quotas_at_level(low)
    for i in sorted(range(len(quotas)), key=lambda i: quotas[i] / weights[i]):
        quotas[i] += max(0, min(limits[i] - quotas[i], num_blocks - sum(quotas)))


class BlockQuotaAllocator[Owner]:
    """Tracks the owner of each block. A block has at most one owner."""

    def __init__(self, num_blocks: int) -> None:
        self._num_blocks = num_blocks
        self._unowned = set(range(num_blocks))
        self._owned: dict[Owner, set[int]] = {}
        self._requests: dict[Owner, QuotaRequest] = {}
        self._targets: dict[Owner, int] = {}

    def update(self, worker: Owner, message: QuotaRequest | ReleaseBlocks | None) -> dict[Owner, QuotaGrant]:
        """Apply `message`, which is None if `worker` has exited. Return the grants that must be sent."""
        owned = self._owned.setdefault(worker, set())
        if isinstance(message, QuotaRequest):
            self._requests[worker] = message
        elif isinstance(message, ReleaseBlocks):
            owned.difference_update(message.blocks)
            self._unowned.update(message.blocks)
        else:
            self._unowned |= self._owned.pop(worker)
            self._requests.pop(worker, None)
            self._targets.pop(worker, None)
        changes = {}
        for other, target in zip(
            self._requests, compute_quotas(self._num_blocks, list(self._requests.values())), strict=True
        ):
            num_missing = target - len(self._owned[other])
            granted = sorted(self._unowned)[:num_missing] if num_missing > 0 else []
            self._unowned.difference_update(granted)
            self._owned[other].update(granted)
            if granted or target != self._targets.get(other):
                self._targets[other] = target
                changes[other] = QuotaGrant(target, granted)
        return changes
