"""The channel and stubs that the blocking and asyncio clients share."""

import os
from copy import copy
from pathlib import Path
from typing import Any

import grpc

from kvferry.v1 import adapters_pb2_grpc, chat_pb2_grpc, models_pb2_grpc, readouts_pb2_grpc, receipts_pb2_grpc

DEFAULT_ADDRESS = "127.0.0.1:8001"
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),  # A long response with logprobs exceeds the default of 4 MiB.
    ("grpc.use_local_subchannel_pool", 1),  # One connection per client, to balance load over gateways.
)


def _load_root_credentials() -> grpc.ChannelCredentials:
    """Load the root certificates. `SSL_CERT_FILE` overrides the defaults, as for HTTP clients."""
    path = os.environ.get("SSL_CERT_FILE")
    try:
        return grpc.ssl_channel_credentials(Path(path).read_bytes() if path else None)
    except OSError as error:
        raise ValueError(f"Cannot read SSL_CERT_FILE: {error}") from error


class Stubs:
    def __init__(
        self, api: Any, address: str, api_key: str | None, credentials: grpc.ChannelCredentials | None
    ) -> None:
        """`api` is the module `grpc` or `grpc.aio`."""
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise ValueError("An API key must be printable ASCII.")
        self.metadata: tuple[tuple[str, str], ...] = (
            (("authorization", f"Bearer {api_key}"),) if api_key else ()
        )
        if address.startswith("grpcs://"):
            address, credentials = address.removeprefix("grpcs://"), credentials or _load_root_credentials()
        address = address.removeprefix("grpc://")
        if credentials is None:
            self.channel = api.insecure_channel(address, _CHANNEL_OPTIONS)
        else:
            self.channel = api.secure_channel(address, credentials, _CHANNEL_OPTIONS)
        self.chat = chat_pb2_grpc.ChatServiceStub(self.channel)
        self.readouts = readouts_pb2_grpc.ReadoutServiceStub(self.channel)
        self.adapters = adapters_pb2_grpc.AdapterServiceStub(self.channel)
        self.models = models_pb2_grpc.ModelServiceStub(self.channel)
        self.receipts = receipts_pb2_grpc.ReceiptServiceStub(self.channel)

    def for_task(self, task_id: str) -> "Stubs":
        if not (task_id.isascii() and task_id.isprintable()):
            raise ValueError("A task id must be printable ASCII.")
        tagged = copy(self)
        tagged.metadata = (
            *(pair for pair in self.metadata if pair[0] != "x-task-id"),
            ("x-task-id", task_id),
        )
        return tagged
