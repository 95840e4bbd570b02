"""Releases and exports: their contents, permitted destinations and delivery records."""

import datetime
import gzip
import hashlib
import json
import math
from decimal import Decimal
from functools import partial

import numpy as np
import openpyxl
import pandas as pd
import pytest
from PIL import Image

import mefa
from mefa.v1 import datasets_pb2
from mefa_server.storage.store import Store, StoreLocation
from tests.support.data import make_arrays, make_customers
from tests.support.servers import run_cli

pytestmark = pytest.mark.slow

RAW_CELLS = {
    "price": ["0.50", "1e3", "+5", "NA", "2.25", "", "-0.0"],
    "flag": ["TRUE", "false", "True"],
    "count": ["7", "?", "-3"],
    "zip": ["00501", "10001"],
    "remark": ["plain", '"a, b"', '"say ""hi"""', '"two\nlines"', "", "Łódź"],
}


@pytest.fixture(scope="module")
def owner(server):
    """A client of a tenant that only this module uses."""
    with server.create_client(token=(token := server.create_tenant_token("deliveries"))) as client:
        client.environment = {"MEFA_SERVER": server.address, "MEFA_TOKEN": token}
        yield client


def build_table(seed, count=140, /, **columns):
    """Return `count` rows, with an extra column that cycles through each value of `columns`."""
    frame = make_customers(count, seed)[["a", "b", "c", "plan"]]
    for name, values in columns.items():
        frame[name] = pd.Series(values).iloc[np.arange(count) % len(values)].set_axis(frame.index)
    return frame


def format_lines(frame, separator=","):
    """Return the header and rows of `frame` as delimited lines, without quoting."""
    return [separator.join(map(str, row)) + "\n" for row in [frame.columns, *frame.to_numpy()]]


def write_lines(path, rows):
    path.write_text("".join(rows))
    return path


def export_dataset(dataset, path):
    return dataset.export(path, disclose_controls=True)


def read_sheet_rows(path):
    header, *rows = openpyxl.load_workbook(path).active.iter_rows()
    return [{name.value: cell for name, cell in zip(header, row, strict=True)} for row in rows]


def read_json_rows(path):
    rows = path.read_text().splitlines()
    return [json.loads(row, parse_float=Decimal, parse_constant=pytest.fail) for row in rows]


def pop_warnings(caplog):
    found = [each.message for each in caplog.records if each.name == "mefa.files"]
    caplog.clear()
    return found


@pytest.fixture(scope="module")
def csv_dataset(owner, tmp_path_factory):
    frame = build_table(500, **RAW_CELLS)
    path = write_lines(tmp_path_factory.mktemp("spelt") / "spelt.csv", format_lines(frame))
    return owner.seal(path, label="plan"), frame


def test_a_text_release_preserves_the_source_lines(csv_dataset, tmp_path):
    dataset, frame = csv_dataset
    assert export_dataset(dataset, tmp_path / "all.csv").read_text() == "".join(format_lines(frame))
    released = frame[frame["a"].isin(dataset.release(recipient="lines")["a"])]
    assert 100 < len(released) <= 126
    tabbed = released.replace({'"a, b"': "a, b"})
    for suffix, expected in {
        "csv": format_lines(released),
        "TSV": format_lines(tabbed, "\t"),
    }.items():
        plain = dataset.save_release(tmp_path / f"r.v2.{suffix}", recipient="lines")
        compressed = dataset.save_release(tmp_path / f"r.{suffix}.gz", recipient="lines")
        assert plain.read_text() == "".join(expected)
        assert gzip.decompress(compressed.read_bytes()) == plain.read_bytes()


def test_other_formats_have_typed_values(csv_dataset, tmp_path):
    dataset, _ = csv_dataset
    expected = {
        "price": [0.5, 1000, 5, None],
        "flag": [True, False, True, True],
        "count": [7, None, -3, 7],
        "zip": ["00501", "10001"] * 2,
        "remark": ["plain", "a, b", 'say "hi"', "two\nlines"],
    }
    records = read_json_rows(export_dataset(dataset, tmp_path / "all.ndjson"))[:4]
    cells = read_sheet_rows(export_dataset(dataset, tmp_path / "all.xlsx"))[:4]
    for name, values in expected.items():
        assert [row[name] for row in records] == [row[name].value for row in cells] == values
    assert records[0]["flag"] is cells[0]["flag"].value is True


