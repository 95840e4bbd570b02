"""Each mistake in a fleet file is reported with its entry, before any server is called."""

import pytest
from click.testing import CliRunner

from mefa._fleet.config import ErrorList, read_fleet_file
from mefa.cli import mefa as command
from tests.support.monitors import WEBHOOK_SECRET

VALID_ENTRY = """
[[monitor]]
name = "vendor-é"
fingerprint = "churn"
suspect = "http://127.0.0.1:9/v2/models/m/infer"
"""
SECOND_ENTRY = VALID_ENTRY.replace("vendor-é", "second")


@pytest.fixture
def run_monitor(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KEY", "needle\n")
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(contents):
        (path := tmp_path / "fleet.toml").write_bytes(
            contents if isinstance(contents, bytes) else contents.encode()
        )
        arguments = ["monitor", str(path), "--once", "--server", f"unix:{tmp_path}/absent"]
        result = CliRunner().invoke(command, arguments)
        assert result.exit_code == 1
        assert "needle" not in result.output
        return result.output

    return run


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("max_querys = 5", "no key `max_querys`. Did you mean `max_queries`?"),
        ('every = "daily"', '`every`: Give seconds, or a duration such as "90s"'),
        ("every = 0", "`every`: Input should be greater than or equal to 1"),
        ("every = true", "`every`: Input should be a valid number"),
        ('scale = "${KEY}"', "`scale`: Input should be 'probability'"),
        ('endpoint.header = {a = "b"}', "Did you mean `endpoint.headers`?"),
        ('endpoint.retries = "${KEY}"', "`endpoint.retries`: Input should be a valid integer"),
        ("endpoint.concurrency = 0", "`concurrency` must be at least 1"),
        ('endpoint.protocol = "soap"', "`protocol`"),
        ('endpoint.auth = "absent:signer"', "Cannot load absent:signer"),
        ('endpoint.headers.a = "${UNSET_KEY}"', "variable UNSET_KEY is unset"),
        ('model.output = "p"', "A URL takes `endpoint`"),
        ('webhook = {url = "http://127.0.0.1:9", secret = "${KEY}"}', "`webhook.secret`: Give"),
        (f'webhook = {{url = "${{KEY}}", secret = "{WEBHOOK_SECRET}"}}', "`webhook.url`"),
    ],
)
def test_a_mistake_names_its_entry_and_no_secret(run_monitor, lines, expected):
    (line,) = run_monitor(VALID_ENTRY + SECOND_ENTRY + lines).splitlines()
    assert "fleet.toml, monitor 'second': " in line
    assert expected in line


def test_all_the_entries_mistakes_are_reported_together(run_monitor):
    output = run_monitor(f"{VALID_ENTRY * 2}[[monitor]]\n{SECOND_ENTRY}endpoint.rate = 0")
    duplicate, unnamed, invalid = output.splitlines()
    assert "monitor 'vendor-é': An earlier entry has the same `name`" in duplicate
    assert "monitor number 3: `name`: Field required" in unnamed
    assert "monitor 'second': `rate`" in invalid


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        ("", "`monitor`: Field required"),
        (VALID_ENTRY.replace("[[monitor]]", "[[monitors]]"), "Did you mean `monitor`?"),
        (VALID_ENTRY + "every = 1d", "line 6"),
        (VALID_ENTRY.encode("utf-16"), "Save it as UTF-8"),
        (VALID_ENTRY.encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_a_malformed_file_is_refused_with_the_cause(run_monitor, contents, expected):
    assert expected in run_monitor(contents)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_defaults_durations_and_variables_are_applied(tmp_path, monkeypatch, encoding, newline):
    monkeypatch.setenv("KEY", "secret\n")
    text = f"""[defaults]\nevery = "1.5h"\nalpha = 1e-4\n{VALID_ENTRY}{SECOND_ENTRY}every = 60
        endpoint.headers.Authorization = "Bearer ${{KEY}}"
        endpoint.prompt_format = "$${{text}} $5"
"""
    (path := tmp_path / "fleet.toml").write_text(text, encoding, newline=newline)
    first, second = read_fleet_file(path, ErrorList(path))
    assert (first.name, first.every, second.every, second.alpha) == ("vendor-é", 5_400, 60, 1e-4)
    assert second.endpoint == {
        "headers": {"Authorization": "Bearer secret"},
        "prompt_format": "${text} $5",
    }
