"""The containers of examples/kubernetes start with their manifests' settings, and pass probes."""

import re

import pytest

import mefa
from tests.support.kubernetes import MANIFEST_DIRECTORY, Pod, create_secrets
from tests.support.servers import find_free_port

pytestmark = pytest.mark.slow


def test_the_server_manifest_serves_tls_with_the_token_from_its_secret(tmp_path):
    secrets = create_secrets()
    token, pod = secrets["mefa-token"]["token"], Pod("server.yaml", tmp_path, secrets)
    with pod.run_container() as process:
        assert pod.run_probe("readinessProbe")
        address = pod.environment["MEFA_SERVER"]
        with mefa.Client(address, token=token, ca=tmp_path / "tls/ca.crt") as client:
            assert list(client.list_datasets()) == []
        assert "mefa_unfinished_jobs" in pod.fetch_page("metrics", "/metrics")
        process.terminate()
        assert process.wait() == 0
    assert not pod.run_probe("readinessProbe")
    assert not list(tmp_path.rglob("owner-token"))
    files = [pod.log, *(path for path in (tmp_path / "store").rglob("*") if path.is_file())]
    assert not any(token[-64:].encode() in path.read_bytes() for path in files)


def test_the_runner_manifest_passes_its_probes_while_the_server_is_down(tmp_path):
    fleet = (MANIFEST_DIRECTORY / "fleet.toml").read_text()
    fleet = re.sub(r"https://[\w.-]+", f"http://127.0.0.1:{find_free_port()}", fleet)
    sources = create_secrets() | {"mefa-fleet": {"fleet.toml": fleet}}
    pod = Pod("runner.yaml", tmp_path, sources, server_port=find_free_port())
    assert not (tmp_path / "tls/tls.key").exists()
    with pod.run_container() as process:
        assert pod.run_probe("readinessProbe")
        process.terminate()
        assert process.wait() == 0
