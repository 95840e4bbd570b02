"""Real model servers, a client in another language, and an installed copy."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import mefa
from mefa import Endpoint, Verdict
from mefa._adapters.grpc import messages
from tests.support import REPOSITORY_ROOT, peers
from tests.support.data import CLASSES, make_customers

pytestmark = pytest.mark.peers


@pytest.fixture(scope="module")
def kserve_urls(dataset, tmp_path_factory):
    with peers.serve_kserve(tmp_path_factory.mktemp("kserve") / "peer", dataset.release()) as urls:
        yield urls


@pytest.fixture
def kserve(kserve_urls):
    return kserve_urls[0]


@pytest.fixture(params=["http", "grpc"])
def kserve_url_format(request, kserve_urls):
    """The URL of a model over each transport, with {} for the model's name."""
    http_url, grpc_url = kserve_urls
    return http_url + "/v2/models/{}/infer" if request.param == "http" else grpc_url + "/{}"


@pytest.mark.parametrize("serve", [peers.serve_mlserver, peers.serve_mlflow])
@pytest.mark.parametrize("is_guilty", [True, False])
def test_a_model_on_a_real_server_gets_its_verdict(
    client, dataset, fingerprint, tmp_path, serve, is_guilty
):
    with serve(tmp_path / "peer", dataset.release() if is_guilty else make_customers(3_000, 1)) as (
        url,
        grpc_address,
    ):
        urls = [url, f"grpc://{grpc_address}/m"] if grpc_address else [url]
        results = [client.audit(fingerprint, each, alpha=1e-6) for each in urls]
    for result in results:
        assert result.verdict is (Verdict.TRAINED if is_guilty else Verdict.NO_EVIDENCE)
        assert not result.message.result.looks[-1].labels_only


def test_mlserver_takes_arrays(client, array_dataset, array_fingerprint, tmp_path):
    x, y = array_dataset.release()
    with peers.serve_mlserver(tmp_path / "peer", pd.DataFrame(x).assign(y=y)) as (url, address):
        assert client.audit(array_fingerprint, url).verdict is Verdict.TRAINED
        assert Endpoint(f"grpc://{address}/m/versions/v1")(x[:20]) == Endpoint(url)(x[:20])
        with pytest.raises(mefa.SuspectError) as caught:
            Endpoint(f"grpc://{address}/m/versions/v2")(x[:1])
        assert caught.value.summary == "gRPC NOT_FOUND"


def test_mlserver_gives_a_regressors_number_and_takes_missing_values(customer_table, tmp_path):
    frame = customer_table[["a", "b", "region"]].assign(y=customer_table["a"] * 100)
    rows = frame.drop(columns="y")[:20].assign(b=np.nan)
    regressor = "__import__('sklearn.tree').tree.DecisionTreeRegressor(max_depth=8)"
    with peers.serve_mlserver(tmp_path / "peer", frame, regressor) as (url, address):
        answers = Endpoint(url).create_task_predictor("number", [])(rows)
        assert Endpoint(f"grpc://{address}/m").create_task_predictor("number", [])(rows) == answers
    assert np.corrcoef(answers, rows["a"])[0, 1] > 0.9


@pytest.mark.parametrize("model", ["array", "frame"])
def test_a_model_on_kserve_is_convicted_by_several_threads(
    client, fingerprint, kserve_url_format, model
):
    suspect = Endpoint(kserve_url_format.format(model), batch_size=10, concurrency=4)
    result = client.audit(fingerprint, suspect)
    assert result.verdict is Verdict.TRAINED
    assert not result.message.result.looks[-1].labels_only


def test_an_innocent_model_on_kserve_is_not_accused(client, fingerprint, tmp_path):
    with peers.serve_kserve(tmp_path / "peer", make_customers(3_000, 1)) as (url, grpc_url):
        for suspect in (f"{url}/v2/models/frame/infer", f"{grpc_url}/frame"):
            assert client.audit(fingerprint, suspect, alpha=1e-7).verdict is Verdict.NO_EVIDENCE


def test_a_row_that_kserve_fails_on_can_be_skipped(customer_table, kserve_url_format):
    rows = customer_table.drop(columns="plan")[:8].copy()
    rows.loc[0, "region"], rows.loc[5, "a"] = "unheard of", np.nan
    url = kserve_url_format.format("frame")
    with pytest.raises(mefa.SuspectError, match=r"(HTTP 500|gRPC INVALID_ARGUMENT).*skip_refused"):
        Endpoint(url, retries=0)(rows)
    answers = Endpoint(url, skip_refused=True)(rows)
    assert [answer and sorted(answer) for answer in answers] == [None, *[CLASSES] * 7]


def test_kserve_gets_the_layout_that_a_model_declares(kserve_url_format):
    images = np.broadcast_to([10, 20, 30], (2, 4, 4, 3))
    assert Endpoint(kserve_url_format.format("channels"))(images) == [[10, 20, 30]] * 2


def test_kserve_v1_protocol_is_supported(kserve):
    images = np.broadcast_to([10, 20, 30], (2, 4, 4, 3))
    suspect = Endpoint(f"{kserve}/v1/models/channels:predict", layout="channels-first")
    assert suspect(images) == [[10, 20, 30]] * 2


@pytest.mark.parametrize(
    ("peer", "module"),
    [
        ("mlserver", "tritonclient.grpc.service_pb2"),
        ("mlserver", "mlserver.grpc.dataplane_pb2"),
        ("kserve", "kserve.protocol.grpc.grpc_predict_v2_pb2"),
    ],
)
def test_the_grpc_messages_match_a_vendors_and_load_in_the_same_process(peer, module):
    script = REPOSITORY_ROOT / "tests/support/compare_grpc_messages.py"
    command = [peers.PEERS / peer / "bin/python", "-P", script, module, messages.__file__]
    assert int(subprocess.check_output(command).split()[-1]) > 40


def test_the_node_example_audits_over_the_protos_alone(server):
    environment = os.environ | {"MEFA_SERVER": server.address, "MEFA_TOKEN": server.token}
    output = subprocess.check_output(
        ["node", REPOSITORY_ROOT / "examples/node/audit.js"], env=environment, text=True
    )
    assert "guilty: VERDICT_TRAINED" in output
    assert "innocent: VERDICT_NO_EVIDENCE" in output


def test_the_wheel_contains_every_source_file(tmp_path):
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--target",
        tmp_path,
        REPOSITORY_ROOT,
    ]
    subprocess.run(pip, check=True)
    for package, source in (("mefa", "client_sdk"), ("mefa_server", "server")):
        source_files, installed = (
            {path.relative_to(base) for path in base.rglob("*.*") if path.suffix != ".pyc"}
            for base in (REPOSITORY_ROOT / source / package, tmp_path / package)
        )
        assert source_files == installed
