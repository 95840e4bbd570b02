"""Privacy evaluations through the server."""

import html
import json
import math

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression

import mefa
from mefa_server.models.inference import OnnxModel
from tests.support.data import FAMILIES, make_customers, make_spending, train_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def evaluation(client, dataset, fingerprint):
    return client.evaluate_privacy(
        dataset, epsilons=[8, 1], shadow_models=2, epochs=10, fingerprint=fingerprint
    )


def test_there_is_a_row_per_epsilon_and_attack(evaluation):
    frame = evaluation.to_frame()
    assert frame["epsilon"].unique().tolist() == [1, 8, math.inf]
    assert frame["attack"].tolist() == ["shadow", "loss", "lira", "rmia"] * 3
    assert frame["test_accuracy"].min() > 0.6
    private = frame[frame["epsilon"] < math.inf]
    assert (private["spent_epsilon"] <= private["epsilon"]).all()
    assert (private["auc"] < private["max_auc"]).all()
    assert len(evaluation.class_frame()) == 3 * len(frame)
    json.loads(evaluation.to_json(), parse_constant=pytest.fail)


def test_a_failed_attack_is_not_reported_as_protection(evaluation):
    for target in evaluation.message.targets:
        failed = not any(attack.beats_chance for attack in target.attacks)
        assert ("not evidence of protection" in target.finding) == failed
        assert bool(target.most_exposed) != failed


def test_thieves_with_each_defence_are_audited(evaluation):
    survival = evaluation.survival_frame().set_index("defence")
    assert {
        "none",
        "DP-SGD, ε=1",
        "Laplace input noise, 1",
        "top-1",
        "dropout 0.5",
        "L2, 0.001",
    } < set(survival.index)
    assert survival.loc["none", "accuracy_given_up"] == 0
    assert set(survival["verdict"]) <= {"TRAINED", "SUSPECTED", "NO_EVIDENCE"}


def test_an_undefended_thief_is_convicted(client):
    # Many irrelevant columns and noisy labels make the thief's network memorise its records.
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1_500, 60))
    dataset = client.seal((x, (x[:, :4] + rng.gumbel(size=(1_500, 4))).argmax(axis=1)))
    fingerprint = client.fingerprint(dataset, families=FAMILIES)
    evaluation = client.evaluate_privacy(
        dataset, epsilons=[], model="tree", attacks=["loss"], fingerprint=fingerprint
    )
    undefended = evaluation.survival_frame().set_index("defence").loc["none"]
    assert undefended["verdict"] == "TRAINED"
    assert undefended["queries"] <= 320  # typically 32 or 40, of about 600


def test_targets_and_the_report_can_be_downloaded(evaluation, tmp_path):
    model = OnnxModel(evaluation.download("target_8.onnx"))
    assert model.predict(np.eye(10)[:3] * 3).argmax(axis=1).tolist() == [0, 1, 2]
    page = evaluation.save_report(tmp_path / "report.html").read_text()
    assert page.count("data:image/svg+xml") == 5
    assert html.unescape(page).index(evaluation.advice) < page.index("<table")
    assert "http" not in page.replace("http-equiv", "")


def test_a_forest_leaks_and_its_exposed_records_are_rows_of_the_release(client, dataset):
    evaluation = client.evaluate_privacy(
        dataset, epsilons=[], model="forest", shadow_models=4, fingerprint=False
    )
    assert evaluation.to_frame().set_index("attack")["auc"].min() > 0.6
    assert evaluation.to_frame().set_index("attack").loc["lira", "auc"] > 0.75
    exposed = evaluation.exposed_frame()
    assert dataset.release()["plan"].iloc[exposed["row"]].tolist() == exposed["class"].tolist()


