"""Runs the code blocks of docs/tutorial.md as a reader would."""

import os
import re
import subprocess
import sys
import sysconfig

import pytest

from tests.support import REPOSITORY_ROOT

pytestmark = pytest.mark.slow

TUTORIAL_PATH = REPOSITORY_ROOT / "docs" / "tutorial.md"


def extract_code(language):
    """Return the tutorial's code blocks in `language`, joined in order."""
    markdown = TUTORIAL_PATH.read_text(encoding="utf-8")
    blocks = re.findall(rf"^```{language}\n(.*?)^```$", markdown, re.DOTALL | re.MULTILINE)
    assert blocks, f"{TUTORIAL_PATH} has no {language} code block."
    return "\n".join(blocks)


def run_command(command, working_directory):
    """Return the output of `command`, run with this interpreter's scripts first on PATH."""
    search_path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    process = subprocess.run(
        command,
        cwd=working_directory,
        env=os.environ | {"PATH": search_path},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_tutorial_convicts_the_model_and_verifies_the_evidence(tmp_path):
    audit_output = run_command([sys.executable, "-c", extract_code("python")], tmp_path)
    assert audit_output.splitlines()[0] == "TRAINED"
    assert "churn model" in (tmp_path / "report.html").read_text(encoding="utf-8")

    verification_output = run_command(["sh", "-ec", extract_code("sh")], tmp_path)
    assert verification_output.startswith("Verified: the recorded answers give TRAINED.")
    assert verification_output.startswith(extract_code("text"))
