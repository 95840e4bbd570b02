"""Runs a container of examples/kubernetes as a local process, as its manifest specifies.

Each volume becomes a directory, and each port becomes a free port on loopback.
"""

import os
import re
import secrets
import socket
import subprocess
import sys
import urllib.request
from contextlib import contextmanager

import trustme
import yaml

from tests.support import REPOSITORY_ROOT
from tests.support.servers import find_free_port, wait_until

MANIFEST_DIRECTORY = REPOSITORY_ROOT / "examples/kubernetes"


def create_secrets():
    """Return the Secrets that docs/how-to/deploy.md specifies, by name."""
    authority = trustme.CA()
    certificate = authority.issue_cert("mefa", "127.0.0.1")
    return {
        "mefa-token": {"token": f"mefa_{secrets.token_hex(4)}_{secrets.token_hex(32)}"},
        "mefa-tls": {
            "ca.crt": authority.cert_pem.bytes().decode(),
            "tls.crt": certificate.cert_chain_pems[0].bytes().decode(),
            "tls.key": certificate.private_key_pem.bytes().decode(),
        },
        "mefa-runner": {"WEBHOOK_SECRET": f"whsec_{secrets.token_hex(16)}", "VENDOR_A_TOKEN": "a"},
    }


class Pod:
    """The only container of the workload in the manifest `file_name`."""

    def __init__(self, file_name, root_directory, sources, server_port=None):
        """`sources` has the data of each Secret and ConfigMap, by name."""
        *_, workload = yaml.safe_load_all((MANIFEST_DIRECTORY / file_name).read_text())
        specification = workload["spec"]["template"]["spec"]
        (self._container,) = specification["containers"]
        self._root_directory, self._sources = root_directory, sources
        self.ports = {port["name"]: find_free_port() for port in self._container["ports"]}
        self._local_ports = {50051: server_port} | {
            port["containerPort"]: self.ports[port["name"]] for port in self._container["ports"]
        }
        volumes = {volume["name"]: volume for volume in specification["volumes"]}
        for mount in self._container["volumeMounts"]:
            self._mount_volume(mount["mountPath"], volumes.get(mount["name"], {}))
        self.environment = os.environ | self._resolve_environment()
        self.log = root_directory / "log"

    def _mount_volume(self, mount_path, volume):
        directory = self._root_directory / mount_path.lstrip("/")
        directory.mkdir(parents=True)
        if source := volume.get("secret") or volume.get("configMap"):
            data = self._sources[source.get("secretName") or source["name"]]
            for item in source.get("items") or [{"key": key, "path": key} for key in data]:
                (directory / item["path"]).write_text(data[item["key"]])

    def _resolve_environment(self):
        environment = {}
        for source in self._container.get("envFrom", ()):
            environment |= self._sources[source["secretRef"]["name"]]
        for variable in self._container["env"]:
            if reference := variable.get("valueFrom", {}).get("secretKeyRef"):
                environment[variable["name"]] = self._sources[reference["name"]][reference["key"]]
            else:
                environment[variable["name"]] = self._localize_value(variable["value"])
        return environment

    def _localize_value(self, value):
        if value.startswith("/"):
            return f"{self._root_directory}{value}"
        if address := re.fullmatch(r"[\w.]+:(\d+)", value):
            return f"127.0.0.1:{self._local_ports[int(address[1])]}"
        return value

    def run_probe(self, name):
        """Return whether the probe `name`, such as "readinessProbe", succeeds."""
        probe = self._container[name]
        if "exec" in probe:
            command = [sys.executable, "-m", *probe["exec"]["command"]]
            process = subprocess.run(command, env=self.environment, capture_output=True)
            return process.returncode == 0
        try:
            if "tcpSocket" in probe:
                port = self.ports[probe["tcpSocket"]["port"]]
                socket.create_connection(("127.0.0.1", port)).close()
            else:
                self.fetch_page(**probe["httpGet"])
        except OSError:
            return False
        return True

    def fetch_page(self, port, path):
        with urllib.request.urlopen(f"http://127.0.0.1:{self.ports[port]}{path}") as response:
            return response.read().decode()

    @contextmanager
    def run_container(self):
        """Yield the process, once its startup probe has succeeded."""
        command = [
            sys.executable,
            "-m",
            "mefa",
            *map(self._localize_value, self._container["args"]),
        ]

        def has_started():
            assert process.poll() is None, self.log.read_text()
            return self.run_probe("livenessProbe") and self.run_probe("startupProbe")

        with (
            self.log.open("a") as log,
            subprocess.Popen(command, env=self.environment, stdout=log, stderr=log) as process,
        ):
            try:
                wait_until(has_started, seconds=120)
                yield process
            finally:
                process.kill()
