"""Support for declaring groups of flags as dataclasses, which Typer lacks."""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import wraps
from typing import Any

import typer


def make_option_factory(title: str) -> Any:
    """Return a factory of Typer options that `--help` lists in the panel `title`."""
    return lambda text, *names, **options: typer.Option(*names, help=text, rich_help_panel=title, **options)


def check_positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < float("inf"):
        raise typer.BadParameter(f"it must be above 0 and finite, not {value}.")
    return value


def check_finite(value: float | None) -> float | None:
    if value is not None and not 0 <= value < float("inf"):
        raise typer.BadParameter(f"it must be a finite number, 0 or more, not {value}.")
    return value


def expand_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Expose the fields of each dataclass parameter as options, and pass the instances to `command`."""
    declared = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: parameter.annotation
        for name, parameter in declared.items()
        if is_dataclass(parameter.annotation)
    }
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @wraps(command)
    def run_command(**values: Any) -> None:
        instances = {name: groups[name](**{key: values.pop(key) for key in fields[name]}) for name in groups}
        command(**values, **instances)

    parameters = [
        parameter
        for name in declared
        for parameter in (fields[name].values() if name in groups else [declared[name]])
    ]
    vars(run_command)["__signature__"] = inspect.Signature(parameters)
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command
