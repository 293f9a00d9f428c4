"""The messages between workers. A remote prefill proceeds as follows:

    decode worker                                  prefill worker
    allocates blocks, sends RemotePrefillRequest -> allocates blocks
    sends KVTransferMetadata of its prefix      <-> sends PrefixKVRequest if it lacks the prefix, and pulls it
    pulls and verifies each chunk               <-  sends KVTransferMetadata per chunk, then PrefillComplete
    sends AbortRequest to end the lease          -> frees its blocks

The receiver always pulls, because a stalled writer could resume and overwrite reallocated blocks. After any
failure, the receiver computes the remaining tokens itself.
"""

from msgspec import Struct

from kvferry.core.lora import LoraRequest
from kvferry.core.messages import AbortRequest
from kvferry.core.receipts import TransferReceipt
from kvferry.core.segments import ListAnchorsRequest, ListAnchorsResponse
from kvferry.kv_transfer.manager import KVTransferMetadata


class RemotePrefillRequest(Struct, tag=True, kw_only=True):
    request_id: str
    tokens: bytes
    root: bytes
    hashes: bytes
    tenant: str
    priority: int
    num_held_tokens: int  # The decode worker already has the KV of this many tokens.
    adapter: LoraRequest | None = None


class PeerKVRequest(Struct, tag=True):
    """Requests `KVTransferMetadata` for the peer's cached prefix of `hashes`, from token `start`."""

    request_id: str
    root: bytes
    hashes: bytes
    start: int


class PrefixKVRequest(Struct, tag=True):
    """Requests `KVTransferMetadata` for the decode worker's prefix, from token `start`."""

    request_id: str
    start: int


class PrefillComplete(Struct, tag=True):
    request_id: str
    cached_tokens: int
    transfers: list[TransferReceipt]


class RequestRejected(Struct, tag=True):
    request_id: str
    reason: str


DecodeToPrefillMessage = (
    RemotePrefillRequest | PeerKVRequest | ListAnchorsRequest | KVTransferMetadata | AbortRequest
)
PrefillToDecodeMessage = (
    PrefixKVRequest | KVTransferMetadata | PrefillComplete | ListAnchorsResponse | RequestRejected
)
