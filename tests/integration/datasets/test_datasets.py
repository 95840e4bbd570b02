"""Sealing and registering, through the server."""

import datetime
import io
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image
from sklearn.ensemble import RandomForestClassifier

import mefa
from mefa_server.models.inference import OnnxModel
from tests.support import raw
from tests.support.data import CLASSES, FAMILIES, make_customers, train_model

pytestmark = pytest.mark.slow


def test_sealing_withholds_ten_percent_by_default(dataset, customer_table):
    release = dataset.release()
    assert (len(release), dataset.controls, dataset.classes) == (2_700, 300, CLASSES)
    assert len(release.merge(customer_table)) == 2_700
    assert "only copies of the release, made from now on" in dataset.notes[0]


def test_sealing_withholds_at_most_two_thousand(owner):
    assert owner.seal(make_customers(25_000, 0), label="plan").controls == 2_000


def make_mixed_frame(count=400):
    rng = np.random.default_rng(0)
    is_missing = rng.random(count) < 0.2
    return pd.DataFrame(
        {
            "id": np.arange(count) + 2**60,
            "small": rng.normal(size=count).astype(np.float32),
            "gappy": np.where(is_missing, np.nan, rng.normal(size=count)),
            "nullable": pd.array(np.where(is_missing, None, rng.integers(9, size=count)), "Int64"),
            "flag": rng.random(count) < 0.5,
            "size": pd.Categorical(rng.choice(["s", "m"], count), ["s", "m", "l"], ordered=True),
            "stars": pd.Categorical(rng.integers(1, 4, count), [1, 2, 3, 4]),
            "city": pd.Series(rng.choice(["Łódź", "NA", "a,b"], count)).mask(is_missing),
            "when": pd.Timestamp("2020-01-01", tz="Europe/Oslo")
            + pd.to_timedelta(rng.integers(999, size=count), "D"),
            "day": [datetime.date(2020, 1, 1 + n % 28) for n in range(count)],
            "wait": pd.to_timedelta(rng.integers(99, size=count), "s"),
            "note": [f"free text {n}" for n in range(count)],
            "email": [f"{n}@example.org" for n in range(count)],
            "target": np.r_[[9.0], rng.choice([0.0, 1.0], count - 1)],
        },
        index=pd.Index(np.arange(count) * 3, name="key"),
    )


def test_a_frame_of_every_type_round_trips(owner):
    frame = make_mixed_frame()
    dataset = owner.seal(frame, label="target", exclude=["email"])
    release = dataset.release()
    pd.testing.assert_frame_equal(release, frame.loc[release.index])
    assert dataset.classes == [0.0, 1.0, 9.0]
    assert any("'id': taken for an identifier" in note for note in dataset.notes)
    assert "'note': modelled as text." in dataset.notes
    batches = []
    fingerprint = owner.fingerprint(dataset, families=FAMILIES)
    owner.audit(
        fingerprint, lambda rows: batches.append(rows) or [0] * len(rows), probes=False, alpha=1e-9
    )
    queries = pd.concat(batches).set_index("id")
    expected = frame.set_index("id").drop(columns=["email", "target"]).loc[queries.index]
    pd.testing.assert_frame_equal(queries, expected)


def test_an_index_of_consecutive_ids_is_kept(owner):
    frame = make_customers(200, 0).set_axis(pd.RangeIndex(1_000, 1_200, name="id"))
    release = owner.seal(frame, label="plan").release()
    pd.testing.assert_frame_equal(release, frame.loc[release.index])


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".csv.gz", ".parquet", ".xlsx"])
def test_every_file_format_gives_the_same_records(owner, tmp_path, suffix):
    frame, path = make_customers(150, 0), tmp_path / f"data{suffix}"
    writers = {".parquet": frame.to_parquet, ".xlsx": frame.to_excel}
    writers.get(suffix, frame.to_csv)(
        path, index=False, **({"sep": "\t"} if suffix == ".tsv" else {})
    )
    pd.testing.assert_frame_equal(owner.register(path, label="plan").release(), frame)


