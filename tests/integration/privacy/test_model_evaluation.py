"""Evaluations of an existing model, and the limits that are checked against them."""

import json

import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression

import mefa
from tests.support.data import CLASSES, make_customers, make_spending, train_model
from tests.support.http_suspects import serve_http
from tests.support.job_preload import FAST_FAMILIES_ONLY
from tests.support.photo_data import build_photo_memorizer, make_photos, write_files
from tests.support.servers import Server, run_cli, wait_until

pytestmark = pytest.mark.slow

ALL_RECORDS = make_customers(900, 70).sample(frac=1, random_state=0)
MEMBERS, NON_MEMBERS = ALL_RECORDS[:600], ALL_RECORDS[600:]


@pytest.fixture(scope="module")
def forest():
    return train_model(MEMBERS)


@pytest.fixture(scope="module")
def model_owner(server):
    with server.create_tenant_client() as client:
        yield client


@pytest.fixture(scope="module")
def fast_server(tmp_path_factory):
    """A server whose evaluations train 4 reference families instead of all of them."""
    with Server(tmp_path_factory.mktemp("fast") / "store", prelude=FAST_FAMILIES_ONLY) as running:
        yield running


@pytest.fixture(scope="module")
def fast_owner(fast_server):
    with fast_server.create_tenant_client() as client:
        yield client


@pytest.fixture(scope="module")
def forest_evaluation(model_owner, forest):
    def train(x, y):
        return train_model(x.assign(plan=y))

    return model_owner.evaluate_model(
        forest, MEMBERS, NON_MEMBERS, label="plan", train=train, shadow_models=4
    )


def test_a_forest_leaks_severely_by_every_attack(forest_evaluation):
    frame = forest_evaluation.to_frame().set_index("attack")
    assert list(frame.index) == ["loss", "calibrated", "lira", "rmia"]
    assert frame["auc_low"].min() > 0.6
    assert frame.loc["calibrated", "auc"] > frame.loc["loss", "auc"] + 0.05
    assert set(frame["leakage"]) == {"severe"}
    assert forest_evaluation.advice.startswith("It leaks severely")
    assert frame["epsilon_lower_bound"].min() > 1
    assert set(forest_evaluation.class_frame().dropna(subset="auc")["class"]) == set(CLASSES)


def test_exposed_records_are_named_by_the_users_own_row_and_index(forest_evaluation):
    exposed = forest_evaluation.exposed_frame()
    assert len(exposed) == 20
    assert MEMBERS.index[exposed["row"]].tolist() == exposed["key"].tolist()
    assert MEMBERS["plan"].iloc[exposed["row"]].tolist() == exposed["class"].tolist()


def test_only_the_results_are_kept_and_the_records_get_no_roles(
    server, model_owner, forest_evaluation, tmp_path
):
    wait_until(lambda: not server.open_store().files.list_names(forest_evaluation.id))
    assert model_owner.list_datasets() == []
    assert (
        model_owner.get(forest_evaluation.id[:16])
        == forest_evaluation
        in model_owner.list_evaluations()
    )
    page = forest_evaluation.save_report(tmp_path / "report.html").read_text()
    assert '<p class="lead alarm">It leaks severely' in page
    assert "600 members and 300 non-members" in page


def test_limits_are_checked_against_the_strongest_attack(forest_evaluation):
    assert forest_evaluation.breaches(max_auc=0.99) == []
    assert "can show no ε past 3." in forest_evaluation.breaches(max_epsilon=8)[0]
    assert len(forest_evaluation.breaches(max_auc=0.7, max_epsilon=1)) == 2


@pytest.mark.long
def test_max_tpr_is_checked_with_600_non_members(fast_owner, forest):
    evaluation = fast_owner.evaluate_model(forest, MEMBERS, make_customers(600, 76), label="plan")
    strongest = evaluation.to_frame().sort_values("tpr_at_1_percent").iloc[-1]
    value, low, high = (strongest[f"tpr_at_1_percent{end}"] for end in ("", "_low", "_high"))
    assert 0.01 < low < value < high
    assert f"finds {value:.1%} (95% interval {low:.1%} to {high:.1%})" in evaluation.advice
    assert evaluation.class_frame()["tpr_at_1_percent"].notna().all()
    assert evaluation.breaches(max_tpr=0.9) == []
    [breach] = evaluation.breaches(max_tpr=0.05)
    assert breach.startswith(f"An attack finds {value:.3f} (95% interval")


def test_a_model_trained_on_neither_set_is_reported_at_chance_level(model_owner, innocent):
    evaluation = model_owner.evaluate_model(
        innocent, MEMBERS, NON_MEMBERS, label="plan", name="other"
    )
    frame = evaluation.to_frame()
    assert ((frame["auc_low"] < 0.5) & (frame["auc_high"] > 0.5)).all()
    assert "not evidence of protection" in evaluation.advice
    assert evaluation.exposed_frame().empty
    assert evaluation.breaches(max_auc=0.5, max_epsilon=1) == []
    assert "it needs at least 600" in evaluation.breaches(max_tpr=0.01)[0]
    model_owner.delete(evaluation)
    assert evaluation not in model_owner.list_evaluations()


