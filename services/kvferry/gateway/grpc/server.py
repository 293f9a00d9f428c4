"""Starts a gateway's gRPC server, on the event loop that also serves HTTP."""

import asyncio
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvferry.core.errors import StartupError
from kvferry.gateway.auth.access import AccessControl
from kvferry.gateway.config import GatewayConfig
from kvferry.gateway.grpc.health import HealthService
from kvferry.gateway.grpc.servicers import GatewayServicer
from kvferry.gateway.service import ChatService
from kvferry.v1 import (
    adapters_pb2,
    adapters_pb2_grpc,
    chat_pb2,
    models_pb2,
    models_pb2_grpc,
    readouts_pb2,
    receipts_pb2,
    receipts_pb2_grpc,
)

_SERVICE_NAMES = [
    service.full_name
    for module in (chat_pb2, readouts_pb2, models_pb2, adapters_pb2, receipts_pb2, health_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
]
# A grpc.aio server accepts one call per event loop iteration, so under load a burst of calls queues
# behind the running streams. Several servers on one port accept calls concurrently.
_NUM_LISTENERS = 8


class GrpcServer:
    def __init__(self, listeners: list[grpc.aio.Server]) -> None:
        self._listeners = listeners

    async def stop(self, grace_s: float | None) -> None:
        await asyncio.gather(*(listener.stop(grace_s) for listener in self._listeners))


async def start_grpc_server(service: ChatService, access: AccessControl, config: GatewayConfig) -> GrpcServer:
    """Serve on `config.grpc_port`, which other gateways may share."""
    host, port = f"[{config.host}]" if ":" in config.host else config.host, config.grpc_port
    listeners = [_create_listener(service, access, config) for _ in range(_NUM_LISTENERS)]
    tls = _load_credentials(config)
    try:
        for listener in listeners:
            address = f"{host}:{port}"
            port = listener.add_secure_port(address, tls) if tls else listener.add_insecure_port(address)
    except RuntimeError as error:
        raise StartupError(
            f"Cannot listen on {host}:{port}. Choose another port with --grpc-port."
        ) from error
    for listener in listeners:
        await listener.start()
    return GrpcServer(listeners)


def _load_credentials(config: GatewayConfig) -> grpc.ServerCredentials | None:
    if config.ssl_certfile is None:
        return None
    key, chain = Path(config.ssl_keyfile or config.ssl_certfile), Path(config.ssl_certfile)
    return grpc.ssl_server_credentials([(key.read_bytes(), chain.read_bytes())])


def _create_listener(service: ChatService, access: AccessControl, config: GatewayConfig) -> grpc.aio.Server:
    max_pending = min(max(4 * config.max_concurrent_requests, 1 << 14), 1 << 30)
    server = grpc.aio.server(
        options=[
            ("grpc.so_reuseport", 1),
            ("grpc.max_receive_message_length", config.max_body_bytes),
            # By default, a burst of over 1,000 calls is cancelled without an error message.
            ("grpc.server.max_pending_requests", max_pending),
            ("grpc.server.max_pending_requests_hard_limit", max_pending),
            ("grpc.enable_channelz", 0),  # Its counters are unused, and add latency to every message.
        ]
    )
    servicer = GatewayServicer(service, access)
    server.add_generic_rpc_handlers([servicer.create_chat_handler(), servicer.create_pooling_handler()])
    adapters_pb2_grpc.add_AdapterServiceServicer_to_server(servicer, server)
    models_pb2_grpc.add_ModelServiceServicer_to_server(servicer, server)
    receipts_pb2_grpc.add_ReceiptServiceServicer_to_server(servicer, server)
    health_pb2_grpc.add_HealthServicer_to_server(HealthService(service, _SERVICE_NAMES), server)
    reflection.enable_server_reflection([*_SERVICE_NAMES, reflection.SERVICE_NAME], server)
    return server
