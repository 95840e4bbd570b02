"""Seed each test and each shared fixture by its name, so that results do not depend on test order.

Set MEFA_TEST_SEED to any text to run the tests on other draws.
"""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

import tests.support.seeding.sitecustomize  # noqa: F401  # for draws in this process


def pytest_configure(config):
    directory = tempfile.TemporaryDirectory()
    config.add_cleanup(directory.cleanup)
    seed_file = Path(directory.name, "seed")
    seed_file.touch()
    os.environ["MEFA_TEST_SEED_FILE"] = str(seed_file)
    search_path = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))


@contextmanager
def seed_draws(name):
    seed_file = Path(os.environ["MEFA_TEST_SEED_FILE"])
    outer_seed = seed_file.read_bytes()
    seed_file.write_text(f"{os.environ.get('MEFA_TEST_SEED', '')} {name}\n", encoding="utf-8")
    try:
        yield
    finally:
        seed_file.write_bytes(outer_seed)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with seed_draws(item.nodeid):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef, request):
    scope = request.node.nodeid  # the test for a function-scoped fixture, and "" for the session
    with seed_draws(f"{scope} {fixturedef.argname} {request.param_index}"):
        return (yield)
