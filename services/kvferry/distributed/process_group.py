"""The torch.distributed group of a worker's ranks: NCCL between GPUs, gloo between CPUs."""

import os
import threading
from collections.abc import Callable
from datetime import timedelta
from ipaddress import ip_address
from typing import Any

import torch
import torch.distributed as dist
from msgspec import Struct
from torch._C._distributed_c10d import Store

from kvferry.distributed.shard_spec import ShardSpec

_TIMEOUT = timedelta(hours=1)  # The supervisor detects a hung rank much sooner.


class RendezvousEntry(Struct, tag=True):
    key: str
    value: bytes


class RendezvousStore(Store):
    """A key-value store through which ranks exchange addresses, over their own authenticated connections.

    torch's TCPStore accepts any client, and makes a reverse DNS lookup for each address.
    """

    def __init__(self, publish: Callable[[RendezvousEntry], None]) -> None:
        super().__init__()
        self._publish = publish
        self._entries: dict[str, bytes] = {}
        self._changed = threading.Condition()

    def add_entry(self, entry: RendezvousEntry) -> None:
        with self._changed:
            self._entries[entry.key] = entry.value
            self._changed.notify_all()

    def set(self, key: str, value: str | bytes) -> None:
        entry = RendezvousEntry(key, value.encode() if isinstance(value, str) else value)
        self.add_entry(entry)
        self._publish(entry)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._entries[key]

    def clone(self) -> "RendezvousStore":
        return self

    def check(self, keys: list[str]) -> bool:
        return all(key in self._entries for key in keys)

    def wait(self, keys: list[str], timeout: timedelta = _TIMEOUT) -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: self.check(keys), _TIMEOUT.total_seconds()):
                raise TimeoutError(f"rendezvous timed out after {_TIMEOUT}: no rank has set the keys {keys}")


class ProcessGroup:
    """Collective operations over a worker's ranks. All of them are all-reduces, which graphs can capture."""

    def __init__(
        self, rank: int, world_size: int, store: RendezvousStore, device: torch.device, host: str
    ) -> None:
        """Block until every rank has constructed its group."""
        self.rank = rank
        self.world_size = world_size
        self._store = store  # It must outlive the backend.
        self._backend = (
            self._create_nccl_backend(device, host)
            if device.type == "cuda"
            else self._create_gloo_backend(host)
        )
        # Connect now, because a CUDA graph cannot capture the connection setup.
        self.all_reduce(torch.zeros(1, device=device)).item()

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum the contiguous `tensor` over the ranks, in place."""
        dist.all_reduce(tensor, group=self._backend)
        return tensor

    def all_gather(self, tensor: torch.Tensor, shard: ShardSpec) -> torch.Tensor:
        """Concatenate the ranks' columns. `tensor` holds this rank's `shard`; shard sizes may differ."""
        (columns,) = shard.ranges
        gathered = tensor.new_zeros(len(tensor), shard.full_size)
        gathered[:, columns.start : columns.stop] = tensor
        return self.all_reduce(gathered)

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Overwrite the contiguous `tensor` with rank 0's. It is summed as bytes, so every dtype is exact."""
        if self.rank:
            tensor.zero_()
        self.all_reduce(tensor.view(-1).view(torch.uint8))
        return tensor

    def _create_gloo_backend(self, host: str) -> Any:
        """Create a group that listens only on `host`, and is not the process's default group."""
        backend: Any = dist.ProcessGroupGloo
        options = backend._Options()
        options._devices, options._timeout = [backend.create_device(hostname=host)], _TIMEOUT
        return backend(self._store, self.rank, self.world_size, options)

    def _create_nccl_backend(self, device: torch.device, host: str) -> Any:
        if ip_address(host).is_loopback:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        # kvferry supervises the ranks. These features would open a port, and poll the store from threads.
        for name in ("NCCL_RAS_ENABLE", "TORCH_NCCL_ENABLE_MONITORING", "TORCH_NCCL_DUMP_ON_TIMEOUT"):
            os.environ.setdefault(name, "0")
        dist.init_process_group(
            "nccl",
            store=self._store,
            rank=self.rank,
            world_size=self.world_size,
            timeout=_TIMEOUT,
            device_id=device,
        )
        return dist.group.WORLD
