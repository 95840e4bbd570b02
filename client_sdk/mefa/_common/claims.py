"""Interprets evaluation results identically in the SDK and the server.

Evaluations from store format 2 are supported too.
"""

from mefa.v1 import evaluation_pb2 as pb

GATE_FPR = 0.01  # of `tpr_at_1_percent`, on which the advice and `max_tpr` depend
# A TPR is reported only at an FPR where this many false positives are expected. With fewer, the
# probability that no non-member exceeds the true threshold (e^-6, or 0.25%, at this count) nears
# the error allowed for it with four attacks, and the data then give no lower limit.
MIN_FALSE_POSITIVES = 6
_RECORDS_PER_NON_MEMBER = 4  # in a study
_LEGACY_EVALUATION_ADVICE = (
    "MeFA 0.1.0 made this evaluation. It judged models by accuracy alone, at a quarter of their "
    "size, so run it again before you choose an ε."
)


def is_disproved(target: pb.Target) -> bool:
    """Return whether `target` claims an ε below its measured lower bound."""
    return 0 < target.epsilon < target.epsilon_lower_bound


def format_disproof(target: pb.Target) -> str:
    """Return a sentence stating that the ε claimed by `target` is disproved."""
    return (
        f"The claim of ε = {target.epsilon:g} is false, with 95% confidence: canaries show at "
        f"least {target.epsilon_lower_bound:.2f}."
    )


def get_advice(evaluation: pb.Evaluation) -> str:
    """Return the advice of `evaluation`, or a substitute if it predates stored advice."""
    disproofs = map(format_disproof, filter(is_disproved, evaluation.targets))
    return evaluation.advice or " ".join([*disproofs, _LEGACY_EVALUATION_ADVICE])


def is_fpr_measurable(fpr: float, non_member_count: int) -> bool:
    """Return whether `non_member_count` non-members are enough to report a TPR at `fpr`."""
    return round(fpr * non_member_count, 6) >= MIN_FALSE_POSITIVES


def explain_unmeasurable_fpr(evaluation: pb.Evaluation, fpr: float) -> str:
    """Return a sentence with the number of non-members that `fpr` needs, or "" if it has them."""
    # Store format 2 has no `non_members`. Its studies have as many non-members as members.
    non_member_count = evaluation.non_members or evaluation.training_records
    if is_fpr_measurable(fpr, non_member_count):
        return ""
    required_count = round(MIN_FALSE_POSITIVES / fpr)
    study_size = f" (a study of {_RECORDS_PER_NON_MEMBER * required_count:,} records)"
    return (
        f"The true-positive rate at {100 * fpr:g}% false positives cannot be measured with "
        f"{non_member_count:,} non-members: it needs at least {required_count:,}"
        f"{study_size if evaluation.dataset_id else ''}."
    )


def format_estimate(estimate: pb.Estimate, format_spec: str) -> str:
    """Format `estimate` and its 95% interval with `format_spec`."""
    value, low, high = (
        format(number, format_spec) for number in (estimate.value, estimate.low, estimate.high)
    )
    return f"{value} (95% interval {low} to {high})"


def get_leakage_name(leakage: pb.Leakage.ValueType) -> str:
    """Return the name of a `Leakage` value as lowercase words."""
    return pb.Leakage.Name(leakage).removeprefix("LEAKAGE_").replace("_", " ").lower()
