"""A client in another language runs a monitor, with no statistical logic of its own."""

import os
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.peers

EXAMPLE = Path(__file__).parents[2] / "examples/node/monitor.js"


def test_the_node_example_convicts_in_the_round_after_a_retraining(server):
    environment = {"MEFA_SERVER": server.address, "MEFA_TOKEN": server.create_tenant_token()}
    output = subprocess.check_output(["node", EXAMPLE], env=os.environ | environment, text=True)
    assert output.splitlines() == [
        "round 1: VERDICT_NO_EVIDENCE, audited",
        "round 2: VERDICT_NO_EVIDENCE, unchanged",
        "round 3: VERDICT_NO_EVIDENCE, unchanged",
        "round 4: VERDICT_TRAINED, audited",
        "alert 1: ALERT_KIND_VERDICT VERDICT_TRAINED",
    ]
