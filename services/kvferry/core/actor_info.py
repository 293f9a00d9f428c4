"""The descriptions that the processes of one worker exchange at start-up."""

from dataclasses import dataclass

from kvferry.core.config import Address, CacheConfig, ModelConfig


@dataclass(frozen=True, kw_only=True)
class MemoryServerInfo:
    """Tells a worker on the same device how to map the weights and the KV cache buffer."""

    model: ModelConfig
    cache: CacheConfig
    device: str
    pid: int
    address: Address
    identity: bytes
    architecture: str  # As read from the checkpoint at start-up. A restarted worker reads it again.
    max_model_len: int  # The longest sequence that fits in device memory.
    num_blocks: int
    can_pack_weights: bool  # Memory suffices for a packed, faster copy of the weights per decode worker.
    memory: bytes  # An encoded `DeviceMemoryHandles`. Decoding it requires torch.
    summary: str  # One line for the start-up log.


@dataclass(frozen=True)
class RankInfo:
    """Tells rank 0 of a tensor-parallel worker how to connect to another rank."""

    address: Address
    device: str
    region: bytes  # The encoded `MemoryRegion` of the rank's KV cache buffer.