def test_a_csv_dialect_is_normalised_and_its_digits_are_kept(owner, tmp_path):
    frame = build_table(501, price=["1,10", "1.234,50", ",5"], count=["1.000", "12"])
    frame[["a", "b", "c"]] = frame[["a", "b", "c"]].map(lambda x: str(x).replace(".", ","))
    dataset = owner.seal(write_lines(tmp_path / "in.csv", format_lines(frame, ";")), label="plan")
    all_rows = pd.read_csv(export_dataset(dataset, tmp_path / "all.csv"), dtype=str)
    assert all_rows["price"].tolist()[:3] == ["1.10", "1234.50", ".5"]
    assert all_rows["count"].tolist()[:2] == ["1000", "12"]
    assert set(pd.read_csv(dataset.save_release(tmp_path / "r.csv"))["price"]) == {1.1, 1234.5, 0.5}


@pytest.mark.parametrize(("seed", "suffix"), [(502, ".csv"), (503, ".tsv"), (504, ".parquet")])
def test_members_and_controls_keep_their_own_number_formats(owner, tmp_path, seed, suffix):
    frame = build_table(seed, 400, price=["1.50", "2.0"], size=["12345678901", "5"])
    members, controls = frame[:200], frame[200:].copy()
    controls.loc[399, "size"] = "0.5"
    reordered_controls = controls.iloc[:, ::-1].rename(columns=str.upper)
    path = tmp_path / f"controls{suffix}"
    if suffix == ".parquet":
        reordered_controls.astype({"PRICE": float, "SIZE": float}).to_parquet(path)
        controls = controls.replace({"1.50": "1.5", "2.0": "2", "12345678901": "1.2345678901e+10"})
    else:
        rows = format_lines(reordered_controls, "," if suffix == ".csv" else "\t")
        write_lines(path, rows if suffix == ".csv" else [row.replace(".", ",") for row in rows])
    original = write_lines(tmp_path / "members.csv", format_lines(members))
    dataset = owner.register(original, label="plan", controls=path)
    assert dataset.save_release(tmp_path / "r.csv").read_text() == original.read_text()
    all_rows = pd.read_csv(export_dataset(dataset, tmp_path / "all.csv"), dtype=str)[200:]
    assert (
        all_rows[["price", "size"]].to_numpy().tolist() == controls.iloc[:, -2:].to_numpy().tolist()
    )
    with pytest.raises(mefa.InvalidInputError, match="is an original"):
        dataset.save_release(path)


def test_number_formats_stay_with_their_rows_over_many_batches(owner, tmp_path):
    frame = build_table(505, 140_000, price=["0.50", "0.25", "1.0", "NA", "3", "7.00", "9.5"])
    rows = format_lines(frame.astype({"a": str, "b": str, "c": str}).assign(id=frame.index))
    dataset = owner.seal(write_lines(tmp_path / "in.csv", rows), label="plan")
    header, *released = dataset.save_release(tmp_path / "r.csv").read_text().splitlines(True)
    assert (header, len(released)) == (rows[0], 138_000)
    assert set(released) < set(rows)


def test_codes_that_look_like_numbers_are_classes_of_their_own(owner, tmp_path):
    frame = build_table(506, plan=["1.1", "1.10", "2.1"])
    dataset = owner.seal(write_lines(tmp_path / "in.csv", format_lines(frame)), label="plan")
    assert dataset.classes == ["1.1", "1.10", "2.1"]
    assert any("'plan': read as text, since '1.1', '1.10'" in note for note in dataset.notes)
    assert export_dataset(dataset, tmp_path / "all.csv").read_text() == "".join(format_lines(frame))


def test_a_workbooks_dates_are_released_without_a_time(owner, tmp_path):
    build_table(507, day=[datetime.date(2020, 1, 31)]).to_excel(tmp_path / "in.xlsx", index=False)
    release = owner.seal(tmp_path / "in.xlsx", label="plan").save_release(tmp_path / "r.csv")
    assert set(pd.read_csv(release)["day"]) == {"2020-01-31"}


