"""Validation of `--join` and `--control-port`, which run gateways apart from the supervisor."""

import os
from hashlib import sha256
from urllib.parse import urlsplit

import typer

from kvferry.core.config import Address

_SECRET_VARIABLE = "KVFERRY_CLUSTER_SECRET"
_MIN_SECRET_LENGTH = 16


def read_cluster_secret(flag: str) -> bytes:
    if len(secret := os.environ.get(_SECRET_VARIABLE, "").strip()) < _MIN_SECRET_LENGTH:
        raise typer.BadParameter(
            f"set {_SECRET_VARIABLE} to the same {_MIN_SECRET_LENGTH} or more random characters "
            "for the supervisor and its gateways.",
            param_hint=flag,
        )
    return sha256(os.fsencode(secret)).digest()


def parse_address(text: str) -> Address:
    try:
        parts = urlsplit(f"//{text}")
        if parts.hostname and parts.port and parts.netloc == text:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise typer.BadParameter(f"it must be HOST:PORT, not {text!r}.", param_hint="--join")
