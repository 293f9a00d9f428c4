"""Flags for the API servers, receipts and monitoring."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from msgspec.structs import replace

from kvferry.cli.flags.groups import check_positive, make_option_factory
from kvferry.cli.observability_options import check_otlp_endpoint
from kvferry.core import logs
from kvferry.gateway.auth.tenants import TenantLimits, read_tenants
from kvferry.gateway.config import GatewayConfig
from kvferry.receipts.facility import FacilityConfig, read_facility_config
from kvferry.receipts.ledger import LedgerConfig

_api_option, _GATEWAY_DEFAULTS = make_option_factory("API"), GatewayConfig(model_name="", model_path="")
_observability_option, _LEDGER_DEFAULTS = (
    make_option_factory("Receipts and monitoring"),
    LedgerConfig(directory=""),
)


@dataclass
class ApiFlags:
    host: Annotated[str, _api_option("Address to listen on.")] = _GATEWAY_DEFAULTS.host
    port: Annotated[int, _api_option("HTTP port; 0 picks a free one.", min=0, max=65535)] = (
        _GATEWAY_DEFAULTS.port
    )
    grpc_port: Annotated[int, _api_option("gRPC port; 0 picks a free one.", min=0, max=65535)] = 8001
    served_model_name: Annotated[str | None, _api_option("Model name in the API.", show_default="MODEL")] = (
        None
    )
    api_key: Annotated[
        list[str] | None,
        _api_option("API key of one tenant. Repeatable.", envvar="KVFERRY_API_KEY"),
    ] = None
    admin_key: Annotated[
        list[str] | None, _api_option("API key of an admin tenant. Repeatable.", envvar="KVFERRY_ADMIN_KEY")
    ] = None
    keys_file: Annotated[
        Path | None, _api_option("TOML file of tenants, keys and limits.", envvar="KVFERRY_KEYS_FILE")
    ] = None
    ssl_certfile: Annotated[str | None, _api_option("PEM certificate chain; enables TLS on both ports.")] = (
        None
    )
    ssl_keyfile: Annotated[str | None, _api_option("PEM private key.")] = None
    requests_per_minute: Annotated[
        int | None, _api_option("Request rate limit per tenant.", min=1, max=10**12)
    ] = None
    tokens_per_minute: Annotated[
        int | None, _api_option("Token rate limit per tenant.", min=1, max=10**12)
    ] = None
    max_concurrent_requests: Annotated[
        int, _api_option("Maximum running and queued requests.", min=1, max=10**9)
    ] = _GATEWAY_DEFAULTS.max_concurrent_requests
    max_stored_mb: Annotated[
        int,
        _api_option("MiB per tenant for conversations, and as much for stored responses.", min=1, max=10**9),
    ] = _GATEWAY_DEFAULTS.max_stored_bytes >> 20
    drain_timeout: Annotated[
        int, _api_option("Seconds for running requests to finish after SIGTERM.", min=0, max=86400)
    ] = int(_GATEWAY_DEFAULTS.drain_timeout_s)
    allow_unauthenticated: Annotated[
        bool, _api_option("Serve beyond loopback without keys.", "--allow-unauthenticated")
    ] = False
    allowed_host: Annotated[
        list[str] | None, _api_option("Additional Host header to accept. Repeatable.")
    ] = None
    allowed_origin: Annotated[list[str] | None, _api_option("CORS origin to allow. Repeatable.")] = None
    conversation_ttl: Annotated[int, _api_option("Seconds until an unused conversation expires.")] = (
        _GATEWAY_DEFAULTS.conversation_ttl_s
    )
    response_ttl: Annotated[int, _api_option("Seconds until an unused stored response expires.")] = (
        _GATEWAY_DEFAULTS.response_ttl_s
    )
    api_server_count: Annotated[
        int | None,
        _api_option(
            "Gateway processes; 0 needs --control-port.", min=0, show_default="one per four cores, 1 to 4"
        ),
    ] = None

    def to_gateway_config(self, model: str) -> GatewayConfig:
        """Build the gateway configuration for `model`. Raises `StartupError` if the keys are invalid."""
        return GatewayConfig(
            model_name=self.served_model_name or model,
            model_path="",
            host=self.host,
            port=self.port,
            grpc_port=self.grpc_port,
            tenants=read_tenants(self.api_key or (), self.admin_key or (), self.keys_file),
            limits=TenantLimits(
                requests_per_minute=self.requests_per_minute, tokens_per_minute=self.tokens_per_minute
            ),
            ssl_certfile=self.ssl_certfile,
            ssl_keyfile=self.ssl_keyfile,
            max_concurrent_requests=self.max_concurrent_requests,
            max_stored_bytes=self.max_stored_mb << 20,
            drain_timeout_s=self.drain_timeout,
            allow_unauthenticated=self.allow_unauthenticated,
            allowed_hosts=tuple(self.allowed_host or ()),
            allowed_origins=tuple(self.allowed_origin or ()),
            conversation_ttl_s=self.conversation_ttl,
            response_ttl_s=self.response_ttl,
        )


@dataclass
class ObservabilityFlags:
    site: Annotated[Path | None, _observability_option("TOML file of facility factors and tariff.")] = None
    ledger_days: Annotated[
        float, _observability_option("Ledger retention in days.", callback=check_positive)
    ] = _LEDGER_DEFAULTS.days
    ledger_gb: Annotated[
        float, _observability_option("Maximum ledger size in GiB.", callback=check_positive)
    ] = _LEDGER_DEFAULTS.gb
    otlp_traces_endpoint: Annotated[
        str | None, _observability_option("Send spans to this OTLP/HTTP URL.", callback=check_otlp_endpoint)
    ] = None
    profile_kernels: Annotated[
        bool, _observability_option("Profile each worker at start-up, for its receipts.", "--profile-kernels")
    ] = False
    log_format: Annotated[
        logs.LogFormat, _observability_option("Log format.", envvar=logs.LOG_FORMAT_ENV_VAR)
    ] = "text"

    def apply_to_config(self, gateway: GatewayConfig, data_dir: Path) -> GatewayConfig:
        """Return `gateway` with these flags applied. Raises `StartupError` if the site file is invalid."""
        return replace(
            gateway,
            ledger=LedgerConfig(directory=str(data_dir / "ledger"), days=self.ledger_days, gb=self.ledger_gb),
            site=read_facility_config(self.site) if self.site else FacilityConfig(),
            otlp_traces_endpoint=self.otlp_traces_endpoint,
        )