def test_a_regressor_is_attacked_in_any_units_and_named_by_its_key(model_owner):
    frame = make_spending(700, 71).assign(id=[f"c{n}" for n in range(700)])
    model = train_model(
        frame[:400].drop(columns="id"), RandomForestRegressor(20, random_state=0), "spend"
    )
    evaluation = model_owner.evaluate_model(
        lambda rows: model.predict(rows) / 1_000,
        frame[:400],
        frame[400:],
        label="spend",
        key="id",
        max_records=600,
    )
    results, exposed = evaluation.to_frame(), evaluation.exposed_frame()
    assert results["auc"].min() > 0.62
    assert results["utility"].isna().all()
    assert b"calibrated" in evaluation.download("report.html")
    assert exposed["key"].tolist() == [f"c{row}" for row in exposed["row"]]
    assert len(evaluation.class_frame()) == 2 * 5
    assert "300 of 400 members" in " ".join(evaluation.notes)


@pytest.mark.parametrize("form", ["labels", "score"])
def test_labels_or_a_score_suffice_for_an_attack(fast_owner, form):
    members, non_members = (
        each.replace({"plan": {"silver": "gold"}}) for each in (MEMBERS, NON_MEMBERS)
    )
    model = train_model(members)
    predictors = {
        "labels": model.predict,
        "score": lambda rows: 800 - 500 * model.predict_proba(rows)[:, 1],
    }
    scale = {"scale": "monotone"} if form == "score" else {}
    evaluation = fast_owner.evaluate_model(
        predictors[form], members, non_members, label="plan", **scale
    )
    assert evaluation.to_frame()["auc"].max() > 0.62


def test_photos_are_named_by_their_paths(fast_owner, tmp_path):
    members, non_members = make_photos(80, 72), make_photos(80, 73)
    directories = write_files(tmp_path / "in", members), write_files(tmp_path / "out", non_members)
    evaluation = fast_owner.evaluate_model(
        build_photo_memorizer(members), *directories, probes=False
    )
    assert evaluation.to_frame()["auc"].max() > 0.7
    assert set(evaluation.exposed_frame()["key"]) <= set(members)


@pytest.mark.parametrize(
    ("non_members", "cause"),
    [
        (NON_MEMBERS.assign(visits=NON_MEMBERS["visits"] + 6), "drift"),
        (MEMBERS[:300], "both as members and as non-members"),
    ],
)
def test_sets_with_drift_or_overlap_are_refused_and_deleted(
    server, model_owner, forest, non_members, cause
):
    with pytest.raises(mefa.RefusedError, match=cause):
        model_owner.evaluate_model(forest, MEMBERS, non_members, label="plan")
    directory = model_owner.list_jobs()[-1].resource_id
    wait_until(lambda: not server.open_store().files.list_names(directory))


def test_a_model_with_the_wrong_class_order_is_refused(fast_owner, forest):
    with pytest.raises(mefa.RefusedError, match="class order"):
        fast_owner.evaluate_model(
            lambda rows: forest.predict_proba(rows)[:, [1, 2, 0]],
            MEMBERS,
            NON_MEMBERS,
            label="plan",
        )


def test_swapped_sets_are_refused(fast_owner, forest):
    with pytest.raises(mefa.RefusedError, match="not swapped"):
        fast_owner.evaluate_model(forest, NON_MEMBERS, MEMBERS, label="plan")


def test_train_must_use_its_data_and_not_reuse_the_evaluated_model(model_owner, forest, innocent):
    for train, cause in (
        (lambda x, y, epsilon: innocent, "ignore its data"),
        (forest.fit, "would refit"),
        (lambda x, y: forest.predict_proba, "returned the model under evaluation"),
    ):
        with pytest.raises(mefa.InvalidInputError, match=cause):
            model_owner.evaluate_model(forest, MEMBERS, NON_MEMBERS, label="plan", train=train)


def test_a_singleton_class_and_a_range_index_are_supported(model_owner):
    frame = make_customers(400, 74)
    frame.loc[399, "plan"] = "tin"
    evaluation = model_owner.evaluate_model(
        train_model(frame[200:]),
        frame[200:],
        frame[:200],
        label="plan",
        train=lambda x, y: train_model(x.assign(plan=y)),
        shadow_models=2,
    )
    exposed = evaluation.exposed_frame()
    assert exposed["key"].tolist() == [200 + row for row in exposed["row"]] != []


