"""Input formats and data frame libraries, from sealing to evidence."""

import gzip
from datetime import timedelta
from decimal import Decimal
from uuid import UUID

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from PIL import Image

import mefa
from tests.support.data import CLASSES, build_zip, make_arrays, make_customers
from tests.support.servers import run_cli

pytestmark = pytest.mark.slow


def sort_frame(frame):
    return frame.sort_values(["a", "b"], ignore_index=True).sort_index(axis=1)


def create_input_forms(frame, directory):
    lines = frame.to_json(orient="records", lines=True).encode()
    files = {
        "a.jsonl": lines,
        "a.json.gz": gzip.compress(lines),
        "lines.zip": build_zip({"a.ndjson": lines}),
        "text.zip": build_zip({"a.csv": frame.to_csv(index=False, sep=";", decimal=",")}),
        "parts.zip": build_zip(
            {"t/0.pq": frame[:70].to_parquet(), "t/1.pq": frame[70:].to_parquet()}
        ),
    }
    for name, contents in files.items():
        (directory / name).write_bytes(contents)
    polars = pl.from_pandas(frame).with_columns(pl.col("region").cast(pl.Categorical))
    (directory / "hive").mkdir()
    frame[:70].to_parquet(directory / "hive" / "000000_0")
    frame[70:].to_parquet(directory / "hive" / "rest.parquet.gzip")
    frame.to_feather(directory / "a.feather")
    polars.write_ipc(directory / "a.arrow")
    frame.to_parquet(directory / "pandas", partition_cols=["region", "active"])
    (directory / "pandas" / "_SUCCESS").touch()
    polars.write_parquet(directory / "polars", partition_by="plan")
    duckdb.from_df(frame).write_parquet(str(directory / "duckdb"), partition_by=["plan"])
    relation = duckdb.from_df(frame).select("* replace (a::decimal(12, 4) as a)")
    pair = polars.drop("plan"), polars["plan"]
    return [*sorted(directory.iterdir()), polars, relation, pa.table(frame).to_reader(50), pair]


def test_the_same_data_in_any_form_is_the_same_dataset(owner, tmp_path):
    frame = make_customers(200, 600)
    first = owner.seal(frame, label="plan", name="d")
    release = first.release()
    for data in create_input_forms(frame, tmp_path):
        assert owner.seal(data, label="plan", name="d").id == first.id, data
    assert owner.get_dataset("d").release().equals(release)


def test_each_form_releases_its_own_records(server, tmp_path):
    frame = make_customers(200, 601)
    for data in create_input_forms(frame, tmp_path):
        with server.create_tenant_client() as owner:
            release = owner.seal(data, label="plan").release().astype(frame.dtypes)
        kept = frame.merge(release[["a", "b"]])
        assert len(kept) == 180
        pd.testing.assert_frame_equal(sort_frame(release), sort_frame(kept), obj=str(data))


def add_pandas_types(frame):
    return frame.assign(
        band=pd.cut(frame["d"], [-2, -0.5, 0.5, 9]),
        span=pd.arrays.IntervalArray.from_arrays(frame["visits"], frame["visits"] + 2),
        price=[Decimal(f"{value:.2f}") for value in frame["e"]],
    )


def add_polars_types(frame):
    return pl.from_pandas(frame).with_columns(
        pl.col("region").cast(pl.Enum(["south", "north", "east"])),
        pl.col("plan").cast(pl.Categorical),
        pl.col("e").cast(pl.Decimal(10, 4)),
        word=pl.when(pl.col("active")).then(pl.col("region") + " and a long way beyond"),
        kind=pl.col("region").str.to_uppercase().cast(pl.Categorical),
        wait=pl.duration(minutes="visits"),
    )


def add_sql_types(frame):
    return duckdb.from_df(frame).select("""
        * replace (e::decimal(8, 4) as e, region::enum('south', 'north', 'east') as region),
        visits::hugeint as total, to_hours(visits) + interval 1 day as wait,
        make_timestamp(visits * 1000000)::timestamp_s as seen
    """)