@pytest.mark.parametrize(
    ("seed", "suffix"), [(508, ".csv"), (509, ".tsv.gz"), (510, ".xlsx"), (511, ".pq")]
)
def test_a_release_can_be_stored_again_with_the_same_values(server, tmp_path, seed, suffix):
    frame = build_table(
        seed,
        exact=[0.1 + 0.2, 1e-300, 1e22, math.inf, math.nan],
        long=[2**62 + 1, -5],
        flag=[True, False],
        code=["1.1", "1.10", "2.1"],
        tags=["a|b", "=1+1|", 'x|"y"', "<r>|</r>", "_x0041_|\x01", "tab\t|,", "two\n|lines"],
    )
    with server.create_tenant_client() as owner, server.create_tenant_client() as licensee:
        dataset = owner.seal(frame, label="plan")
        path = dataset.save_release(tmp_path / f"r{suffix}")
        again = export_dataset(licensee.seal(path, label="plan"), tmp_path / "again.parquet")
        pd.testing.assert_frame_equal(pd.read_parquet(again), dataset.release(), check_exact=True)


NOON = datetime.datetime(2020, 1, 31, 12)
DAY = datetime.date(2020, 1, 31)
# Each value is a column (one value and one null), and that value in CSV, JSON and Excel.
TYPES = {
    "single": (np.float32([0.1, "nan"]), "0.1", Decimal("0.1"), 0.1),
    "half": (np.float16([0.5, "nan"]), "0.5", Decimal("0.5"), 0.5),
    "fifteen": (pd.array([1 - 10**15, None]), "-" + "9" * 15, 1 - 10**15, 1 - 10**15),
    "sixteen": (pd.array([10**15, None]), str(10**15), 10**15, str(10**15)),
    "unsigned": (pd.array([2**64 - 1, None], "UInt64"), str(2**64 - 1), 2**64 - 1, str(2**64 - 1)),
    "money": ([Decimal("1.10"), None], "1.10", Decimal("1.10"), 1.1),
    "precise": (
        [Decimal(pi := "3.14159265358979323846"), None], pi, Decimal(pi), pi
    ),
    "category": (pd.Categorical(["a,b", None], ["=unused", "a,b"]), "a,b", "a,b", "a,b"),
    "link": (["https://example.org", None], *["https://example.org"] * 3),
    "bytes": ([b"abc", None], "abc", "abc", "abc"),
    "empty": ([None, None], "", None, None),
    "day": ([DAY, None], "2020-01-31", "2020-01-31", NOON.replace(hour=0)),
    "ancient": ([DAY.replace(year=1850), None], *["1850-01-31"] * 3),
    "clock": ([NOON.time(), None], *["12:00:00.000000"] * 3),
    "naive": (
        pd.array([NOON, None], "datetime64[ms]"),
        *("2020-01-31 12:00:00.000", "2020-01-31T12:00:00.000", NOON),
    ),
    "fine": (
        pd.array([fine := "2020-01-31 12:00:00.000000001", None], "datetime64[ns]"),
        *(fine, fine.replace(" ", "T"), fine),
    ),
    "zoned": (
        pd.array([NOON, None], "datetime64[ms]").tz_localize("Europe/Oslo"),
        *(zoned := "2020-01-31 12:00:00.000+0100", "2020-01-31T12:00:00.000+01:00", zoned),
    ),
    "wait": (pd.array([1_500, None], "timedelta64[ms]"), "1.500", Decimal("1.5"), 1.5),
}  # fmt: skip


def test_every_type_is_written_without_loss(owner, tmp_path, caplog):
    frame = build_table(512, **{name: case[0] for name, case in TYPES.items()})
    dataset = owner.seal(frame, label="plan", exclude=list(TYPES))
    text = pd.read_csv(export_dataset(dataset, tmp_path / "all.csv"), dtype=str, na_filter=False)
    assert pop_warnings(caplog)[1:] == ["'wait': durations are written as seconds."]
    records = read_json_rows(export_dataset(dataset, tmp_path / "all.jsonl"))
    cells = read_sheet_rows(export_dataset(dataset, tmp_path / "all.xlsx"))
    for name, (_, *expected) in TYPES.items():
        assert [text[name][0], records[0][name], cells[0][name].value] == expected, name
        assert [text[name][1], records[1][name], cells[1][name].value] == ["", None, None], name
    assert cells[0]["link"].hyperlink is None