@pytest.mark.long
def test_a_local_store_contains_no_record_after_its_client_closes(forest, tmp_path):
    with mefa.Client.local(tmp_path / "store") as client:
        client.evaluate_model(forest, MEMBERS, NON_MEMBERS, label="plan", max_records=200)
    assert not [each for each in (tmp_path / "store/files").rglob("*") if each.is_file()]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"label": None}, "must name the label column"),
        ({"non_members": NON_MEMBERS[:20]}, "20 non-members; each needs"),
        ({"non_members": NON_MEMBERS.drop(columns="a")}, "non-members need the members' columns"),
        ({"key": "plan"}, "neither the label"),
        ({"task": "language"}, "classification or regression"),
        ({"seed": -1}, "`seed` cannot be"),
        ({"model": lambda rows: 1 / 0}, "ZeroDivisionError"),
        ({"model": lambda rows: np.where(rows[["a"] * 3] > 1, np.nan, 1 / 3)}, "gave no answer"),
    ],
)
def test_invalid_input_is_refused(model_owner, forest, changes, message):
    arguments = {"model": forest, "members": MEMBERS, "non_members": NON_MEMBERS, "label": "plan"}
    with pytest.raises(mefa.MefaError, match=message):
        model_owner.evaluate_model(**arguments | changes)


@pytest.mark.long
def test_the_cli_evaluates_files_and_sets_the_exit_code(fast_server, tmp_path):
    columns = [*"abcde", "plan"]
    MEMBERS[columns].to_csv(tmp_path / "train.csv", index=False, sep=";", decimal=",")
    NON_MEMBERS[columns[::-1]].to_parquet(tmp_path / "test.parquet")
    x = MEMBERS[columns[:-1]].to_numpy(np.float32)
    for name, model in (
        ("forest", RandomForestClassifier(20, random_state=0)),
        ("lr", LogisticRegression()),
    ):
        converted = to_onnx(model.fit(x, MEMBERS["plan"]), x[:1], options={"zipmap": False})
        (tmp_path / f"{name}.onnx").write_bytes(converted.SerializeToString())

    environment = {
        "MEFA_SERVER": fast_server.address,
        "MEFA_TOKEN": fast_server.create_tenant_token(),
    }

    def run_evaluation(model, *flags):
        arguments = [
            model,
            "train.csv",
            "test.parquet",
            "--label",
            "plan",
            "--max-auc",
            0.62,
            *flags,
        ]
        return run_cli("evaluate-model", *arguments, env=environment, cwd=tmp_path, check=False)

    failed, again = (run_evaluation("forest.onnx", "--json", "--seed", 3) for _ in range(2))
    assert failed.returncode == 13, failed.stderr
    first, second = json.loads(failed.stdout), json.loads(again.stdout)
    assert (first["passed"], len(first["breaches"])) == (False, 1)
    assert first["targets"] == second["targets"]
    passed = run_evaluation("lr.onnx", "--report", "lr.html")
    assert (passed.returncode, (tmp_path / "lr.html").exists()) == (0, True)
    assert "calibrated" in passed.stdout
    assert run_evaluation("lr.onnx", "--report", "train.csv").returncode == 2


def test_a_disproved_claim_fails_the_command_and_a_file_needs_no_store(tmp_path):
    ALL_RECORDS[[*"abc", "plan"]].to_csv(tmp_path / "all.csv", index=False)
    (tmp_path / "ours.py").write_text(
        "from sklearn.tree import ExtraTreeClassifier\n"
        "def train(x, y, epsilon):\n    return ExtraTreeClassifier().fit(x, y)\n"
    )
    flags = ["--label", "plan", "--train", "ours:train", "--epsilons", 0.5, "--seed", 0]
    process = run_cli("evaluate", "all.csv", "--from-file", *flags, cwd=tmp_path, check=False)
    assert process.returncode == 13, process.stderr
    assert "Failed: The claim of ε = 0.5 is disproved." in process.stdout
    assert not (tmp_path / "mefa-store").exists()


def test_a_model_that_declines_only_members_is_refused(model_owner, forest):
    declined = MEMBERS["a"][:29]

    def model(rows):
        return np.where(
            rows["a"].isin(declined).to_numpy()[:, None], np.nan, forest.predict_proba(rows)
        )

    with pytest.raises(mefa.InvalidInputError, match="itself tells them apart"):
        model_owner.evaluate_model(model, MEMBERS, NON_MEMBERS, label="plan")


def test_an_endpoint_is_not_sent_a_sealed_release(owner):
    release, requests = owner.seal(MEMBERS, label="plan", name="ours").release(), []
    with (
        serve_http(lambda *request: requests.append(request)) as url,
        pytest.raises(mefa.RefusedError, match=r"'ours'.*invalidate a later audit"),
    ):
        owner.evaluate_model(f"{url}/invocations", release, NON_MEMBERS, label="plan")
    assert not requests