@pytest.mark.parametrize("add_types", [add_pandas_types, add_polars_types, add_sql_types])
def test_a_column_keeps_its_type_from_release_to_evidence(owner, tmp_path, add_types):
    dataset = owner.seal(add_types(make_customers(300, 602)), label="plan")
    release, batches = dataset.release(), []
    for suffix in ("csv", "jsonl", "xlsx", "parquet"):
        assert dataset.save_release(tmp_path / f"release.{suffix}").stat().st_size
    fingerprint = owner.fingerprint(dataset, families=["tree", "lr_l2"])

    def suspect(rows):
        batches.append(rows)
        scores = np.exp(rows[["a", "b", "c"]].to_numpy())
        return scores / scores.sum(axis=1, keepdims=True)

    audit = owner.audit(fingerprint, suspect, probes=False, max_queries=100)
    queries = pd.concat(batches)
    assert queries.dtypes.equals(release.drop(columns="plan").dtypes)
    for name in queries:  # the other values occur only in controls
        assert queries[name].isin(release[name]).mean() > 0.3, name
    bundle = audit.save_evidence(tmp_path / "evidence.zip", disclose_controls=True)
    assert dataset.commitment in run_cli("verify", bundle).stdout

    for name in ("q.csv", "q.parquet"):
        owner.write_queries(fingerprint, tmp_path / name)
    files = pd.read_csv(tmp_path / "q.csv"), pd.read_parquet(tmp_path / "q.parquet")
    assert [list(each.columns[1:]) for each in files] == [list(queries.columns)] * 2


@pytest.mark.parametrize(
    "breaks",
    [
        [0, 15, 20, 99],
        [0, 15.5, 20.25, np.inf],
        pd.to_datetime([0, 15, 20, 99], unit="D", utc=True),
    ],
)
def test_intervals_round_trip_and_match_their_text(owner, tmp_path, breaks):
    frame = make_customers(150, 603)
    ranges = pd.IntervalIndex.from_breaks(breaks, closed="left")
    band = pd.Categorical.from_codes(frame["visits"] % 4 - 1, ranges, ordered=True)
    frame = frame.assign(band=band, span=ranges[frame["visits"] % 3])
    dataset = owner.seal(frame, label="plan", name="d")
    release = dataset.release()
    pd.testing.assert_frame_equal(sort_frame(release), sort_frame(frame.merge(release[["a", "b"]])))
    frame.to_csv(tmp_path / "a.csv", index=False)
    assert owner.seal(tmp_path / "a.csv", name="d").id == dataset.id


def test_intervals_and_uuids_are_read_from_files(owner, tmp_path):
    frame = make_customers(150, 604)
    frame["span"] = pd.arrays.IntervalArray.from_breaks(np.arange(151.0))
    frame.loc[::7, "span"] = np.nan
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_feather(tmp_path / "a.feather")
    dataset = owner.seal(tmp_path / "a.parquet", name="d")
    release = dataset.release()
    pd.testing.assert_frame_equal(sort_frame(release), sort_frame(frame.merge(release[["a", "b"]])))
    assert {owner.seal(data, name="d").id for data in (frame, tmp_path / "a.feather")} == {
        dataset.id
    }

    query = "select uuid() id, to_days(n::int) + interval 90 second wait, n from range(150) t(n)"
    duckdb.sql(query).write_parquet(str(tmp_path / "sql.parquet"))
    row = owner.seal(tmp_path / "sql.parquet", key="id").release().iloc[5]
    assert (row["wait"], UUID(row["id"]).version) == (timedelta(int(row["n"]), 90), 4)


def test_long_decimal_ids_stay_distinct(owner):
    frame = make_customers(150, 605).assign(id=10**18 + np.arange(150))
    first = owner.seal(
        frame.assign(id=list(map(Decimal, frame["id"].tolist()))), key="id", name="d"
    )
    assert (first.members, first.controls) == (135, 15)
    assert owner.seal(frame.assign(a=0.5), name="d").kept == 150


@pytest.mark.parametrize("kind", ["enum", "categorical"])
def test_no_list_of_polars_categories_names_a_control(owner, tmp_path, kind):
    names = [f"person {n:03}" for n in range(300)]
    column = pl.Series(names, dtype=pl.Enum(names) if kind == "enum" else pl.Categorical)
    frame = pl.from_pandas(make_customers(300, 606)).with_columns(name=column)
    frame = frame.with_columns(pl.col("region").cast(pl.Categorical))
    path = owner.seal(frame, label="plan").save_release(tmp_path / "r.parquet")
    release = pl.read_parquet(path)
    assert (release["name"].dtype, len(release)) == (pl.String, 270)
    assert list(pd.read_parquet(path)["region"].cat.categories) == ["east", "north", "south"]


