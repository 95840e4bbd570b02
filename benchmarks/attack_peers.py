"""Runs other membership-inference tools, in their own environment."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import public_data, suspects

AttackMetrics = dict[str, dict[str, float]]
_ROOT = Path(__file__).parent.parent


def encode_records(records: public_data.Records) -> Any:
    return suspects.fit_preprocessor(records.x).transform(records.x).astype(np.float32)


def run_attacks(records: public_data.Records, model: str, *tools: str) -> tuple[AttackMetrics, Any]:
    """Train a target on the first quarter, and return each attack's metrics and its answers."""
    command = [str(_ROOT / ".peers/attacks/bin/python"), "-m", "benchmarks.peers.attack"]
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(
            file.name, x=encode_records(records), y=np.unique(records.y, return_inverse=True)[1]
        )
        output = subprocess.check_output([*command, file.name, model, *tools], cwd=_ROOT)
        with np.load(file.name) as saved:
            return json.loads(output.splitlines()[-1]), saved["answers"]
