"""Generates the Python stubs of the gRPC API, in every build or as `python proto/build_hook.py`."""

from importlib.resources import files
from pathlib import Path
from typing import Any

from grpc_tools import protoc
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PROTO = Path(__file__).resolve().parent
SOURCE_ROOT = PROTO.parent / "services"


def generate_stubs() -> None:
    status = protoc.main(
        [
            "protoc",
            f"--proto_path={PROTO}",
            f"--proto_path={files('grpc_tools') / '_proto'}",
            *(f"--{kind}_out={SOURCE_ROOT}" for kind in ("python", "pyi", "grpc_python")),
            *sorted(str(path) for path in PROTO.rglob("*.proto")),
        ]
    )
    if status != 0:
        raise RuntimeError(f"protoc could not compile the files under {PROTO}")


class StubsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        generate_stubs()
        # Git ignores the stubs, so a wheel would leave them out unless they are named.
        build_data["artifacts"].append("services/kvferry/v1/*_pb2*")


if __name__ == "__main__":
    generate_stubs()
