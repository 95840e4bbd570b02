"""Defines the result of a privacy evaluation, and checks it against limits."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mefa._common.claims import (
    GATE_FPR,
    explain_unmeasurable_fpr,
    format_estimate,
    get_advice,
    get_leakage_name,
    is_disproved,
)
from mefa._io.files import FilePath, save_file
from mefa._resources.audit import Verdict
from mefa._resources.base import Resource, Summary, SummaryField, get_optional_field
from mefa._resources.protected_files import check_output_paths
from mefa.errors import InvalidInputError
from mefa.v1 import evaluation_pb2 as pb

if TYPE_CHECKING:
    import pandas as pd

# These are the scores of an attack that labels every record a member, when half are members.
_BASELINES = {"baseline_accuracy": 0.5, "baseline_f1": 2 / 3}
_ATTACK_FIELD_BY_COLUMN = {
    "attack_accuracy": "accuracy",
    "f1": "f1",
    "auc": "auc",
    "tpr_at_1_percent": "tpr_at_1_percent",
    "tpr_at_tenth_percent": "tpr_at_tenth_percent",
}
_TRAILING_ESTIMATE_COLUMNS = ("utility", "attacked_train_accuracy", "attacked_test_accuracy")
_LIMIT_RANGES = {
    "max_auc": (0.5, 1, "in [0.5, 1], where 0.5 is random guessing"),
    "max_tpr": (0.01, 1, "a fraction in [0.01, 1] (for 5%, give 0.05)"),
    "max_epsilon": (0, math.inf, "a non-negative number"),
}


@dataclass(frozen=True)
class EvaluationLimits:
    """The thresholds of `Evaluation.breaches`, validated on construction. None disables one."""

    max_auc: float | None = None
    max_tpr: float | None = None
    max_epsilon: float | None = None

    def __post_init__(self) -> None:
        for name, (minimum, maximum, expected) in _LIMIT_RANGES.items():
            value = getattr(self, name)
            if value is not None and not (
                isinstance(value, Real) and minimum <= float(value) <= maximum
            ):
                raise InvalidInputError(f"`{name}` must be {expected}, got {value!r}.")


def find_breaches(evaluation: pb.Evaluation, limits: EvaluationLimits) -> list[str]:
    """Return a sentence for each of `limits` that `evaluation` exceeds, or each disproved claim."""
    *private_targets, selected = evaluation.targets
    if disproved := [each.epsilon for each in private_targets if is_disproved(each)]:
        return [f"The claim of ε = {each:g} is disproved." for each in disproved]
    if private_targets and not evaluation.smallest_epsilon:
        return (
            []
            if limits == EvaluationLimits()
            else ["No ε is advised, so no model can meet the limits."]
        )
    selected = next(
        (target for target in private_targets if target.epsilon == evaluation.smallest_epsilon),
        selected,
    )
    attacks = [each for each in selected.attacks if each.beats_chance]
    auc = _select_highest(each.auc for each in attacks)
    tpr = _select_highest(each.tpr_at_1_percent for each in attacks)
    unmeasurable_reason = explain_unmeasurable_fpr(evaluation, GATE_FPR)
    if private_targets:
        epsilon, epsilon_text = selected.epsilon, f"The advised ε is {selected.epsilon:g},"
    elif evaluation.dataset_id:
        epsilon, epsilon_text = math.inf, "The model has no privacy, so its ε is infinite,"
    else:
        epsilon = selected.epsilon_lower_bound
        epsilon_text = f"The model's ε is at least {epsilon:.2f},"
        if (limits.max_epsilon or 0) >= (max_bound := selected.highest_lower_bound):
            # No lower bound can exceed this limit, so it would pass even a fully memorised model.
            epsilon = math.inf
            epsilon_text = (
                f"These records can show no ε past {max_bound:.2f}, so the model's could be"
            )
    checks = (
        (auc.value, limits.max_auc, f"An attack has an AUC of {format_estimate(auc, '.3f')},"),
        (
            tpr.value,
            None if unmeasurable_reason else limits.max_tpr,
            f"An attack finds {format_estimate(tpr, '.3f')} of the members at 1% false positives,",
        ),
        (epsilon, limits.max_epsilon, epsilon_text),
    )
    breaches = [
        f"{text} above the limit of {limit:g}."
        for value, limit, text in checks
        if limit is not None and value > limit
    ]
    if unmeasurable_reason and limits.max_tpr is not None:
        breaches.append(f"`max_tpr` of {limits.max_tpr:g} cannot be checked. {unmeasurable_reason}")
    return breaches


def _select_highest(estimates: Iterable[pb.Estimate]) -> pb.Estimate:
    return max(estimates, key=lambda estimate: estimate.value, default=pb.Estimate())


class Evaluation(Resource[pb.Evaluation]):
    """The utility and leakage at each ε, or the leakage of one existing model.

    In its frames, epsilon is infinite for a model that claims none. `message` has every field.
    """

    _repr_fields = ("id", "smallest_epsilon", "advice", "notes")

    @property
    def smallest_epsilon(self) -> float | None:
        """The smallest ε tried that can be advised, if any can. `advice` gives the reasons."""
        value: float | None = get_optional_field(self.message, "smallest_epsilon")
        return None if any(map(is_disproved, self.message.targets)) else value

    @property
    def advice(self) -> str:
        """The conclusion, in plain words. A claim that was disproved comes first."""
        return get_advice(self.message)

    @property
    def notes(self) -> list[str]:
        """Notes on how to interpret the results."""
        return list(self.message.notes)

    @property
    def files(self) -> list[str]:
        """The names that `download` takes: the report, and any ONNX targets with their encoding."""
        return list(self.message.files)

    def to_frame(self) -> "pd.DataFrame":
        """Tabulate each model's quality, and how each attack did on it.

        Returns:
            A row per (epsilon, attack). Columns ending in _low and _high are 95% intervals, and
            those starting with max_ are the most that (ε, δ) allows any attack. A TPR and its
            interval are NaN if the non-members are too few for its FPR; `notes` says how many
            are needed.
        """
        rows = []
        for target in self.message.targets:
            for attack in target.attacks:
                estimates = {
                    name: get_optional_field(target, name)
                    for name in ("train_accuracy", "test_accuracy")
                }
                estimates |= {
                    name: get_optional_field(attack, field)
                    for name, field in _ATTACK_FIELD_BY_COLUMN.items()
                }
                estimates |= {
                    name: get_optional_field(target, name) for name in _TRAILING_ESTIMATE_COLUMNS
                }
                row = _get_epsilon_column(target) | {"attack": attack.name}
                row |= {
                    name: getattr(entry, "value", math.nan) for name, entry in estimates.items()
                }
                row |= {
                    "constant_utility": get_optional_field(self.message, "constant_utility"),
                    "leakage": get_leakage_name(target.leakage) if target.leakage else None,
                    "claim_disproved": is_disproved(target),
                }
                for name in ("beats_chance", "class_mean_accuracy", "class_mean_f1"):
                    row[name] = getattr(attack, name)
                row |= _BASELINES
                for name in (
                    "test_auc",
                    "spent_epsilon",
                    "epsilon_lower_bound",
                    "highest_lower_bound",
                    "noise",
                    "epochs",
                ):
                    row[name] = get_optional_field(target, name)
                for field in pb.Ceiling.DESCRIPTOR.fields_by_name:
                    row[f"max_{field}"] = getattr(target.ceiling, field) if target.epsilon else 1.0
                for name, estimate in estimates.items():
                    row |= {
                        f"{name}_{bound}": getattr(estimate, bound, math.nan)
                        for bound in ("low", "high")
                    }
                rows.append(row | {"finding": target.finding})
        return _create_frame(rows)

    def class_frame(self) -> "pd.DataFrame":
        """Tabulate how each attack did within each class, or each fifth of a quantity.

        Returns:
            A row per (epsilon, attack, class). `tpr_at_1_percent` is None where `to_frame` has NaN.
        """
        return _create_frame(
            [
                _get_epsilon_column(target)
                | {
                    "attack": attack.name,
                    "class": class_result.name,
                    "records": class_result.records,
                    "attack_accuracy": class_result.accuracy,
                    "f1": class_result.f1,
                    "auc": get_optional_field(class_result, "auc"),
                    "tpr_at_1_percent": get_optional_field(class_result, "tpr_at_1_percent"),
                }
                for target in self.message.targets
                for attack in target.attacks
                for class_result in attack.classes
            ]
        )

    def exposed_frame(self) -> "pd.DataFrame":
        """List the members that the strongest attack ranked highest, where one beat chance.

        Returns:
            A row per (epsilon, member). `row` is its position in the release, or among the
            `members` as given. `key` is its key; or else its photo's path or pandas index.
        """
        return _create_frame(
            [
                _get_epsilon_column(target)
                | {"row": member.row, "class": member.label, "score": member.score}
                | {"key": getattr(member, member.WhichOneof("key") or "", None)}
                for target in self.message.targets
                for member in target.most_exposed
            ]
        ).reindex(columns=["epsilon", "row", "class", "score", "key"])

    def survival_frame(self) -> "pd.DataFrame":
        """Tabulate the audits of thieves who train on the members with a defence.

        Returns:
            A row per thief. It is empty if the evaluation had no fingerprint.
        """
        return _create_frame(
            [
                {
                    "defence": thief.defence,
                    "verdict": Verdict(thief.verdict).name,
                    "queries": thief.queries,
                    "test_accuracy": thief.test_accuracy,
                    "accuracy_given_up": thief.accuracy_given_up,
                }
                for thief in self.message.thieves
            ]
        )

    def breaches(
        self,
        *,
        max_auc: float | None = None,
        max_tpr: float | None = None,
        max_epsilon: float | None = None,
    ) -> list[str]:
        """Check the results against limits before deployment. A disproved claim always fails.

        An attack counts only if it beat chance. The limits are on the model of the advised ε or,
        where no ε was tried, on the only one.

        Args:
            max_auc: The maximum for any attack's AUC.
            max_tpr: The largest share of the members that it may find at 1% false positives.
                With fewer than 600 non-members it cannot be checked, which counts as a breach.
            max_epsilon: The maximum for the advised ε, or for a given model's lower bound on ε.

        Returns:
            A sentence for each limit that is exceeded, and none if the model passes.

        Raises:
            InvalidInputError: A limit is out of range.
        """
        return find_breaches(self.message, EvaluationLimits(max_auc, max_tpr, max_epsilon))

    def save_report(self, path: FilePath) -> Path:
        """Write one self-contained HTML page.

        Args:
            path: Where to write it.

        Returns:
            The path of the file, which only this user can read.

        Raises:
            InvalidInputError: The file cannot be written, or is a dataset's original.
        """
        check_output_paths(self._connection, path)
        return save_file(path, self.download("report.html"))

    def download(self, file: str) -> bytes:
        """Download a file. The models are for evaluation, not release.

        Args:
            file: One of `files`, such as "target_8.onnx".

        Returns:
            Its contents. docs/reference/models.md describes the models' inputs.

        Raises:
            NotFoundError: There is no such file.
        """
        request = pb.DownloadEvaluationFileRequest(evaluation_id=self.id, file=file)
        return self._connection.download(
            self._connection.evaluations.DownloadEvaluationFile, request
        )

    def _summarize(self) -> Summary:
        message, settings = self.message, self.message.settings
        model = settings.model or message.model_settings.name or "your own"
        headline: list[SummaryField] = [
            ("dataset", message.dataset_id or None),
            ("model", f"{model}, {message.full_size or message.training_records:,} records"),
            ("smallest ε", f"{self.smallest_epsilon:g}" if self.smallest_epsilon else None),
        ]
        formatted_headline = [(name, "-" if value is None else value) for name, value in headline]
        return Summary(formatted_headline, [("advice", self.advice)])


def _get_epsilon_column(target: pb.Target) -> dict[str, Any]:
    return {"epsilon": target.epsilon or float("inf")}


def _create_frame(rows: list[dict[str, Any]]) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(rows)