def test_an_error_in_the_controls_names_their_file(client, tmp_path):
    (tmp_path / "controls.jsonl").write_text("{]\n{}")
    with pytest.raises(mefa.InvalidInputError, match=r"controls\.jsonl: Line 1"):
        client.register(
            pl.from_pandas(make_customers(150, 607)), controls=tmp_path / "controls.jsonl"
        )


def test_tensors_are_read_as_arrays(owner):
    x, y = make_arrays(150, 608)
    x, y = torch.tensor(x).bfloat16(), torch.tensor(np.searchsorted(CLASSES, y))
    first = owner.seal((x.float().numpy(), y.numpy()))
    with_gradient = x.float().requires_grad_()
    forms = [
        (x, y),
        (with_gradient, y[:, None]),
        (list(with_gradient), list(y)),
        (x.float().to_sparse(), y),
    ]
    for data in [*forms, torch.utils.data.TensorDataset(x, y)]:
        assert owner.seal(data).id == first.id


X = np.arange(240.0).reshape(120, 2)


@pytest.mark.parametrize(
    ("data", "label", "message"),
    [
        ((X, np.ones((120, 3))), None, "3 labels.*Multi-label"),
        ((X, [[0], [0, 1]] * 60), None, "Multi-label"),
        ((pd.DataFrame(X), pd.Series([{0}, {0, 1}] * 60)), None, "Multi-label"),
        ((X, np.eye(2)[[0, 1] * 60]), None, "one-hot.*argmax"),
        (pd.DataFrame({"a": 1, "y": [[0], [0, 1]] * 60}), "y", "'y' holds lists.*Multi-label"),
        (pd.DataFrame({"a": 1, "y": [0, 1] * 60}), ["a", "y"], "2 columns.*Multi-label"),
        (pd.DataFrame({"a": 1, "z": [1j] * 120}), None, "Column 'z'"),
        (pd.DataFrame({"a": 1, "z": [10**30] * 120}), None, "Column 'z'"),
        (pl.DataFrame({"a": 1, "z": pl.Series([1] * 120, dtype=pl.Int128)}), None, "column 'z'"),
        (pl.DataFrame({"a": 1, "z": [{"b": 1}] * 120}), None, "'z' holds lists or structures"),
        (pl.LazyFrame({"a": [1]}), None, "collect"),
        (pl.Series([1]), None, "got Series"),
        (torch.ones(3, 2), None, "pair, got Tensor"),
    ],
    ids=range(13),
)
def test_unsupported_data_is_refused_with_the_cause(client, data, label, message):
    with pytest.raises(mefa.InvalidInputError, match=message):
        client.seal(data, label=label)


@pytest.mark.parametrize(
    ("columns", "message"),
    [("interval 1 month z", "'z' holds intervals with months"), ("1 n", "Several columns")],
)
def test_unsupported_sql_columns_are_refused_with_the_cause(client, columns, message):
    with pytest.raises(mefa.InvalidInputError, match=message):
        client.seal(duckdb.sql(f"select n, {columns} from range(120) t(n)"))


def test_a_parquet_directory_is_sealed_by_the_cli_and_never_overwritten(tmp_path):
    make_customers(150, 609).to_parquet(tmp_path / "table", partition_cols=["region"])
    store, release = tmp_path / "store", tmp_path / "shared.jsonl"
    run_cli("seal", tmp_path / "table", "--label", "plan", "--release", release, "--store", store)
    assert len(pd.read_json(release, lines=True)) == 135
    part = next((tmp_path / "table").rglob("*.parquet"))
    with mefa.Client.local(store) as client, pytest.raises(mefa.MefaError, match="an original"):
        client.get_dataset("table").save_release(part)


def test_images_in_train_and_test_directories_have_their_classes(owner, tmp_path):
    pixels = np.random.default_rng(610).integers(0, 255, (120, 4, 4), np.uint8)
    for number, image in enumerate(pixels):
        directory = tmp_path / ("train", "Test", "val")[number % 3] / ("cat", "dog")[number % 2]
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / f"{number}.png")
    pd.DataFrame({"file": ["0.png"]}).to_parquet(tmp_path / "metadata.parquet")
    assert owner.seal(tmp_path).classes == ["cat", "dog"]
    Image.fromarray(pixels[0]).save(tmp_path / "Test" / "unlabelled.png")
    with pytest.raises(
        mefa.InvalidInputError, match=r"unlabelled\.png is not in a class directory"
    ):
        owner.seal(tmp_path)
