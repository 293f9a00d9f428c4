"""The processes of a test transfer, which use the same classes as workers."""

import os
from multiprocessing.connection import Connection

import torch

from kvferry.device.runtime import DeviceEvent, get_local_device
from kvferry.device.shared_memory import SharedDeviceMemory, attach_shared_memory
from kvferry.doctor.probe import TransferBandwidth
from kvferry.kv_transfer.host_buffer import HostBuffer
from kvferry.kv_transfer.nixl_agent import MemoryRegion, NixlAgent, is_nixl_error
from kvferry.kv_transfer.staged_agent import PeerAgent, StagedNixlAgent
from kvferry_kernels.kv_ops.checksum import compute_block_checksums

_BLOCK_IDS = list(range(16))
_BLOCK_BYTES = 8 << 20
_NUM_ATTEMPTS = 4


def run_source(parent: Connection) -> None:
    """Export a buffer on the second GPU, if there is one. Like a Ray actor, the process sees one GPU."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
    if torch.cuda.device_count() > 1:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible[1]
    buffer = _allocate_buffer(get_local_device())
    buffer.view(torch.int32).random_()
    agent = NixlAgent(buffer, "127.0.0.1")
    parent.send((agent.export_region(), _compute_checksums(buffer)))
    parent.recv()


def run_memory_server(parent: Connection) -> None:
    """Own the reader's buffer, as a memory server owns a worker's KV cache."""
    memory = SharedDeviceMemory(len(_BLOCK_IDS) * _BLOCK_BYTES, get_local_device())
    parent.send(memory.get_handle())
    parent.recv()


def run_reader(parent: Connection) -> None:
    """Send the bandwidths of the direct path, the staged path and, on a GPU, the host tier."""
    parent.send((str(torch.__version__), gpus := torch.cuda.device_count()))
    handle, (region, checksums) = parent.recv()
    buffer = attach_shared_memory(handle).view(len(_BLOCK_IDS), -1)
    path = "Between two GPUs" if gpus > 1 else "Between processes on one GPU" if gpus else "Between processes"
    try:
        rates = [_measure_bandwidth(path, NixlAgent(buffer, "127.0.0.1"), region, checksums)]
    except Exception as error:
        if not is_nixl_error(error):
            raise
        rates = [TransferBandwidth(path, region.tier, "none", None)]
    rates.append(
        _measure_bandwidth(
            f"{path}, through a staging buffer", StagedNixlAgent(buffer, "127.0.0.1"), region, checksums
        )
    )
    if buffer.is_cuda:
        tier = SharedDeviceMemory(buffer.nbytes, torch.device("cpu"))
        host = HostBuffer(tier.get_handle(), buffer)
        host.slots.copy_(buffer)
        host.register_slots(_BLOCK_IDS)
        rates.append(
            _measure_bandwidth("From the host tier", host.nixl_agent, host.region, _compute_checksums(buffer))
        )
    parent.send(rates)


def _measure_bandwidth(
    path: str, agent: PeerAgent, source: MemoryRegion, checksums: list[int]
) -> TransferBandwidth:
    """Return the best of `_NUM_ATTEMPTS` transfers. The first one includes connecting."""
    buffer, transfers = agent.buffer, []
    tier = "gpu" if buffer.is_cuda else "host"
    for _ in range(_NUM_ATTEMPTS):
        buffer.zero_()
        DeviceEvent(buffer.device).synchronize()
        transfers.append(agent.read(source, _BLOCK_IDS, _BLOCK_IDS))
        if not transfers[-1].succeeded or _compute_checksums(buffer) != checksums:
            return TransferBandwidth(path, tier, transfers[-1].transport, None)
    best_us = min(transfer.completion_us - transfer.submit_us for transfer in transfers)
    return TransferBandwidth(path, tier, transfers[0].transport, buffer.nbytes / best_us / 1e3)


def _allocate_buffer(device: torch.device) -> torch.Tensor:
    return SharedDeviceMemory(len(_BLOCK_IDS) * _BLOCK_BYTES, device).data.view(len(_BLOCK_IDS), -1)


def _compute_checksums(buffer: torch.Tensor) -> list[int]:
    return compute_block_checksums(
        buffer, torch.tensor(_BLOCK_IDS, dtype=torch.int32, device=buffer.device)
    ).tolist()