@pytest.mark.parametrize(
    ("seed", "values", "suffixes", "cause"),
    [
        (513, [b"\xff"], [".csv", ".jsonl", ".xlsx"], "cannot be written as text"),
        (514, [pd.Period("2020-01", "M")], [".tsv", ".jsonl", ".xlsx"], "pandas periods"),
        (515, [-math.inf], [".jsonl"], "infinity"),
        (516, ["ok"] * 139 + ["\N{GRINNING FACE}" * 16_384], [".xlsx"], "32,767 characters"),
    ],
)
def test_values_that_a_format_cannot_represent_are_refused_without_a_delivery(
    owner, tmp_path, seed, values, suffixes, cause
):
    dataset = owner.seal(build_table(seed, odd=values), label="plan", exclude=["odd"])
    for suffix in suffixes:
        with pytest.raises(mefa.InvalidInputError, match=f"'odd' .*{cause}"):
            dataset.save_release(tmp_path / f"r{suffix}", recipient="acme")
    assert not [*dataset.deliveries, *owner.get_dataset(dataset).message.recipients]
    assert not list(tmp_path.iterdir())
    assert pd.read_parquet(dataset.save_release(tmp_path / "r.parquet"))["odd"][0] == values[0]


def test_more_rows_than_a_sheet_allows_are_refused_without_a_delivery(owner, tmp_path):
    frame = pd.DataFrame({"serial": np.arange(2**20) + 0.517, "odd": np.arange(2**20) % 2})
    dataset = owner.register(frame, label="odd")
    with pytest.raises(mefa.InvalidInputError, match="at most 1,048,575 records"):
        dataset.save_release(tmp_path / "r.xlsx", recipient="acme")
    assert not [*dataset.deliveries, *owner.get_dataset(dataset).message.recipients]
    owner.delete(dataset)


def test_an_index_is_written_only_if_named(owner, tmp_path, caplog):
    dataset = owner.seal(build_table(518).sample(frac=1, random_state=0), label="plan")
    names = ["a", "b", "c", "plan"]
    assert list(pd.read_csv(dataset.save_release(tmp_path / "r.csv"))) == names
    assert list(read_json_rows(dataset.save_release(tmp_path / "r.jsonl"))[0]) == names
    assert list(read_sheet_rows(dataset.save_release(tmp_path / "r.xlsx"))[0]) == names
    assert not pop_warnings(caplog)
    dataset.release()
    assert "its gaps show where records were withheld" in pop_warnings(caplog)[0]
    named = owner.seal(build_table(519).rename_axis("id"), label="plan")
    assert pd.read_csv(export_dataset(named, tmp_path / "all.csv"))["id"].tolist() == list(
        range(140)
    )


FORMULAS = {"sum": "=1+1", "plus": "+A1", "minus": "-2+3", "at": "@A1", "tab": "\tx", "cr": "\rx"}


@pytest.fixture(scope="module")
def formula_dataset(owner):
    columns = {name: ["fine", text] for name, text in FORMULAS.items()}
    frame = build_table(
        520, 300, harmless=["-", "-1.5", "+47", "a=b"], **columns, **{"=name": [1, 2]}
    )
    dataset = owner.seal(frame, label="plan")
    return dataset, owner.fingerprint(dataset, families=["tree"])


def test_formulas_cause_a_warning_and_are_never_altered(owner, formula_dataset, tmp_path, caplog):
    dataset, fingerprint = formula_dataset
    for write, safe_suffix in (
        (dataset.save_release, ".xlsx"),
        (lambda path: export_dataset(dataset, path), ".xlsx"),
        (lambda path: owner.write_queries(fingerprint, path), ".parquet"),
    ):
        (tmp_path / "out.csv").unlink(missing_ok=True)
        write(tmp_path / "out.csv")
        note = pop_warnings(caplog)[-1]
        assert note.startswith("'sum', 'plus', 'minus', 'at', 'tab', 'cr', '=name': a spreadsheet")
        assert f"A {safe_suffix} file" in note
        written = pd.read_csv(tmp_path / "out.csv")
        assert all(set(written[name]) == {"fine", text} for name, text in FORMULAS.items())
    rows = read_sheet_rows(dataset.save_release(tmp_path / "r.xlsx"))
    assert {(row["sum"].value, row["sum"].data_type) for row in rows} == {
        ("fine", "s"),
        ("=1+1", "s"),
    }
    assert not pop_warnings(caplog)


def test_a_name_lists_the_deliveries_of_all_its_versions(owner):
    rows = build_table(97, 300)
    owner.seal(rows[:200], name="monthly").release(recipient="acme")
    owner.seal(rows, name="monthly")
    [found] = json.loads(run_cli("deliveries", "monthly", "--json", env=owner.environment).stdout)
    assert (found["version"], found["recipient"]) == (1, "acme")


