"""The Go example, which .ci/build-go-example compiles from the protos."""

import os
import subprocess

import pytest

from tests.support.peers import PEERS

pytestmark = pytest.mark.peers


def run_example(server, token):
    environment = os.environ | {"MEFA_SERVER": server.address, "MEFA_TOKEN": token}
    return subprocess.run([PEERS / "go/audit"], env=environment, capture_output=True, text=True)


def test_the_go_example_audits_over_the_protos_alone(server):
    process = run_example(server, server.create_tenant_token())
    assert process.returncode == 0, process.stderr
    assert "guilty: VERDICT_TRAINED" in process.stdout
    assert "innocent: VERDICT_NO_EVIDENCE" in process.stdout


def test_the_go_example_reports_the_servers_error(server):
    process = run_example(server, "unknown")
    assert process.returncode == 1
    assert "The token is unknown or revoked" in process.stderr
