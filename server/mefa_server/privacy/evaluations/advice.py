"""Interprets an evaluation's metrics, and recommends an ε."""

from mefa._common.claims import (
    GATE_FPR,
    explain_unmeasurable_fpr,
    format_disproof,
    format_estimate,
    is_disproved,
)
from mefa.v1 import evaluation_pb2 as pb
from mefa_server.privacy.metrics import LOW_FPRS

# A grade needs this AUC, or this lower confidence limit on the TPR at 1% FPR.
_GRADE_THRESHOLDS = ((pb.LEAKAGE_SEVERE, 0.7, 0.1), (pb.LEAKAGE_MODERATE, 0.6, 0.03))
_GRADE_SUMMARIES = {
    pb.LEAKAGE_SLIGHT: "It leaks slightly: attacks do only a little better than guessing.",
    pb.LEAKAGE_MODERATE: "It leaks moderately: attacks have a clear edge on who was in the data.",
    pb.LEAKAGE_SEVERE: "It leaks severely: attacks can tell that many records were in the data.",
}
# A private model must keep this fraction of the twin's lead over a constant model. If the lead is
# small, a few points of accuracy are most of it.
_MIN_RETAINED_GAIN_FRACTION = 0.75


def add_advice(evaluation: pb.Evaluation, dataset_members: int = 0) -> None:
    """Fill in the leakage grades, findings, advice and notes of `evaluation`.

    `dataset_members` is the number of members in the dataset, or 0 for an existing model.
    """
    for target in evaluation.targets:
        target.leakage = grade_leakage(target)
        target.finding = " ".join(filter(None, _describe_finding(target)))
    *private, twin = evaluation.targets
    disproofs = [format_disproof(each) for each in private if is_disproved(each)]
    if issues := disproofs or list(filter(None, map(_describe_suspicious_claim, private))):
        evaluation.advice = (
            f"{' '.join(issues)} No ε is advised, since one training made all these models. Check "
            "its clipping and noise, and that it follows the ε that it is given."
        )
    elif not private:
        evaluation.advice = twin.finding
    elif good := [each for each in private if _is_advisable(evaluation, each)]:
        evaluation.smallest_epsilon = good[0].epsilon
        evaluation.advice = (
            f"ε = {good[0].epsilon:g} is the smallest budget tried that keeps the model's quality. "
            f"{_describe_quality(evaluation, good[0])}"
        )
        if not evaluation.settings.model:
            evaluation.advice += (
                " That ε is your training's own claim. Canaries did not disprove it, but with so "
                f"many records they could show no more than {good[0].highest_lower_bound:.1f}."
            )
    else:
        evaluation.advice = f"No ε is advised. {_explain_no_advice(evaluation)}"
    if reason := explain_unmeasurable_fpr(evaluation, GATE_FPR):
        evaluation.advice += f" {reason} Leakage is therefore graded by the AUC alone."
    evaluation.notes.extend(_build_notes(evaluation, dataset_members))


def grade_leakage(target: pb.Target) -> pb.Leakage.ValueType:
    """Return the leakage grade of `target`, from the attacks that beat chance."""
    if not (attacks := [attack for attack in target.attacks if attack.beats_chance]):
        return pb.LEAKAGE_NONE_FOUND
    for grade, auc, tpr in _GRADE_THRESHOLDS:
        if any(attack.auc.value >= auc or attack.tpr_at_1_percent.low >= tpr for attack in attacks):
            return grade
    return pb.LEAKAGE_SLIGHT


def select_strongest_attack(target: pb.Target) -> pb.Attack:
    """Return the attack with the highest TPR at 1% FPR, or the highest AUC if that is unset."""
    if target.attacks[0].HasField("tpr_at_1_percent"):
        return max(target.attacks, key=lambda attack: attack.tpr_at_1_percent.value)
    return max(target.attacks, key=lambda attack: attack.auc.value)


def _describe_suspicious_claim(target: pb.Target) -> str:
    """Describe evidence, short of a disproof, that a client's ε is false, or return ""."""
    if target.spent_epsilon:
        return ""
    if target.answers_as_twin:
        return f"The model for ε = {target.epsilon:g} answers exactly as the non-private one does."
    for attack in (attack for attack in target.attacks if attack.beats_chance):
        upper_bound = target.ceiling
        if (
            attack.auc.low > upper_bound.auc
            or attack.tpr_at_1_percent.low > upper_bound.tpr_at_1_percent
        ):
            return f"The {attack.name} attack finds more than ε = {target.epsilon:g} allows."
    return ""


