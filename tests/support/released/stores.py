"""Opens a store that a released version wrote, and compares its resources with their originals."""

import json
import zipfile
from contextlib import contextmanager
from pathlib import Path

import pytest

import mefa
from tests.support.servers import CLUSTER, Server, create_backends, run_cli

KINDS = ["datasets", "fingerprints", "audits", "evaluations"]


@contextmanager
def open_store(directory, token):
    """Yield a client of a server on `directory`/store, which a cluster first restores."""
    store, backends = directory / "store", create_backends()
    if CLUSTER:
        run_cli("restore", store, "--store", store := directory / "cluster", env=backends)
    with (
        Server(store, backends=backends) as server,
        mefa.Client(server.address, token=token) as client,
    ):
        yield client


def read_resources(client):
    """Return every resource as a dict, by its id."""
    return {each.id: each.to_dict() for kind in KINDS for each in getattr(client, f"list_{kind}")()}


def assert_contains(actual, expected, *, rel=0):
    """Later versions may add fields and notes, and change none."""
    if isinstance(expected, dict):
        for name, part in expected.items():
            assert_contains(
                actual[name][: len(part)] if name == "notes" else actual[name], part, rel=rel
            )
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_contains(*pair, rel=rel)
    else:
        assert actual == (pytest.approx(expected, rel, 0) if type(expected) is float else expected)


ARCHIVES = {number: Path(__file__).with_name(f"format-{number}.zip") for number in (2, 3)}
FORMAT_2_ARCHIVE = ARCHIVES[2]

FORMAT_2_EXPECTED = json.loads(zipfile.Path(FORMAT_2_ARCHIVE, "expected.json").read_text())


def get_stored_id(kind, name):
    return FORMAT_2_EXPECTED[kind][name]["id"]