def test_a_fixed_noise_gives_checkpoints_of_one_run(client, dataset):
    options = {
        "noise": 4,
        "batch_size": 100,
        "epoch_limits": [1_000, 3],
        "attacks": ["loss"],
        "fingerprint": False,
    }
    frame = client.evaluate_privacy(
        dataset, epsilons=[0.5, 4], model="logistic", **options
    ).to_frame()
    assert frame["noise"].tolist()[:2] == [4, 4]
    assert 0.48 < frame["spent_epsilon"][0] <= 0.5
    assert frame["epochs"][0] > frame["epochs"][1] == pytest.approx(3, abs=0.1)


def test_custom_training_gets_no_control_and_a_disproved_claim_is_reported_first(
    client, dataset, tmp_path
):
    release, calls = dataset.release(), []

    def train(x, y, epsilon):
        calls.append((len(x), epsilon))
        assert x["a"].isin(release["a"]).all()
        return train_model(x.assign(plan=y), RandomForestClassifier(10, random_state=len(calls)))

    evaluation = client.evaluate_privacy(
        dataset, epsilons=[0.5, 20], train=train, shadow_models=2, fingerprint=False
    )
    assert {(2_430, epsilon) for epsilon in (0.5, 20, math.inf)} < set(calls)
    assert evaluation.advice.startswith("The claim of ε = 0.5 is false, with 95% confidence")
    assert evaluation.smallest_epsilon is None
    assert evaluation.to_frame().groupby("epsilon")["claim_disproved"].all().tolist() == [
        True,
        False,
        False,
    ]
    assert evaluation.breaches() == ["The claim of ε = 0.5 is disproved."]
    page = evaluation.save_report(tmp_path / "report.html").read_text()
    assert '<p class="lead alarm">The claim of ε = 0.5 is false' in page


LOSS_ATTACK_ONLY = {"attacks": ["loss"], "fingerprint": False, "seed": 0}


def train_linear_model(x, y, epsilon):
    return train_model(x.assign(plan=y), LogisticRegression(max_iter=1_000))


def test_a_training_that_ignores_epsilon_is_not_advised_though_it_leaks_little(client, dataset):
    evaluation = client.evaluate_privacy(
        dataset, epsilons=[4], train=train_linear_model, **LOSS_ATTACK_ONLY
    )
    assert evaluation.smallest_epsilon is None
    assert "answers exactly as the non-private one does" in evaluation.advice
    assert not evaluation.to_frame()["claim_disproved"].any()


@pytest.mark.parametrize("refits", [False, True])
def test_a_training_that_ignores_its_data_is_refused(client, dataset, guilty, refits):
    release = dataset.release()

    def train(x, y, epsilon):
        return train_model(release, RandomForestClassifier(12)) if refits else guilty

    with pytest.raises(mefa.InvalidInputError, match=r"ignore its data.*evaluate_model"):
        client.evaluate_privacy(dataset, epsilons=[], train=train, **LOSS_ATTACK_ONLY)


def test_a_constant_model_is_not_advised_for_its_accuracy(owner):
    frame = make_customers(3_000, 7)
    frame["plan"] = np.where(
        frame["a"] + np.random.default_rng(0).normal(0, 1.1, 3_000) > 2, "yes", "no"
    )

    def train(x, y, epsilon):
        return (
            train_linear_model(x, y, epsilon)
            if epsilon == math.inf
            else lambda rows: ["no"] * len(rows)
        )

    dataset = owner.register(frame, label="plan")
    evaluation = owner.evaluate_privacy(
        dataset, epsilons=[1], train=train, max_accuracy_loss=0.05, **LOSS_ATTACK_ONLY
    )
    private, non_private = evaluation.to_frame().to_dict("records")
    assert private["test_accuracy"] > non_private["test_accuracy"] - 0.05
    assert private["utility"] == private["constant_utility"] == 0.5
    assert evaluation.smallest_epsilon is None
    assert evaluation.breaches() == []
    assert "No ε is advised" in evaluation.breaches(max_auc=0.9)[0]