def test_a_release_keeps_codes_and_long_integers_exactly(owner, tmp_path):
    lines = ["zip,account,big,x,y"]
    lines += [
        f"{n:05},{'' if n == 7 else 2**62 + n},{10**24 + n},{n / 8},{n % 2}" for n in range(120)
    ]
    (tmp_path / "in.csv").write_text("\n".join(lines))
    dataset = owner.register(tmp_path / "in.csv", label="y")
    dataset.save_release(tmp_path / "out.csv")
    before, after = (
        pd.read_csv(tmp_path / name, dtype=str).iloc[:, :3] for name in ("in.csv", "out.csv")
    )
    pd.testing.assert_frame_equal(before, after)
    assert dataset.release()["account"][8] == 2**62 + 8


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda f: f, {"label": "churn"}, "'churn' is not among"),
        (lambda f: f.assign(plan="gold"), {"label": "plan"}, "1 distinct value"),
        (lambda f: f.head(30), {"label": "plan"}, "at least 100"),
        (lambda f: f.astype({"a": str}), {"label": "a"}, "2 to 1,000 classes"),
        (lambda f: f, {"label": "plan", "exclude": ["z"]}, "column to exclude"),
        (lambda f: f, {"label": "plan", "withhold": 10.0}, "For 10%, pass 0.1"),
        (lambda f: f, {"label": "plan", "withhold": 3}, "at least 10"),
        (lambda f: f.assign(a=[1, "x"] * 1_500), {"label": "plan"}, "one plain type"),
        (lambda f: (f[["a"]].to_numpy(), f["plan"][1:]), {}, "one label per record"),
        (lambda f: "no-such-file.csv", {"label": "plan"}, "Cannot read"),
        (lambda f: f.head(600).astype({"a": str}), {"label": "a"}, "stored as numbers"),
        (lambda f: (f[["a"]], f["plan"][::-1]), {}, "different orders"),
        (lambda f: f.assign(a=f["a"] * 1j), {"label": "plan"}, "astype"),
        (lambda f: f, {"label": ["plan"]}, "name or position"),
        (lambda f: f, {"label": "plan", "sep": ";"}, "Did you mean `separator`"),
        (lambda f: 7, {}, "data must be a path"),
    ],
)
def test_invalid_data_is_refused_and_stores_nothing(
    owner, customer_table, change, options, message
):
    before = len(owner.list_datasets())
    with pytest.raises(mefa.InvalidInputError, match=message):
        owner.seal(change(customer_table), **options)
    assert len(owner.list_datasets()) == before


@pytest.mark.parametrize(
    ("declared", "basis", "verdict"),
    [
        (True, mefa.Basis.DECLARED, mefa.Verdict.TRAINED),
        (False, mefa.Basis.UNDECLARED, mefa.Verdict.SUSPECTED),
    ],
)
def test_supplied_controls_convict_only_if_declared(owner, declared, basis, verdict):
    members = make_customers(1_000, 10)
    controls = make_customers(600, 11).iloc[:, ::-1].rename(columns=str.upper)
    dataset = owner.register(members, label="plan", controls=controls, random_split=declared)
    result = owner.audit(owner.fingerprint(dataset, families=FAMILIES), train_model(members))
    assert (result.basis, result.verdict) == (basis, verdict)


def drop_hard_records(members):
    model = train_model(make_customers(5_000, 12))
    ease = model.predict_proba(members)[
        np.arange(len(members)), np.searchsorted(CLASSES, members["plan"])
    ]
    return members[ease > np.quantile(ease, 0.04)]


@pytest.mark.parametrize(
    ("alter_sets", "cause"),
    [
        (lambda m, c: (m, c.assign(d=c["d"] + 0.5)), "drift"),
        (lambda m, c: (drop_hard_records(m), c), "cleaning"),
        (lambda m, c: (m, pd.concat([c, m.head(200)])), "overlap"),
        (
            lambda m, c: (m, c.assign(plan=c["plan"] + ".")),
            "'gold', 'silver' and the controls' 'basic.'",
        ),
        (lambda m, c: (m, c.drop(columns="e")), r"lack \['e'\]"),
    ],
)
def test_invalid_controls_are_refused_with_the_cause(owner, alter_sets, cause):
    before = len(owner.list_datasets())
    members, controls = alter_sets(make_customers(2_500, 13), make_customers(2_500, 14))
    with pytest.raises(mefa.MefaError, match=cause):
        owner.register(members, label="plan", controls=controls, random_split=True)
    assert len(owner.list_datasets()) == before


