"""MeFA as Liu et al. (2022) published it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mefa.v1 import fingerprints_pb2 as pb
from mefa.v1.authentication_pb2 import Audit
from mefa.v1.datasets_pb2 import BASIS_PAPER_METHOD, Basis, Dataset, Schema
from mefa_server.errors import require_valid_input
from mefa_server.methods.base import (
    FingerprintArtifacts,
    MemberSubsetMethod,
    MemberSubsetTest,
)
from mefa_server.models.families import LazyTrainer
from mefa_server.models.inference import OnnxModel
from mefa_server.stats.arrays import Floats, Ints
from mefa_server.stats.looks import TestResult
from mefa_server.storage.store import Store

# The paper's own sizes.
MAX_TARGET_RECORDS = 10_000
SETTINGS_PER_FAMILY = 10

_STEP_ORDER = (5, 0, 9, 2, 7, 4, 1, 8, 3, 6)  # Ordered so that any prefix spans the range.

_WIDE_INPUT_SIZE = 200  # Between the input sizes of Adult and MNIST.


class PaperMethod(MemberSubsetMethod):
    number = pb.METHOD_PAPER
    own_options = frozenset(
        {"external", "external_dataset_id", "settings_per_family", "threshold_rule"}
    )

    def list_families(self, schema: Schema) -> Sequence[str]:
        return PAPER_FAMILIES

    def prepare_request(
        self,
        store: Store,
        tenant: str,
        request: pb.GenerateFingerprintRequest,
        dataset: Dataset,
        schema: Schema,
    ) -> None:
        require_valid_input(
            request.settings_per_family <= SETTINGS_PER_FAMILY,
            f"`settings_per_family` must be at most {SETTINGS_PER_FAMILY}, got "
            f"{request.settings_per_family}.",
        )
        if external_id := request.external_dataset_id:
            require_valid_input(
                not request.external,
                "`external` must be either a dataset or a synthesis strategy, not both.",
            )
            require_valid_input(
                external_id != dataset.id,
                "`external` must be other data than the fingerprint's dataset.",
            )
            store.get(tenant, Dataset, external_id)
        elif not request.external:
            has_enough_controls = dataset.controls >= min(dataset.members, MAX_TARGET_RECORDS) / 2
            request.external = (
                pb.EXTERNAL_DATA_CONTROLS if has_enough_controls else pb.EXTERNAL_DATA_NOISE
            )
        require_valid_input(
            request.external != pb.EXTERNAL_DATA_CONTROLS or dataset.controls,
            "The dataset has no controls to serve as external data.",
        )

    def get_basis(
        self, dataset_basis: Basis.ValueType, fingerprint: pb.Fingerprint
    ) -> Basis.ValueType:
        return BASIS_PAPER_METHOD

    def create_test(self, artifacts: FingerprintArtifacts) -> PaperTest:
        [authenticator] = artifacts.load_authenticators()
        return PaperTest(
            plan=artifacts.create_plan(artifacts.arrays.order),
            is_scored=artifacts.arrays.is_scored,
            labels=artifacts.pool_metadata.labels,
            authenticator=authenticator,
            threshold=artifacts.fingerprint.threshold,
        )

    def explain_result(self, audit: Audit, fingerprint: pb.Fingerprint) -> str:
        return (
            f"The inference score, {audit.result.inference_score:.3f}, is above the paper's "
            f"threshold, {fingerprint.threshold:.3f}. That measures confidence, which "
            "an innocent model can have too, so the chance of error has no bound."
        )


@dataclass(frozen=True)
class _MembershipScores:
    is_member: Floats  # The authentication model's probability.


@dataclass(frozen=True, kw_only=True)
class PaperTest(MemberSubsetTest[_MembershipScores]):
    """Compares the authentication model's mean output with a threshold, as in Liu et al. (2022)."""

    authenticator: OnnxModel
    threshold: float

    def score_answers(self, records: Ints, answers: Floats, labels_only: bool) -> _MembershipScores:
        return _MembershipScores(self.authenticator.predict(answers)[:, 1])

    def run_test(self, size: int, queries: Ints, scores: _MembershipScores) -> TestResult:
        is_above = float(scores.is_member.mean()) > self.threshold
        return TestResult.without_comparison(scores.is_member, is_suspicious=is_above)


def _get_c(step: int) -> float:
    """Return an inverse regularisation strength from 0.1 to 10, evenly spaced on a log scale."""
    return float(10 ** (step / 4.5 - 1))


def _create_dnn_trainer(step: int, input_size: int) -> LazyTrainer:
    # The paper's layer sizes for Adult and for MNIST.
    hidden = (150, 32) if input_size < _WIDE_INPUT_SIZE else (500, 150)
    return LazyTrainer(
        "networks.train_dense",
        hidden=hidden,
        epochs=10 + 2 * step,
        batch_size=128,
        learning_rate=1e-3,
        min_steps=300,
    )


# There are ten settings (steps) for each of the paper's seven families, since the paper does not
# list its own. Each factory takes a step and an input size. Slowest first, as in `FAMILIES`.
_TRAINER_FACTORIES: dict[str, Callable[[int, int], LazyTrainer]] = {
    "xgboost": lambda step, _: LazyTrainer(
        "estimators.train_boosting",
        rounds=30 + 5 * step, max_depth=4 + step // 3, learning_rate=0.3
    ),
    "dnn": _create_dnn_trainer,
    "forest": lambda step, _: LazyTrainer("estimators.train_forest", tree_count=20 + 9 * step),
    "lr_l2": lambda step, _: LazyTrainer("estimators.train_logistic", c=_get_c(step)),
    "lr_l1": lambda step, _: LazyTrainer(
        "networks.train_dense",
        hidden=(), epochs=40, batch_size=512, learning_rate=0.05, l1=1 / _get_c(step),
        final_rate_ratio=0, min_steps=300,
    ),
    "svm": lambda step, _: LazyTrainer("instance_based.train_kernel_svm", c=3 * _get_c(step)),
    "tree": lambda step, _: LazyTrainer("estimators.train_tree", max_depth=12 + 2 * step),
}  # fmt: skip

PAPER_FAMILIES = tuple(_TRAINER_FACTORIES)


def create_paper_trainers(family: str, setting_count: int, input_size: int) -> list[LazyTrainer]:
    """Return `setting_count` trainers of `family` for records with `input_size` features."""
    return [_TRAINER_FACTORIES[family](step, input_size) for step in _STEP_ORDER[:setting_count]]