def test_the_command_line_prints_notes_and_lists_deliveries(owner, formula_dataset, tmp_path):
    def run_command(*arguments, **options):
        return run_cli(*arguments, env=owner.environment, cwd=tmp_path, **options)

    dataset, fingerprint = formula_dataset
    assert "as formulas" in run_command("queries", fingerprint.id, "q.csv").stderr
    process = run_command("release", dataset.id, "r.tsv", "--recipient", "Initech")
    assert (process.stdout, process.stderr.count("as formulas")) == ("r.tsv\n", 1)
    digest = hashlib.sha256((tmp_path / "r.tsv").read_bytes()).hexdigest()
    last = json.loads(run_command("deliveries", dataset.id, "--json").stdout)[-1]
    assert (last["recipient"], last["format"], last["sha256"]) == ("Initech", "tsv", digest)
    assert run_command("deliveries", dataset.id).stdout.split()[-1] == digest
    assert run_command("export", dataset.id, "all.csv", check=False).returncode == 1
    assert (
        run_command("export", dataset.id, "r.tsv", "--disclose-controls", check=False).returncode
        == 2
    )
    assert (
        "holds the controls"
        in run_command("export", dataset.id, "a.pq", "--disclose-controls").stderr
    )
    assert len(pd.read_parquet(tmp_path / "a.pq")) == 300


def test_no_write_replaces_an_original(owner, formula_dataset, tmp_path):
    other, fingerprint = formula_dataset
    audit = owner.audit(fingerprint, lambda rows: ["gold"] * len(rows), probes=False)
    original = write_lines(tmp_path / "customers.csv", format_lines(build_table(521)))
    dataset = owner.seal(original, label="plan")
    assert dataset.name == "customers.csv"
    moved = write_lines(tmp_path / "moved.csv", original.read_text())
    write_lines(original, format_lines(build_table(522)))  # edited after sealing
    (tmp_path / "link").symlink_to(tmp_path)
    before = original.read_bytes(), moved.read_bytes(), owner.list_audits(), other.deliveries
    for path in (original, moved, tmp_path / "link" / "customers.csv"):
        for write in (
            lambda path: dataset.save_release(path, recipient="acme"),
            lambda path: export_dataset(dataset, path),
            lambda path: owner.write_queries(fingerprint, path),
            lambda path: audit.save_evidence(path, disclose_controls=True),
            audit.save_report,
            other.save_release,
        ):
            with pytest.raises(mefa.InvalidInputError, match=f"is an original of {dataset.id}"):
                write(path)
    model = write_lines(tmp_path / fingerprint.files[-1], moved.read_text())
    for command in (["download", fingerprint.id, "."], ["evaluate", other.id, "--report", model]):
        process = run_cli(*command, env=owner.environment, cwd=tmp_path, check=False)
        assert "is an original" in process.stderr
    after = original.read_bytes(), moved.read_bytes(), owner.list_audits(), other.deliveries
    assert (after, model.read_bytes()) == (before, moved.read_bytes())
    assert not [*dataset.deliveries, *owner.get_dataset(dataset).message.recipients]
    assert not owner.get_dataset(other).message.exported_audits
    assert len(pd.read_csv(dataset.save_release(tmp_path / "r.csv"))) == 126


def test_an_auditor_can_overwrite_a_file(server, formula_dataset, tmp_path):
    with server.create_client(token=server.create_tenant_token("deliveries", "auditor")) as auditor:
        auditor.write_queries(formula_dataset[1].id, path := write_lines(tmp_path / "q.csv", "old"))
    assert "query_id" in pd.read_csv(path)


