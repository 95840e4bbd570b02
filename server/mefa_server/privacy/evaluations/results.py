"""Writes the measured results into an evaluation message."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np
import pyarrow as pa

from mefa._common.claims import GATE_FPR, is_disproved, is_fpr_measurable
from mefa.v1 import evaluation_pb2 as pb
from mefa_server import limits
from mefa_server.privacy.analysis import AttackResult, TargetResult
from mefa_server.privacy.evaluations.advice import select_strongest_attack
from mefa_server.privacy.metrics import LOW_FPRS, compute_attack_upper_bound
from mefa_server.privacy.planning import TrainingRun
from mefa_server.stats.arrays import Ints, Labels
from mefa_server.stats.intervals import Estimate
from mefa_server.tasks.label_space import LabelSpace

# This false-positive probability for one target is divided among its attacks (Bonferroni).
_LEAKAGE_ALPHA = 0.05
_INT64_RANGE = range(-(2**63), 2**63)


@dataclass(frozen=True)
class EvaluatedRecords:
    """The records of an evaluation, with the rows and keys by which the user identifies them."""

    label_space: LabelSpace
    labels: Labels
    rows: Ints
    keys: pa.ChunkedArray | None

    def to_exposed_record(self, record: int, score: float) -> pb.ExposedRecord:
        """Return the message for the record at index `record`, with its attack `score`."""
        [group] = self.label_space.get_groups(self.labels[[record]])
        message = pb.ExposedRecord(
            row=self.rows[record], label=self.label_space.names[group], score=score
        )
        key = None if self.keys is None else self.keys[record].as_py()
        if type(key) is int and key in _INT64_RANGE:
            message.key_number = key
        elif key is not None:
            message.key_text = str(key)[: limits.MAX_NAME_CHARACTERS]
        return message


def write_results(
    evaluation: pb.Evaluation,
    results: Sequence[TargetResult],
    records: EvaluatedRecords,
    runs: Sequence[TrainingRun] = (),
) -> None:
    """Append a target to `evaluation` for each of `results`.

    `results` has an entry for each ε and then one for the non-private model. `runs` are the
    corresponding training runs, and are empty unless the server trained the models.
    """
    settings = evaluation.settings
    if utility := results[-1].fit.utility:
        evaluation.utility_measure = records.label_space.measure
        evaluation.constant_utility = utility.constant
    trained = [(run.config, point) for run in runs for point in run.checkpoints]
    for level, result in enumerate(results):
        target = evaluation.targets.add(
            utility=_to_estimate_message(result.fit.utility.score if result.fit.utility else None),
            train_accuracy=_to_estimate_message(result.fit.train_accuracy),
            test_accuracy=_to_estimate_message(result.fit.test_accuracy),
            test_auc=result.fit.test_auc,
            attacked_train_accuracy=_to_estimate_message(result.attacked_fit.train_accuracy),
            attacked_test_accuracy=_to_estimate_message(result.attacked_fit.test_accuracy),
            epsilon_lower_bound=result.bound and result.bound.value,
            highest_lower_bound=result.bound and result.bound.max_provable,
            answers_as_twin=result.answers_as_twin,
            attacks=[
                _to_attack_message(
                    each, records.label_space.names, len(result.attacks), evaluation.non_members
                )
                for each in result.attacks
            ],
        )
        config, checkpoint = trained[level] if trained else (None, None)
        if config and checkpoint:
            target.epochs = checkpoint.epochs
            if config.clip:
                target.spent_epsilon, target.noise = checkpoint.spent, config.noise
        if level < len(settings.epsilons):
            target.epsilon = settings.epsilons[level]
            target.claim_disproved = is_disproved(target)
            upper_bound = compute_attack_upper_bound(
                target.spent_epsilon or target.epsilon, settings.delta
            )
            target.ceiling.accuracy, target.ceiling.auc = upper_bound.accuracy, upper_bound.auc
            target.ceiling.tpr_at_1_percent, target.ceiling.tpr_at_tenth_percent = (
                upper_bound.true_positive_rates
            )
        if any(attack.beats_chance for attack in target.attacks):
            strongest_name = select_strongest_attack(target).name
            best = next(each for each in result.attacks if each.name == strongest_name)
            target.most_exposed.extend(
                map(
                    records.to_exposed_record,
                    best.exposed.tolist(),
                    best.exposed_scores,
                    strict=True,
                )
            )


def _to_attack_message(
    result: AttackResult, classes: Sequence[str], attack_count: int, non_member_count: int
) -> pb.Attack:
    """Convert an attack's figures, omitting each TPR for which `non_member_count` is too low."""
    score = result.score
    tpr_at_1_percent, tpr_at_tenth_percent = (
        _to_estimate_message(tpr) if is_fpr_measurable(fpr, non_member_count) else None
        for fpr, tpr in zip(LOW_FPRS, score.true_positive_rates, strict=True)
    )
    has_class_tpr = is_fpr_measurable(GATE_FPR, non_member_count)
    curve = score.curve[:, [is_fpr_measurable(fpr, non_member_count) for fpr in score.curve[0]]]
    return pb.Attack(
        name=result.name,
        accuracy=_to_estimate_message(score.accuracy),
        f1=_to_estimate_message(score.f1),
        auc=_to_estimate_message(score.auc),
        tpr_at_1_percent=tpr_at_1_percent,
        tpr_at_tenth_percent=tpr_at_tenth_percent,
        classes=[
            pb.ClassResult(
                name=classes[metrics.label],
                records=metrics.records,
                accuracy=metrics.accuracy,
                f1=metrics.f1,
                auc=metrics.auc,
                tpr_at_1_percent=metrics.true_positive_rate if has_class_tpr else None,
            )
            for metrics in score.classes
        ],
        class_mean_accuracy=float(np.mean([metrics.accuracy for metrics in score.classes])),
        class_mean_f1=float(np.mean([metrics.f1 for metrics in score.classes])),
        false_positive_rates=curve[0].tolist(),
        true_positive_rates=curve[1].tolist(),
        beats_chance=score.p_value * attack_count <= _LEAKAGE_ALPHA,
    )


def _to_estimate_message(estimate: Estimate | None) -> pb.Estimate | None:
    return None if estimate is None else pb.Estimate(**asdict(estimate))
