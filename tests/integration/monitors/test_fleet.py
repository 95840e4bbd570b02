"""`mefa monitor`, as a platform engineer runs it."""

import json
import urllib.request
from contextlib import ExitStack

import pytest
from skl2onnx import to_onnx

from tests.support.data import make_arrays
from tests.support.fleets import serve_suspect, train_forest
from tests.support.monitors import Runner, SwitchableSuspect, receive_webhooks, write_fleet_file
from tests.support.servers import find_free_port, run_cli, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def models(array_dataset):
    return {
        "innocent": train_forest(make_arrays(2_000, seed=3)),
        "guilty": train_forest(array_dataset.release()),
    }


@pytest.fixture
def settings(array_fingerprint):
    return {"fingerprint": array_fingerprint.id, "every": 1, "alpha": 1e-4, "max_queries": 320}


def test_a_runner_reports_outages_and_verdicts_without_ending(
    server, client, settings, models, tmp_path
):
    def has_metric(line):
        with urllib.request.urlopen(f"http://{metrics_address}/metrics") as response:
            return line in response.read().decode()

    def export_model(name):
        sample = make_arrays(1, seed=0)[0].astype("float32")
        exported = to_onnx(models[name], sample, options={"zipmap": False})
        (tmp_path / "next.onnx").write_bytes(exported.SerializeToString())
        (tmp_path / "next.onnx").replace(tmp_path / "model.onnx")

    remote, metrics_address = SwitchableSuspect(None), f"127.0.0.1:{find_free_port()}"
    export_model("innocent")
    with ExitStack() as stack:
        url, received = stack.enter_context(receive_webhooks())
        entries = [
            {"name": 'remote "1"', **settings, **serve_suspect(stack, remote, 0)},
            {
                "name": "file",
                "suspect": "model.onnx",
                "model": {"output": "probabilities"},
                **settings,
            },
        ]
        path = write_fleet_file(tmp_path / "fleet.toml", entries, url)
        runner = Runner(path, server.address, server.token, "--metrics", metrics_address)
        stack.enter_context(runner)
        wait_until(lambda: received and runner.list_events("verdict"), 90)
        assert has_metric(
            r'mefa_monitor_last_success_timestamp_seconds{monitor="remote \"1\""} 0.0'
        )
        remote.model = models["innocent"]
        export_model("guilty")
        wait_until(lambda: len(runner.list_events("alert delivered")) == 3, 90)
        assert has_metric('mefa_monitor_verdict{monitor="file",verdict="TRAINED"} 1.0')
        runner.process.terminate()
        assert runner.process.wait(30) == 0
    events = sorted((payload["data"]["monitor"], payload["type"]) for _, payload in received)
    assert events == [
        ("file", "monitor.verdict"),
        ('remote "1"', "monitor.failing"),
        ('remote "1"', "monitor.recovered"),
    ]
    assert "needle" not in json.dumps(received)
    environment = {"MEFA_SERVER": server.address, "MEFA_TOKEN": server.token}
    listing = run_cli("list", "monitors", env=environment).stdout.splitlines()
    assert next(line for line in listing if " file " in line).split()[2:4] == ["file", "TRAINED"]
    report = run_cli("report", "file", env=environment, cwd=tmp_path).stdout
    assert client.get_monitor("file").convicting_audit_id in report


def test_mistakes_that_need_the_server_are_reported_before_any_query(
    server, client, settings, models, tmp_path
):
    suspect = SwitchableSuspect(models["innocent"])
    mistakes = [
        {},
        {"fingerprint": "absent"},
        {"classes": ["basic", "gold", "sliver"]},
        {"max_queries": 5},
        {"suspect": "absent.onnx"},
    ]
    with ExitStack() as stack:
        entry = settings | serve_suspect(stack, suspect, 0)
        entries = [{"name": f"m{n}"} | entry | each for n, each in enumerate(mistakes)]
        del entries[-1]["endpoint"]
        path = write_fleet_file(tmp_path / "fleet.toml", entries)
        runner = stack.enter_context(Runner(path, server.address, server.token))
        assert runner.process.wait(90) == 1
    lines = runner.log.read_text().splitlines()
    assert [line.split("'")[1] for line in lines] == ["m1", "m2", "m3", "m4"]
    assert suspect.query_count == 0
    assert "m0" not in [each.name for each in client.list_monitors()]


def test_a_single_run_gives_a_new_url_its_own_verdict(server, settings, models, tmp_path):
    for name, exit_code in (("guilty", 10), ("innocent", 0)):
        with ExitStack() as stack:
            endpoint = serve_suspect(stack, SwitchableSuspect(models[name]), 0)
            entry = settings | endpoint | {"name": "moved", "every": "1d"}
            path = write_fleet_file(tmp_path / "fleet.toml", [entry])
            runner = stack.enter_context(Runner(path, server.address, server.token, "--once"))
            assert runner.process.wait(90) == exit_code
