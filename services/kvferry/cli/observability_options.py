"""Parsing of `--data-dir` and `--otlp-traces-endpoint`."""

import os
from pathlib import Path
from urllib.parse import urlsplit

import typer


def resolve_data_dir(data_dir: Path | None) -> Path:
    directory = data_dir or Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share") / "kvferry"
    return directory.expanduser().absolute()


def check_otlp_endpoint(url: str | None) -> str | None:
    """Validate `url`, and append OTLP's default path `/v1/traces` if it has no path."""
    if url is None:
        return None
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts._replace(path=parts.path if parts.path.strip("/") else "/v1/traces").geturl()
    except ValueError:
        pass
    raise typer.BadParameter("it must be an OTLP/HTTP URL, such as http://collector:4318.")