def test_a_release_is_not_written_into_a_source_image_directory(owner, tmp_path):
    for number, pixels in enumerate(np.random.default_rng(523).integers(0, 255, (120, 4, 4))):
        (directory := tmp_path / f"class{number % 2}").mkdir(exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{number}.png")
    dataset = owner.seal(tmp_path)
    assert dataset.name == tmp_path.name
    with pytest.raises(mefa.InvalidInputError, match="is an original"):
        dataset.save_release(directory / "r.npz")
    assert not (directory / "r.npz").exists()


def test_a_format_2_dataset_identifies_its_original_by_name(server, owner, tmp_path):
    dataset = owner.seal(frame := build_table(524), label="plan", name="old.csv")
    store = Store(StoreLocation(server.store, server.backends.get("MEFA_DATABASE", "")))
    with store.write("deliveries") as catalogue:
        stored = catalogue.get(datasets_pb2.Dataset, dataset.id)
        stored.ClearField("sources")
        stored.commitment_to_all_columns = stored.commitment
        catalogue.update(stored)
    store.close()
    dataset.save_release(dataset.save_release(tmp_path / "old.csv"))
    with pytest.raises(mefa.InvalidInputError, match="is an original"):
        dataset.save_release(write_lines(tmp_path / "old.csv", format_lines(frame)))


def test_an_export_needs_confirmation_and_is_not_a_delivery(owner, tmp_path):
    dataset = owner.seal(frame := build_table(525), label="plan")
    with pytest.raises(mefa.RefusedError, match="disclose_controls"):
        dataset.export(tmp_path / "all.parquet")
    assert not list(tmp_path.iterdir())
    pd.testing.assert_frame_equal(
        pd.read_parquet(export_dataset(dataset, tmp_path / "all.pq")), frame
    )
    assert dataset.deliveries == []
    x, y = make_arrays(140, 526)
    all_rows = np.load(export_dataset(owner.seal((x, y)), tmp_path / "all.npz"))
    assert (all_rows["x"].tolist(), all_rows["y"].tolist()) == (x.tolist(), y.tolist())


def test_each_delivery_is_recorded(owner, tmp_path, caplog):
    dataset = owner.seal(build_table(527), label="plan")
    start = datetime.datetime.now(datetime.UTC).replace(microsecond=0)
    files = [
        dataset.save_release(tmp_path / "plain.jsonl"),
        dataset.save_release(tmp_path / "first.csv.gz", recipient="acme"),
        dataset.save_release(tmp_path / "again.xlsx", recipient=" ACME"),
    ]
    assert not pop_warnings(caplog)
    other = dataset.release(recipient="Acme Inc.")
    assert "'Acme Inc.' is named nearly as 'acme'. They count as two" in pop_warnings(caplog)[0]
    found, count = dataset.deliveries, len(pd.read_csv(files[1]))
    assert [(each.recipient, each.format, each.records) for each in found] == [
        (None, "jsonl", 126),
        ("acme", "csv.gz", count),
        ("acme", "xlsx", count),
        ("Acme Inc.", "parquet", len(other)),
    ]
    digests = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
    assert [each.sha256 for each in found[:3]] == digests
    assert all(start <= each.time <= datetime.datetime.now(datetime.UTC) for each in found)
    owner.delete(dataset)
    assert dataset.deliveries == []


def test_no_write_replaces_another_recipients_copy(owner, tmp_path):
    dataset = owner.seal(make_customers(300, 70), label="plan", name="clients")
    fingerprint = owner.fingerprint(dataset, families=["tree"])
    expected = dataset.save_release(path := tmp_path / "acme.csv", recipient="acme").read_bytes()
    for write in (
        lambda: dataset.save_release(path, recipient="beta"),
        lambda: dataset.save_release(path),
        lambda: dataset.export(path, disclose_controls=True),
        lambda: owner.write_queries(fingerprint, path),
    ):
        with pytest.raises(mefa.InvalidInputError, match="is the copy for 'acme'"):
            write()
    assert path.read_bytes() == expected
    assert [delivery.recipient for delivery in dataset.deliveries] == ["acme"]


@pytest.mark.parametrize("name", ["clients", ""])
def test_a_release_replaces_only_the_same_recipients_earlier_copy(owner, tmp_path, caplog, name):
    table, path = make_customers(400, 71), tmp_path / "acme.csv"
    owner.seal(table[:300], name=name).save_release(path, recipient="acme")
    dataset = owner.seal(table, name=name)
    dataset.save_release(path, recipient="ACME ")
    assert len(pd.read_csv(path)) > 300
    assert "acme.csv existed, and was replaced" in caplog.text
    (other := tmp_path / "notes.csv").write_text("mine")
    for write in (dataset.save_release, partial(dataset.export, disclose_controls=True)):
        with pytest.raises(mefa.InvalidInputError, match="exists, and would be lost"):
            write(other)
    assert other.read_text() == "mine"
    for _ in range(2):  # rewriting identical contents is allowed
        dataset.export(tmp_path / "all.csv", disclose_controls=True)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["acme.csv", "all.csv", "notes.csv"]
