"""Gateway settings. This module imports quickly, so that the CLI can validate them before start-up."""

import errno
import ipaddress
import socket
import ssl
from typing import NoReturn

from msgspec import Struct

from kvferry.core.errors import StartupError
from kvferry.gateway.auth.tenants import Tenant, TenantLimits
from kvferry.receipts.facility import FacilityConfig
from kvferry.receipts.ledger import LedgerConfig


class GatewayConfig(Struct, frozen=True, kw_only=True):
    model_name: str  # The served model name.
    model_path: str  # A local directory with the tokenizer and chat template.
    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int | None = 8001  # None disables gRPC.
    tenants: tuple[Tenant, ...] = ()  # Empty disables authentication.
    limits: TenantLimits = TenantLimits()  # Defaults for the limits that a tenant does not set.
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None  # None if `ssl_certfile` also contains the key.
    allow_unauthenticated: bool = False  # Allows a non-loopback `host` without API keys.
    allowed_hosts: tuple[str, ...] = ()  # Accepted Host headers when there are no API keys, or "*".
    allowed_origins: tuple[str, ...] = ()  # Accepted CORS origins, or "*".
    max_body_bytes: int = 16 << 20
    max_concurrent_requests: int = 4096  # Cluster-wide, running or queued.
    max_stored_bytes: int = 1 << 30  # Per tenant, separately for conversations and stored responses.
    storage_url: str | None = None  # The Redis for those records. None uses the prefix index's Redis.
    drain_timeout_s: float = 25  # Below the default termination grace period of Kubernetes (30 s).
    conversation_ttl_s: int = 30 * 24 * 3600  # Measured from the last access.
    response_ttl_s: int = 24 * 3600  # Of a stored response, measured from the last access.
    ledger: LedgerConfig | None = None
    site: FacilityConfig = FacilityConfig()
    otlp_traces_endpoint: str | None = None
    # TTFT and TPOT targets. A response that meets both counts as goodput.
    first_token_ms: float = 2000
    per_token_ms: float = 100
    lora_dir: str | None = None  # Admins may load the adapters under this directory.
    lora_modules: tuple[tuple[str, str], ...] = ()  # The (name, directory) of adapters to load at start-up.
    metrics_dir: str | None = None  # An empty directory where a run's gateways share metrics and counters.

    def validate(self) -> None:
        """Reject unsafe settings and ports that are in use. Call this once, before any gateway starts.

        Gateways bind with SO_REUSEPORT, so they would otherwise silently share another cluster's port.
        """
        self.check_access()
        self.create_tls_context()
        if min(self.conversation_ttl_s, self.response_ttl_s) < 1:
            raise StartupError("--conversation-ttl and --response-ttl must be at least 1 second.")
        if self.port == self.grpc_port != 0:
            raise StartupError(f"--port and --grpc-port are both {self.port}. They must differ.")
        self.bind_socket(self.port, "--port", shared=False).close()
        if self.grpc_port is not None:
            self.bind_socket(self.grpc_port, "--grpc-port", shared=False).close()

    def check_access(self) -> None:
        if self.tenants or self.allow_unauthenticated:
            return
        if not ipaddress.ip_address(self._resolve_host()[1]).is_loopback:
            raise StartupError(
                f"--host {self.host} exposes the model to other machines. "
                "Add --api-key KEY, or --allow-unauthenticated if the network is trusted."
            )

    def create_tls_context(self) -> ssl.SSLContext | None:
        def reject_password() -> NoReturn:
            raise OSError("the private key must not be encrypted")

        if self.ssl_certfile is None:
            if self.ssl_keyfile is not None:
                raise StartupError("--ssl-keyfile needs --ssl-certfile.")
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)  # TLS 1.2 or later
        try:
            context.load_cert_chain(self.ssl_certfile, self.ssl_keyfile, reject_password)
        except OSError as error:
            raise StartupError(
                f"--ssl-certfile and --ssl-keyfile must be a PEM certificate and its key: {error}"
            ) from error
        return context

    def bind_socket(self, port: int, flag: str, *, shared: bool) -> socket.socket:
        """Listen on `port`. With `shared`, the kernel balances connections over all its listeners."""
        family, address = self._resolve_host()
        try:
            return socket.create_server((address, port), family=family, reuse_port=shared)
        except (OSError, OverflowError) as error:
            in_use = isinstance(error, OSError) and error.errno == errno.EADDRINUSE
            cause = f"the port is in use. Choose another with {flag}." if in_use else error
            raise StartupError(f"Cannot listen on {self.host}:{port}: {cause}") from error

    def _resolve_host(self) -> tuple[socket.AddressFamily, str]:
        try:
            addresses = socket.getaddrinfo(self.host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise StartupError(f"--host {self.host!r} is not an address of this machine: {error}") from error
        return min((family, str(address[0])) for family, _, _, _, address in addresses)  # Prefers IPv4.
