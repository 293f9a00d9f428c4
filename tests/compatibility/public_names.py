"""Collects the names that users' programs depend on, each as one string."""

import inspect
from importlib import import_module

import typer.main
from prometheus_client.parser import text_string_to_metric_families

from kvferry.cli.main import app
from tests.support.gateway import run_scripted_gateway
from tests.support.redis_server import RedisServer


def list_flags(command=None, prefix="kvferry"):
    command = command or typer.main.get_command(app)
    yield prefix
    yield from (f"{prefix} {flag}" for option in command.params for flag in option.opts if flag[0] == "-")
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from list_flags(subcommand, f"{prefix} {name}")


def list_proto_names():
    def list_enum_values(scope):
        for enum in scope.enum_types_by_name.values():
            yield from (f"{enum.full_name}.{value.name} = {value.index}" for value in enum.values)

    def list_fields(message):
        yield from (f"{field.full_name} = {field.number} (type {field.type})" for field in message.fields)
        yield from list_enum_values(message)
        for nested_message in message.nested_types:
            yield from list_fields(nested_message)

    for name in "adapters", "chat", "models", "readouts", "receipts":
        descriptor = import_module(f"kvferry.v1.{name}_pb2").DESCRIPTOR
        yield from list_enum_values(descriptor)
        for message in descriptor.message_types_by_name.values():
            yield from list_fields(message)
        for service in descriptor.services_by_name.values():
            yield from (method.full_name for method in service.methods)


def list_client_names():
    def list_parameters(name, value):
        yield name
        if inspect.isfunction(value):
            yield from (f"{name}({parameter})" for parameter in inspect.signature(value).parameters)

    for module in map(import_module, ["kvferry.client", "kvferry.client.agents"]):
        for name in module.__all__:
            value = getattr(module, name)
            yield from list_parameters(f"{module.__name__}.{name}", value)
            if inspect.isclass(value) and value.__module__.startswith("kvferry.client"):
                for member in {*vars(value), *inspect.get_annotations(value)}:
                    if member == "__init__" or not member.startswith("_"):
                        qualified_name = f"{module.__name__}.{name}.{member}"
                        yield from list_parameters(qualified_name, getattr(value, member, None))


def list_json_keys(value, path):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from list_json_keys(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from list_json_keys(item, f"{path}[]")


async def fetch_gateway_names():
    with RedisServer() as redis:
        async with run_scripted_gateway(
            cluster={"redis_url": redis.url, "prefill": 1, "prefill_at": "remote"}
        ) as api:
            reply = await api.chat()
            receipt = await api.get(f"/v1/receipts/{reply['id']}")
            paths = (await api.get("/openapi.json"))["paths"]
            status, metrics = await api.get("/v1/cluster"), await api.get("/metrics")
    families = list(text_string_to_metric_families(metrics))
    return {
        "routes": [
            f"{method.upper()} {path} {operation['operationId']}"
            for path, operations in paths.items()
            for method, operation in operations.items()
        ],
        "metrics": [f"{family.type} {family.name}" for family in families]
        + [f"{family.name}{{{label}}}" for family in families for s in family.samples for label in s.labels],
        "json_keys": [
            *list_json_keys(reply, "chat"),
            *list_json_keys(receipt, "receipt"),
            *list_json_keys(status, "cluster"),
        ],
    }


async def collect_public_names():
    names = {"flags": list_flags(), "proto": list_proto_names(), "client": list_client_names()}
    return {kind: sorted(set(values)) for kind, values in (names | await fetch_gateway_names()).items()}