def _is_advisable(evaluation: pb.Evaluation, target: pb.Target) -> bool:
    return _meets_quality_threshold(evaluation, target) and target.leakage != pb.LEAKAGE_SEVERE


def _meets_quality_threshold(evaluation: pb.Evaluation, target: pb.Target) -> bool:
    twin, constant = evaluation.targets[-1], evaluation.constant_utility
    lead = twin.utility.value - constant
    allowed = evaluation.settings.max_accuracy_loss
    return (
        min(target.utility.low, twin.utility.low) > constant
        and twin.utility.value - target.utility.value
        <= min(allowed, (1 - _MIN_RETAINED_GAIN_FRACTION) * lead)
        and twin.test_accuracy.value - target.test_accuracy.value <= allowed
        and twin.test_auc - target.test_auc <= allowed
    )


def _describe_quality(evaluation: pb.Evaluation, target: pb.Target) -> str:
    twin = evaluation.targets[-1]
    text = (
        f"Its {evaluation.utility_measure} is {target.utility.value:.3f}, against "
        f"{twin.utility.value:.3f} with no privacy and {evaluation.constant_utility:.3f} for a "
        "model that always gives one answer."
    )
    if not target.HasField("test_accuracy"):
        return text
    return (
        f"{text} Its accuracy is {target.test_accuracy.value:.3f}, against "
        f"{twin.test_accuracy.value:.3f}, and its AUC in ranking the classes is "
        f"{target.test_auc:.3f}, against {twin.test_auc:.3f}."
    )


def _explain_no_advice(evaluation: pb.Evaluation) -> str:
    *private, twin = evaluation.targets
    if twin.utility.low <= evaluation.constant_utility:
        return (
            f"Even with no privacy, the model's {evaluation.utility_measure} of "
            f"{twin.utility.value:.3f} is not clearly above the {evaluation.constant_utility:.3f} "
            "of one that always gives one answer. Try another model, or more records."
        )
    if leaky := [target for target in private if _meets_quality_threshold(evaluation, target)]:
        return f"ε = {leaky[0].epsilon:g} keeps the model's quality, but it leaks severely."
    best = max(private, key=lambda target: target.utility.value)
    return (
        f"Each budget tried gives up too much of the model's quality, and ε = {best.epsilon:g} "
        f"came closest. {_describe_quality(evaluation, best)}"
    )


def _describe_finding(target: pb.Target) -> list[str]:
    summary = "No attack tried beat chance. That is not evidence of protection: others may."
    if target.leakage in _GRADE_SUMMARIES:
        best = max(target.attacks, key=lambda attack: attack.auc.value)
        summary = (
            f"{_GRADE_SUMMARIES[target.leakage]} The {best.name} attack has an AUC of "
            f"{format_estimate(best.auc, '.2f')}, where guessing has 0.50."
        )
        if (strongest := select_strongest_attack(target)).HasField("tpr_at_1_percent"):
            summary += (
                f" The {strongest.name} attack finds "
                f"{format_estimate(strongest.tpr_at_1_percent, '.1%')} of the members at 1% false "
                "positives."
            )
    if target.claim_disproved:
        return [format_disproof(target), summary]
    if not target.epsilon:
        bound_text = f"Its ε is at least {target.epsilon_lower_bound:.2f}, with 95% confidence."
        return [summary, bound_text if target.epsilon_lower_bound else ""]
    return [
        _describe_suspicious_claim(target),
        summary,
        "If the training is as private as claimed, no attack can find more than "
        f"{target.ceiling.tpr_at_1_percent:.1%} of members at 1% false positives.",
    ]


def _build_notes(evaluation: pb.Evaluation, dataset_members: int) -> list[str]:
    settings, size, notes = evaluation.settings, evaluation.full_size, []
    if settings.epsilons and settings.model:
        notes.append(
            "These models are for evaluation, not release: their noise is not cryptographically "
            "secure, and ε does not cover the scaling of their inputs, or of a quantity."
        )
    if settings.epsilons and settings.delta >= 1 / size:
        notes.append(f"δ is not below 1/{size:,}, so it allows whole records to be revealed.")
    if settings.epsilons and dataset_members > settings.max_records:
        notes.append(
            f"The study used {settings.max_records:,} of {dataset_members:,} members. With more, "
            "privacy costs less: raise `max_records` to see how much."
        )
    notes.extend(filter(None, (explain_unmeasurable_fpr(evaluation, fpr) for fpr in LOW_FPRS)))
    return notes
