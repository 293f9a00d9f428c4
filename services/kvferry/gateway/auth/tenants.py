"""Reads tenants, their API keys and their limits from the command line and the keys file."""

import re
import tomllib
from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from kvferry.core.errors import StartupError

_PositiveInt = Annotated[int, Meta(ge=1, le=10**12)]
_NAME_PATTERN = re.compile(r"[A-Za-z0-9_.-]{1,64}")  # Safe in Redis keys and cache salts.
_KEY_PATTERN = re.compile(r"[!-~]+")
_DIGEST_PATTERN = re.compile(r"sha256:([0-9a-fA-F]{64})")


class TenantLimits(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One tenant's limits, summed over all gateway processes. None selects the server's default."""

    requests_per_minute: _PositiveInt | None = None
    tokens_per_minute: _PositiveInt | None = None
    max_concurrent_requests: _PositiveInt | None = None
    best_priority: Annotated[int, Meta(gt=-(2**31), lt=2**31)] | None = None


class Tenant(Struct, frozen=True, kw_only=True):
    """A tenant. It stores only digests of its API keys, so that a gateway cannot leak them."""

    name: str
    key_digests: tuple[str, ...] = ()
    admin: bool = False
    limits: TenantLimits = TenantLimits()


class _KeysFileEntry(TenantLimits, frozen=True, kw_only=True):
    keys: list[str]
    admin: bool = False


def hash_api_key(key: str) -> str:
    return sha256(key.encode()).hexdigest()


def read_tenants(
    api_keys: Iterable[str] = (), admin_keys: Iterable[str] = (), keys_file: Path | None = None
) -> tuple[Tenant, ...]:
    """Create a tenant per command-line key and per table of `keys_file`. Errors never quote a key."""
    admin_by_digest = {_parse_key_digest(key, "An --api-key"): False for key in api_keys}
    admin_by_digest |= {_parse_key_digest(key, "An --admin-key"): True for key in admin_keys}
    tenants = [
        Tenant(name=f"key-{hash_api_key(digest)[:32]}", key_digests=(digest,), admin=admin)
        for digest, admin in admin_by_digest.items()
    ]
    tenants += _read_keys_file(keys_file) if keys_file else ()
    owners: dict[str, Tenant] = {}
    for tenant in tenants:
        for label in (f"named {tenant.name}", *tenant.key_digests):
            if (other := owners.setdefault(label, tenant)) is not tenant:
                raise StartupError(f"The tenants {other.name} and {tenant.name} share a key or a name.")
    return tuple(tenants)


def _parse_key_digest(key: str, description: str) -> str:
    if match := _DIGEST_PATTERN.fullmatch(key):
        return match[1].lower()
    if key.startswith("sha256:"):
        raise StartupError(
            f"{description} that starts with `sha256:` must continue with 64 hexadecimal digits."
        )
    if not _KEY_PATTERN.fullmatch(key):
        raise StartupError(f"{description} must be printable ASCII without spaces, and not empty.")
    return hash_api_key(key)


def _read_keys_file(path: Path) -> list[Tenant]:
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise StartupError(f"Cannot read --keys-file {path}: {error}") from error
    if not tables:  # An empty file would disable authentication.
        raise StartupError(f"--keys-file {path} names no tenant. Add a [NAME] table with `keys`.")
    tenants = []
    for entry_number, (name, table) in enumerate(tables.items(), 1):
        if not (_NAME_PATTERN.fullmatch(name) and isinstance(table, dict)):
            raise StartupError(
                f"Entry {entry_number} of {path} must be a [NAME] table, "
                "named with 1 to 64 letters, digits or _.-"
            )
        try:
            entry = msgspec.convert(table, _KeysFileEntry)
        except msgspec.ValidationError as error:
            raise StartupError(f"Tenant {name} in {path}: {error}") from error
        digests = tuple(_parse_key_digest(key, f"A key of tenant {name}") for key in entry.keys)
        limits = TenantLimits(**{field: getattr(entry, field) for field in TenantLimits.__struct_fields__})
        tenants.append(Tenant(name=name, key_digests=digests, admin=entry.admin, limits=limits))
    return tenants
