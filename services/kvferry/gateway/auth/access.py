"""Authenticates callers and maps them to tenants."""

import ipaddress

from kvferry.core.errors import RequestError
from kvferry.gateway.auth.tenants import Tenant, hash_api_key
from kvferry.gateway.config import GatewayConfig

_ANONYMOUS_TENANT = Tenant(name="", admin=True)


def parse_bearer_token(authorization: str) -> str | None:
    """Return the bearer token of an Authorization header, or None for another scheme."""
    scheme, _, key = authorization.partition(" ")
    return key.strip() if scheme.lower() == "bearer" else None


def make_admin_required_error() -> RequestError:
    return RequestError("This call needs an admin key (--admin-key).", status=403, code="admin_required")


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


class AccessControl:
    def __init__(self, config: GatewayConfig) -> None:
        # Keys are looked up by digest, which prevents timing attacks.
        self._tenants_by_digest = {
            digest: tenant for tenant in config.tenants for digest in tenant.key_digests
        }
        self._num_tenants = len(config.tenants)
        self._allowed_hosts = {"localhost", *(name.lower() for name in (config.host, *config.allowed_hosts))}
        self._allowed_origins = frozenset(config.allowed_origins)

    def authenticate(self, key: str | None) -> Tenant:
        """Return the tenant that owns `key`. Without API keys, return an admin tenant with an empty name."""
        if not self._num_tenants:
            return _ANONYMOUS_TENANT
        if not key:
            message = "This server needs an API key. Send it as `Authorization: Bearer KEY`."
            raise RequestError(message, status=401, code="invalid_api_key")
        if (tenant := self._tenants_by_digest.get(hash_api_key(key))) is None:
            raise RequestError("The API key is not valid.", status=401, code="invalid_api_key")
        return tenant

    def can_view_load(self, tenant: Tenant) -> bool:
        """Block and token counts leak other tenants' prompts, so only an admin or sole tenant sees them."""
        return tenant.admin or self._num_tenants == 1

    def check_host_and_origin(self, host: str, origin: str | None) -> None:
        """Protect a server without API keys from web pages in a local browser.

        The `origin` check blocks cross-origin requests, and the `host` check blocks DNS rebinding.
        """
        if self._num_tenants:
            return
        name = (host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]).lower()
        if name and self._allowed_hosts.isdisjoint((name, "*")) and not _is_ip_address(name):
            message = f"The Host {name!r} is not allowed. Start the server with --allowed-host or --api-key."
            raise RequestError(message, status=403, code="forbidden_host")
        if origin is None or (host and origin.partition("://")[2] == host):
            return
        if self._allowed_origins.isdisjoint((origin, "*")):
            message = f"The Origin {origin!r} is not allowed. Start the server with --allowed-origin."
            raise RequestError(message, status=403, code="forbidden_origin")
