"""A KubeRay pod's command: its `ray start`, without Ray's calls to cloud metadata addresses.

`python -m kvferry.cluster.ray_node [PROGRAM ARGUMENT ...]` then executes PROGRAM, if one is given. The
node's address is `POD_IP`, and its token is `RAY_AUTH_TOKEN`.
"""

import os
import resource
import shlex
import sys
from pathlib import Path

from kvferry.cluster.host import make_run_directory
from kvferry.cluster.private_ray import configure_private_ray, disable_methods, replace_attribute
from kvferry.core.errors import StartupError

_MAX_OPEN_FILES = 65536


def start_node(directory: Path, ip: str, token: Path, arguments: list[str]) -> None:
    """Run `ray start`. Call this before anything imports Ray."""
    configure_private_ray(directory)
    # KubeRay's own command does this first, and a container may start with a limit of 1,024.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, _MAX_OPEN_FILES), hard_limit))
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN_PATH=str(token))

    from ray._private import node, ray_constants, services
    from ray.scripts.scripts import cli

    # Allow several nodes, in this process alone, but no look-up of the route to a public address.
    replace_attribute(ray_constants, "ENABLE_RAY_CLUSTER", True)
    replace_attribute(services, "node_ip_address_from_perspective", lambda address=None: ip)
    disable_methods(node.Node, "start_api_server", "start_ray_client_server")  # the first makes those calls
    cli(["start", "--node-ip-address", ip, "--disable-usage-stats", *arguments], standalone_mode=False)


def main(program: list[str]) -> None:
    environment, directory = dict(os.environ), make_run_directory()
    (directory / "token").write_text(environment["RAY_AUTH_TOKEN"])
    arguments = shlex.split(environment["KUBERAY_GEN_RAY_START_CMD"])[2:]
    if program:
        arguments.remove("--block")
    try:
        start_node(directory, environment["POD_IP"], directory / "token", arguments)
    except StartupError as error:
        sys.exit(f"Error: {error}")
    if program:
        os.execvpe(program[0], program, environment)


if __name__ == "__main__":
    main(sys.argv[1:])
