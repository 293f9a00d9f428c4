"""The record of a KV transfer. It holds digests of prompts, never their text."""

from typing import Literal

from msgspec import Struct

StorageTier = Literal["gpu", "host", "disk"]
# "spill" is an offload to a slower tier, and "restore" is a load from one. "stream" loads single layers of
# blocks for a long context: its receipt aggregates many transfers, and `blocks` counts those slices.
TransferDirection = Literal["prefill_to_decode", "decode_to_prefill", "peer", "spill", "restore", "stream"]


class TransferReceipt(Struct, kw_only=True):
    """Records one NIXL transfer of KV blocks. The process that initiates the transfer creates it."""

    run_id: str
    request_id: str  # Empty for an offload, as is `hash_root`.
    source_worker: str
    source_tier: StorageTier
    source_epoch: int
    destination_worker: str
    destination_tier: StorageTier
    direction: TransferDirection
    transport: str  # The backend that NIXL reports for this transfer.
    blocks: int
    bytes: int
    descriptors: int
    submit_us: int  # Unix time
    completion_us: int  # Unix time
    verify_us: int  # The duration of the checksum verification.
    hash_root: str
    last_block_hash: str
    checksum: str
    status: Literal["ok", "failed", "wrong_identity", "bad_checksum"]

    @property
    def duration_s(self) -> float:
        """The time from submission to the end of verification."""
        return (self.completion_us - self.submit_us + self.verify_us + 1) / 1e6
