"""The CLI, and the local server that it starts."""

import json
import os
import re
import signal
import subprocess
import sys

import pandas as pd
import psutil
import pytest

import mefa
from tests.support.data import FAMILIES, make_customers, train_model
from tests.support.http_suspects import serve_http
from tests.support.servers import Server, is_alive, run_cli, wait_until

pytestmark = pytest.mark.slow


def test_the_cli_covers_the_owners_whole_workflow(server, tmp_path):
    def run_command(*arguments, code=0):
        environment = {"MEFA_SERVER": server.address, "MEFA_TOKEN": server.token}
        process = run_cli(*arguments, env=environment, cwd=tmp_path, check=False)
        assert process.returncode == code, process.stderr
        return (
            [json.loads(line) for line in process.stdout.splitlines()]
            if "--json" in arguments
            else process.stdout
        )

    make_customers(1_500, 40).to_csv(tmp_path / "customers.csv", index=False, sep=";", decimal=",")
    [dataset] = run_command(
        "seal",
        "customers.csv",
        "--label",
        "plan",
        "--release",
        "shared.csv",
        "--new-records",
        "--json",
    )
    [fingerprint] = run_command(
        "fingerprint", dataset["id"], "--families", ",".join(FAMILIES), "--json"
    )
    model = train_model(pd.read_csv(tmp_path / "shared.csv"))
    (tmp_path / "rival.py").write_text(
        "def predict(rows):\n    return rows[['a', 'b', 'c']].to_numpy()\n"
    )

    def respond(body, headers):
        return {
            "predictions": model.predict_proba(pd.DataFrame(**body["dataframe_split"])).tolist()
        }

    with serve_http(respond) as url:
        (tmp_path / "suspects.txt").write_text(f"# two of them\n{url}/invocations\nrival:predict\n")
        audit, failure = run_command(
            "audit", fingerprint["id"], "--from", "suspects.txt", "--json", code=10
        )
    assert (audit["result"]["verdict"], audit["alpha"]) == ("VERDICT_TRAINED", 0.0005)
    assert "logit" in failure["error"]
    assert "NO_EVIDENCE" in run_command(
        "audit", fingerprint["id"], "rival:predict", "--scale", "logit", "--alpha", 1e-7
    )
    assert audit["id"] in run_command("list", "audits", "--dataset", dataset["id"])
    run_command("report", audit["id"], "audit.html")
    assert "by training or by looking them up." in (tmp_path / "audit.html").read_text()
    assert "lira" in run_command(
        "evaluate",
        dataset["id"],
        "--epsilons",
        2,
        "--shadow-models",
        2,
        "--epochs",
        2,
        "--fingerprint",
        "",
    )
    run_command("delete", dataset["id"], "--yes")
    run_command("show", audit["id"], code=1)


@pytest.mark.long
def test_the_demo_convicts_only_the_guilty_forest():
    """By chance, this fails in under one run in a thousand: the demo's alpha."""
    _, *audits = run_cli("demo").stdout.split("Auditing")
    verdicts = [re.search(r"verdict +(\w+)", each)[1] for each in audits]
    assert verdicts == ["TRAINED", "NO_EVIDENCE"]


def test_an_unknown_release_format_is_a_usage_error_and_seals_nothing(tmp_path):
    make_customers(200, 0).to_csv(tmp_path / "customers.csv", index=False)
    seal = "seal", "customers.csv", "--label", "plan", "--release"
    assert run_cli(*seal, "shared.doc", cwd=tmp_path, check=False).returncode == 2
    assert not run_cli("list", cwd=tmp_path, check=False).stdout
    run_cli(*seal, "shared.pq", cwd=tmp_path)
    assert len(pd.read_parquet(tmp_path / "shared.pq")) == 180


@pytest.mark.parametrize(
    "command",
    ["list", "show x", "fingerprint x", "audit x y:z", "token list", "token revoke x", "backup b"],
)
def test_a_command_that_stores_nothing_creates_no_store(tmp_path, command):
    process = run_cli(*command.split(), cwd=tmp_path, check=False)
    assert (process.returncode, process.stdout) == (1, "")
    assert f"There is no store in {tmp_path / 'mefa-store'}." in process.stderr
    assert not os.listdir(tmp_path)


def test_a_command_that_creates_a_store_reports_it_once(tmp_path):
    def reports_creation(store, *arguments):
        process = run_cli(*arguments, "--store", store, cwd=tmp_path)
        assert "Created" not in process.stdout
        return f"Created a store in {tmp_path / store}\n" in process.stderr

    make_customers(200, 620).to_csv(tmp_path / "leads.csv", index=False)
    assert reports_creation("first", "seal", "leads.csv", "--label", "plan")
    assert not reports_creation("first", "token", "create", "--role", "owner")
    assert not reports_creation("first", "backup", "copy")
    assert reports_creation("second", "restore", "copy")
    assert reports_creation("third", "register", "leads.csv", "--label", "plan")
    assert reports_creation("fourth", "token", "create", "--role", "owner")
    with Server(tmp_path / "fifth") as server:
        entry = json.loads(server.log.read_text().splitlines()[0])
    assert (entry["event"], entry["folder"]) == ("created a store", str(server.store))


def test_an_external_catalogue_needs_no_store_directory(tmp_path):
    def run_token_command(*arguments, store, **options):
        database = f"sqlite:///{tmp_path}/elsewhere.db"
        return run_cli("token", *arguments, "--store", store, "--database", database, **options)

    assert "no store" in run_token_command("list", store=tmp_path / "absent", check=False).stderr
    issued = run_token_command("create", "--role", "owner", store=tmp_path / "replica").stdout
    assert issued.split("_")[1] in run_token_command("list", store=tmp_path / "absent").stdout
    assert not (tmp_path / "absent").exists()


@pytest.mark.long
def test_a_local_server_needs_no_main_guard_and_exits_with_its_client(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os, time, mefa\nfrom tests.support.data import make_customers\n"
        f"client = mefa.Client.local({str(tmp_path / 'store')!r})\n"
        "client.fingerprint(client.seal(make_customers(3000, 0), label='plan'), wait=False)\n"
        "print('started', flush=True)\ntime.sleep(100)\n"
    )
    environment = os.environ | {"PYTHONPATH": f"{os.getcwd()}:{os.environ['PYTHONPATH']}"}
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE, env=environment
    ) as script:
        assert script.stdout.readline() == b"started\n"
        wait_until(lambda: len(psutil.Process(script.pid).children(recursive=True)) >= 5, 60)
        descendants = psutil.Process(script.pid).children(recursive=True)
        script.send_signal(signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, descendants)))
    with mefa.Client.local(tmp_path / "store") as client:
        assert len(client.list_datasets()) == 1
        client.list_jobs()[0].cancel()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [("notes.txt", "", "contains other files"), ("FORMAT", "mefa store 99", "version that wrote")],
)
def test_a_directory_that_is_not_a_compatible_store_is_not_modified(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(mefa.RefusedError, match=message):
        mefa.Client.local(tmp_path)
    assert os.listdir(tmp_path) == [name]


def test_an_error_names_the_cli_option_that_fixes_it(server, dataset, tmp_path):
    environment = {"MEFA_SERVER": server.address, "MEFA_TOKEN": server.token}
    process = run_cli("export", dataset.id, tmp_path / "all.csv", env=environment, check=False)
    assert "confirm with --disclose-controls." in process.stderr
