"""A real kube-apiserver and its etcd, on loopback. Nothing acts on what it stores."""

import json
import secrets
import socket
import ssl
import subprocess
import urllib.error
import urllib.request
from contextlib import ExitStack, suppress

from tests.support.server import wait_until


class KubeApiServer(ExitStack):
    def __init__(self, directory):
        super().__init__()
        self._directory, self._token, self.kubeconfig = (
            directory,
            secrets.token_hex(16),
            directory / "kubeconfig",
        )

    def start(self):
        directory = self._directory
        with ExitStack() as held:
            listeners = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
            port, *etcd_ports = (listener.getsockname()[1] for listener in listeners)
        self._url, (clients, peers) = (
            f"https://127.0.0.1:{port}",
            (f"http://127.0.0.1:{n}" for n in etcd_ports),
        )
        key, certificate = directory / "key.pem", directory / "certificate.pem"
        request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        subprocess.run(
            ["openssl", *request.split(), "-keyout", key, "-out", certificate],
            check=True,
            capture_output=True,
        )
        (directory / "tokens").write_text(f"{self._token},test,1,system:masters\n")
        self._start_process(
            "etcd",
            data_dir=directory / "etcd",
            listen_client_urls=clients,
            advertise_client_urls=clients,
            listen_peer_urls=peers,
            initial_advertise_peer_urls=peers,
            initial_cluster=f"default={peers}",
            unsafe_no_fsync="true",
        )
        server = self._start_process(
            "kube-apiserver",
            etcd_servers=clients,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",
            secure_port=port,
            tls_cert_file=certificate,
            tls_private_key_file=key,
            token_auth_file=directory / "tokens",
            service_account_key_file=key,
            service_account_signing_key_file=key,
            service_account_issuer=self._url,
            service_cluster_ip_range="192.0.2.0/24",
            disable_admission_plugins="ServiceAccount",  # no controller makes the default account
        )
        https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=certificate))
        self._open = urllib.request.build_opener(urllib.request.ProxyHandler({}), https).open
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [
                {"name": "test", "cluster": {"server": self._url, "certificate-authority": str(certificate)}}
            ],
            "users": [{"name": "test", "user": {"token": self._token}}],
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))
        wait_until(lambda: server.poll() is not None or self.is_serving("/api/v1/namespaces/default"), 300)
        assert server.poll() is None, (directory / "kube-apiserver.log").read_text()
        return self

    def request_json(self, path, body=None):
        """Send a GET, or with a `body` a POST. Raises `ValueError` with the server's error message."""
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        request = urllib.request.Request(self._url + path, body and json.dumps(body).encode(), headers)
        try:
            with self._open(request, timeout=60) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise ValueError(error.read().decode()) from None

    def is_serving(self, path):
        with suppress(OSError, ValueError):
            return bool(self.request_json(path))
        return False

    def create_crd(self, definition):
        self.request_json("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        spec = definition["spec"]
        wait_until(lambda: self.is_serving(f"/apis/{spec['group']}/v1/{spec['names']['plural']}"))

    def _start_process(self, program, **options):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        with (self._directory / f"{program}.log").open("w") as log:
            process = self.enter_context(subprocess.Popen([program, *flags], stdout=log, stderr=log))
        self.callback(process.kill)
        return process