def test_reference_models_run_on_the_documented_encoding(fingerprint, customer_table):
    parts = []
    for column in json.loads(fingerprint.download("encoding.json"))["columns"]:
        values = customer_table[[column["name"]]].to_numpy()
        is_category = column["kind"] == "category"
        parts.append(
            values == column["categories"]
            if is_category
            else (values - np.array(column["centre"])) / column["scale"]
        )
    for family in FAMILIES:
        model = OnnxModel(fingerprint.download(f"reference_{family}.onnx"))
        assert (
            np.array(CLASSES)[model.predict(np.hstack(parts)).argmax(axis=1)]
            == customer_table["plan"]
        ).mean() > 0.65


def test_a_directory_of_images_is_fingerprinted_with_a_cnn(owner, tmp_path):
    rng = np.random.default_rng(0)
    for number in range(400):
        label = number % 2
        pixels = rng.integers(0, 200, (8, 8, 3)) + label * rng.integers(0, 40)
        (tmp_path / f"class{label}").mkdir(exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"class{label}" / f"{number}.png")
    dataset = owner.seal(tmp_path)
    fingerprint = owner.fingerprint(dataset, families=["cnn", "forest"])
    x, y = dataset.release()
    model = RandomForestClassifier(30).fit(x.reshape(len(x), -1), y)
    result = owner.audit(
        fingerprint, lambda rows: model.predict_proba(rows.reshape(len(rows), 192))
    )
    assert (x.shape[1:], x.dtype, result.verdict) == ((8, 8, 3), np.uint8, mefa.Verdict.TRAINED)
    assert "reference_cnn.onnx" in fingerprint.files


def test_a_pickled_array_is_refused(owner, tmp_path):
    buffer = io.BytesIO()
    np.savez(buffer, x=np.array([{"a": 1}] * 200), y=np.arange(200) % 2)
    (tmp_path / "objects.npz").write_bytes(buffer.getvalue())
    with pytest.raises(mefa.InvalidInputError, match="allow_pickle"):
        owner.seal(tmp_path / "objects.npz")


def test_a_release_does_not_name_the_controls_in_a_list_of_categories(owner, tmp_path):
    emails = [f"{n}@example.org" for n in range(300)]
    dataset = owner.seal(make_customers(300, 0).assign(email=pd.Categorical(emails)), label="plan")
    column = pd.read_parquet(dataset.save_release(tmp_path / "release.parquet"))["email"]
    assert len(column.astype("category").cat.categories) == 270


@pytest.mark.parametrize("kind", [None, object])
def test_controls_may_hold_ordered_categories(owner, kind):
    frame = make_customers(600, 15).astype(
        {"region": pd.CategoricalDtype(["south", "north", "east"], True)}
    )
    controls = frame[300:].astype({"region": kind}) if kind else frame[300:]
    release = owner.register(frame[:300], label="plan", controls=controls).release()
    pd.testing.assert_frame_equal(release, frame[:300])


def test_a_release_of_many_batches_lacks_only_the_controls(owner):
    frame = make_customers(140_000, 0).astype({"region": "category"}).rename_axis("id")
    release = owner.seal(frame, label="plan").release()
    assert len(release) == 138_000
    pd.testing.assert_frame_equal(release, frame[frame.index.isin(release.index)])


def test_an_extreme_timestamp_is_kept_or_refused_by_column_name(owner):
    frame = make_customers(300, 70).assign(seen=np.arange(300).astype("datetime64[s]"))
    far_future = frame.assign(
        seen=frame["seen"].where(frame.index % 2 == 0, np.datetime64("20000", "s"))
    )
    fingerprint = owner.fingerprint(owner.seal(far_future, label="plan"), families=["tree"])
    queries = raw.download_queries(owner, raw.open_audit(owner, fingerprint))
    assert "20000-01-01T00:00:00.000" in set(queries["seen"])
    assert owner.audit(fingerprint, lambda rows: ["gold"] * len(rows), probes=False).queries
    days = np.arange(300, dtype=np.int32) * 10**6
    for times in (
        pa.array(days * np.int64(86_400_000), pa.timestamp("ms")),
        pa.array(days).view(pa.date32()),
    ):
        with pytest.raises(mefa.InvalidInputError, match="'seen' has a time that is out of range"):
            owner.seal(pa.table(make_customers(300, 71)).append_column("seen", times))


@pytest.mark.parametrize("group_count", [20, 33, 99])
def test_a_registration_of_few_groups_is_checked(owner, group_count):
    table = make_customers(10 * group_count, group_count).assign(
        patient=lambda rows: rows.index // 10
    )
    members, controls = table[100:], table[:100]
    dataset = owner.register(members, label="plan", controls=controls, group="patient")
    assert (dataset.members, dataset.controls) == (len(members), 100)
