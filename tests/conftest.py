"""Environment settings and fixtures that all tests share."""

import os

import pytest
from hypothesis import HealthCheck, settings

for library in ("OMP", "OPENBLAS"):  # the server under test needs the cores
    os.environ.setdefault(f"{library}_NUM_THREADS", "1")
for kind in ("TEXT", "PHOTO"):  # a test that downloads a model overrides these
    os.environ[f"MEFA_{kind}_ENCODER"] = "none"
os.environ["MEFA_LANGUAGE_MODEL"] = "none"
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # tests import ONNX Runtime directly too

from tests.support.bundles import check_finished_audits  # noqa: E402
from tests.support.data import FAMILIES, make_arrays, make_customers, train_model  # noqa: E402
from tests.support.servers import Server  # noqa: E402

pytest_plugins = ["tests.support.seeding.plugin"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60,
    suppress_health_check=list(HealthCheck),
)  # fmt: skip
settings.load_profile("seeded")
# Every finished audit in a test's store must export an evidence bundle that verifies.
Server.final_checks = (check_finished_audits,)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("shared") / "store") as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    with server.create_client() as connected:
        yield connected


@pytest.fixture
def owner(server):
    """A client of a new tenant, for records that other tests also store."""
    with server.create_tenant_client() as connected:
        yield connected


@pytest.fixture(scope="session")
def customer_table():
    return make_customers(3_000, seed=0)


@pytest.fixture(scope="session")
def dataset(client, customer_table):
    return client.seal(customer_table, label="plan", name="customers")


@pytest.fixture(scope="session")
def fingerprint(client, dataset):
    return client.fingerprint(dataset, families=FAMILIES)


@pytest.fixture(scope="session")
def guilty(dataset):
    return train_model(dataset.release())


@pytest.fixture(scope="session")
def innocent():
    return train_model(make_customers(3_000, seed=1))


@pytest.fixture(scope="session")
def array_dataset(client):
    return client.seal(make_arrays(2_000, seed=2))


@pytest.fixture(scope="session")
def array_fingerprint(client, array_dataset):
    return client.fingerprint(array_dataset, families=FAMILIES)
