"""Pods without Kubernetes: each container's command runs in a network namespace with an address of its own.

Run this inside `ISOLATE`, which has no way out. Volumes become directories, and Services lines of /etc/hosts.
"""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil

from kvferry.cluster import host
from tests.deploy.chart import (
    REDIS_PROGRAM_DIRECTORY,
    get_pod_templates,
    matches_selector,
    resolve_container_command,
)
from tests.support.server import wait_until

_TMP = "/media"  # Ray wants one path on every node, with other contents. /tmp itself holds the test's files.
_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


class SimulatedPod:
    def __init__(self, objects, template, ip, directory, model_cache):
        self.ip, self.url, self._log = ip, f"http://{ip}:8000", directory / "log"
        [self._container] = template["spec"]["containers"]
        volumes = {
            mount["mountPath"]: directory / mount["name"] for mount in self._container.get("volumeMounts", ())
        }
        volumes |= {"/tmp": Path(_TMP), "/models": model_cache}
        for each in volumes.values():
            each.mkdir(exist_ok=True)

        def relocate(text):
            return re.sub(rf"(?<![\w/])({'|'.join(volumes)})\b", lambda match: str(volumes[match[1]]), text)

        command, environment = resolve_container_command(objects, template, ip)
        image = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:{REDIS_PROGRAM_DIRECTORY}",
            "TMPDIR": _TMP,
        }
        image |= {name: os.environ[name] for name in ("PYTHONPATH",) if name in os.environ}
        self._command = [*map(relocate, command)]
        self._environment = image | {name: relocate(value) for name, value in environment.items()}

    def start(self):
        link = self._link = f"pod{self.ip.rpartition('.')[2]}"
        set_up = (
            f"ip link add name eth0 type veth peer name {link} netns {os.getpid()} && "
            f"ip address add {self.ip}/24 dev eth0 && ip link set eth0 up && ip link set lo up && "
            f"nsenter --net --target {os.getpid()} ip link set {link} master hub up && "
            f"mount --bind {self._log.parent} {_TMP} && "
            'mount -t sysfs sysfs /sys && exec "$@"'
        )
        with self._log.open("w") as log:
            command = ["unshare", "--net", "--mount", "sh", "-c", set_up, "sh", *self._command]
            self.process = subprocess.Popen(command, env=self._environment, stdout=log, stderr=log)
        return self

    @property
    def log(self):
        return self._log.read_text()

    def passes_probe(self, probe):
        assert self.process.poll() is None, self.log
        ports = {port["name"]: port["containerPort"] for port in self._container.get("ports", ())}
        with suppress(OSError):
            match self._container[probe]:
                case {"httpGet": {"path": path, "port": name}}:
                    _open(f"http://{self.ip}:{ports[name]}{path}", timeout=10).close()
                case {"tcpSocket": {"port": port}}:
                    socket.create_connection((self.ip, port), 10).close()
            return True
        return False

    def wait_for_probes(self, *probes):
        for probe in probes:
            wait_until(lambda: self.passes_probe(probe), 300)  # noqa: B023

    def terminate(self):
        self.process.send_signal(signal.SIGTERM)

    def remove(self):
        """Its processes end with it, even those that have left their parent."""
        for process in host.get_descendants():
            with suppress(psutil.Error):
                if process.environ().get("POD_IP") == self.ip:
                    process.kill()
        subprocess.run(["ip", "link", "delete", self._link], stderr=subprocess.DEVNULL)


class SimulatedRelease:
    """`start_pod` gives a template's first pod the address that its Services resolve to."""

    def __init__(self, stack, objects, model_cache):
        assert [name for _, name in socket.if_nameindex()] == ["lo"]
        self._stack, self._objects, self._model_cache = stack, objects, model_cache
        self._templates = get_pod_templates(objects)
        self.pods = []
        host.set_child_subreaper()
        for step in "link set lo up", "link add name hub type bridge", "link set hub up":
            subprocess.run(["ip", *step.split()], check=True)
        subprocess.run(["ip", "address", "add", "192.0.2.1/24", "dev", "hub"], check=True)

        lines = [
            "127.0.0.1 localhost",
            f"{self._get_pod_ip('head')} kvferry-head-svc",
        ]  # KubeRay's own Service
        for (kind, service), each in objects.items():
            if kind == "Service":
                [name] = [
                    name
                    for name, pod in self._templates.items()
                    if matches_selector(each["spec"]["selector"], pod)
                ]
                lines.append(f"{self._get_pod_ip(name)} {service}")
        (hosts := self._make_directory() / "hosts").write_text("\n".join([*lines, ""]))
        subprocess.run(["mount", "--bind", hosts, "/etc/hosts"], check=True)

    def start_pod(self, name, replica=0):
        template, ip = self._templates[name], self._get_pod_ip(name, replica)
        self.pods.append(
            SimulatedPod(self._objects, template, ip, self._make_directory(), self._model_cache).start()
        )
        self._stack.callback(lambda pod: print(f"== {name}\n{pod.log}"), self.pods[-1])
        return self.pods[-1]

    def _get_pod_ip(self, name, replica=0):
        return f"192.0.2.{10 * (1 + list(self._templates).index(name)) + replica}"

    def _make_directory(self):
        self._stack.callback(shutil.rmtree, directory := host.make_run_directory(), ignore_errors=True)
        self._stack.callback(host.kill_descendants)
        return directory
