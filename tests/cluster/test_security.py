"""What a cluster with default settings exposes to other users of the machine or network."""

import ipaddress
from pathlib import Path

import grpc
import psutil


def test_every_port_is_on_loopback_and_ray_has_its_token(cluster):
    workers = [psutil.Process(worker["pid"]) for worker in cluster.get_workers().values()]
    processes = psutil.Process(cluster.process.pid).children(recursive=True)
    listening = [c.laddr.ip for each in processes for c in each.net_connections() if c.status == "LISTEN"]
    addresses = {ipaddress.ip_address(ip.removeprefix("::ffff:")) for ip in listening}
    assert addresses and all(address.is_loopback for address in addresses), addresses

    raylet = next(each for each in workers[0].parents() if each.name() == "raylet")
    head = next(word.partition("=")[2] for word in raylet.cmdline() if word.startswith("--gcs-address="))
    with grpc.insecure_channel(head) as channel:
        call = channel.unary_unary("/ray.rpc.InternalKVGcsService/InternalKVGet").future(b"", timeout=30)
        assert call.code() == grpc.StatusCode.UNAUTHENTICATED
    token = Path(raylet.environ()["RAY_AUTH_TOKEN_PATH"])
    assert token.parent.stat().st_mode & 0o077 == 0
    assert all(token.read_text() not in " ".join(each.cmdline()) for each in processes)
