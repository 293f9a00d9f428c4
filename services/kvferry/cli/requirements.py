"""The check for dependencies that an install omits on a Python version for which they have no build."""

import sys
from importlib.util import find_spec

import typer

_PACKAGE_NAMES_BY_MODULE = {"ray": "Ray", "nixl_cu13": "NIXL"}


def require_cluster_packages() -> None:
    """Exit with status 1 and a one-line error unless Ray and NIXL are installed."""
    missing = [name for module, name in _PACKAGE_NAMES_BY_MODULE.items() if find_spec(module) is None]
    if missing:
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        typer.echo(
            f"Error: this Python {version} lacks {' and '.join(missing)}, whose builds cover Python 3.12 "
            "to 3.14. Install kvferry with one of those versions.",
            err=True,
        )
        raise typer.Exit(1)