def test_the_smallest_useful_epsilon_is_advised_at_full_size_and_is_reproducible(
    owner, customer_table
):
    dataset = owner.register(customer_table, label="plan")
    first, again = (
        owner.evaluate_privacy(dataset, epsilons=[0.02, 4, 8], model="logistic", **LOSS_ATTACK_ONLY)
        for _ in range(2)
    )
    assert (first.smallest_epsilon, first.message.full_size) == (4, 2_700)
    assert first.to_frame().equals(again.to_frame())
    assert first.breaches(max_auc=0.6, max_tpr=0.05, max_epsilon=4) == []
    assert first.breaches(max_epsilon=2) == ["The advised ε is 4, above the limit of 2."]
    with pytest.raises(mefa.InvalidInputError, match=r"for 5%, give 0\.05"):
        first.breaches(max_tpr=5)


def test_regression_is_evaluated_with_networks_families_and_custom_training(owner):
    frame = make_spending(2_000, 8).assign(id=np.arange(2_000) + 5_000)
    dataset = owner.register(frame, label="spend", key="id")
    owner.fingerprint(dataset, families=["tree"])
    evaluation = owner.evaluate_privacy(dataset, epsilons=[8], shadow_models=2, seed=0)
    results = evaluation.to_frame()
    assert results["utility"].min() > 0.6
    assert results["test_accuracy"].isna().all()
    assert (results["constant_utility"] == 0).all()
    assert 100 < OnnxModel(evaluation.download("target_8.onnx")).predict(np.zeros((1, 10))) < 400
    assert b"R\xc2\xb2" in evaluation.download("report.html")
    forest = owner.evaluate_privacy(dataset, epsilons=[], model="forest", shadow_models=2, seed=0)
    assert forest.to_frame()["auc"].min() > 0.6
    exposed = forest.exposed_frame()
    assert dataset.release()["id"].iloc[exposed["row"]].tolist() == exposed["key"].tolist()
    own = owner.evaluate_privacy(
        dataset,
        epsilons=[],
        train=lambda x, y, _: train_model(x.assign(plan=y), LinearRegression()),
        **LOSS_ATTACK_ONLY,
    )
    assert 0.4 < own.to_frame()["utility"][0] < results["utility"].max()


@pytest.mark.parametrize("model", ["cnn", "paper_mnist", "paper_cifar10"])
def test_image_models_train_and_export(owner, model):
    rng, labels = np.random.default_rng(0), np.arange(400) % 2
    pixels = (
        rng.integers(0, 100, (400, 8, 8, 3))
        + 150 * labels[:, None, None, None] * np.eye(8)[..., None]
    ).astype(np.uint8)
    dataset, public = (
        owner.register((each, labels), new_records=True) for each in (pixels, pixels[::-1] + 1)
    )
    extra = {"public_dataset": public} if model == "paper_cifar10" else {}
    options = {
        "epochs": 2,
        "non_private_epochs": 30,
        "batch_size": 25,
        "attacks": ["loss"],
        **extra,
    }
    evaluation = owner.evaluate_privacy(dataset, model=model, epsilons=[8], **options)
    assert evaluation.to_frame()["test_accuracy"].iloc[-1] > 0.9
    assert OnnxModel(evaluation.download("target_8.onnx")).predict(np.ones((2, 192))).shape == (
        2,
        2,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilons": [0]}, "must be positive"),
        ({"delta": 1}, "`delta` must be in"),
        ({"batch_size": 100_000}, "larger than"),
        ({"epsilons": [0.01], "noise": 0.5}, "one step already spends"),
        ({"noise": 1, "epochs": 1}, "not both"),
        ({"model": "forest"}, "cannot be trained privately"),
        ({"model": "cnn"}, "needs images"),
        ({"model": "pretrained"}, "needs photos, images or free text"),
        ({"model": "forest", "epsilons": [], "clip": 1}, "no effect"),
        ({"shadow_models": 100_000}, "limits are"),
        ({"train": lambda x, y, epsilon: 1 / 0}, "ZeroDivisionError"),
    ],
)
def test_invalid_settings_are_refused(client, dataset, options, message):
    with pytest.raises(mefa.MefaError, match=message):
        client.evaluate_privacy(dataset, **options)
