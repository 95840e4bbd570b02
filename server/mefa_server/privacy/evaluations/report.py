"""Renders the HTML report of a privacy evaluation."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from mefa._common.claims import get_advice, get_leakage_name, is_disproved
from mefa.v1 import evaluation_pb2 as pb
from mefa.v1.authentication_pb2 import Verdict
from mefa_server.privacy.evaluations.advice import grade_leakage, select_strongest_attack
from mefa_server.privacy.metrics import LOW_FPRS
from mefa_server.reports import render_page, render_plot

_MAX_CLASSES = 20
_MAX_UNROTATED_LABELS = 6  # More labels are rotated to fit along the axis.
_ROC_RANGE = (1e-4, 1)  # the span over which ROC curves are kept


def render_evaluation_report(evaluation: pb.Evaluation, subject: str) -> str:
    """Return the report of `evaluation` as HTML, with `subject` in its title."""
    targets, name = evaluation.targets, partial(_format_target_name, evaluation)
    is_severe = not evaluation.settings.epsilons and grade_leakage(targets[0]) == pb.LEAKAGE_SEVERE
    rates = {"xscale": "log", "yscale": "log", "xlim": _ROC_RANGE, "ylim": _ROC_RANGE}
    labels = {"xlabel": "false positive rate", "ylabel": "true positive rate"}
    return render_page(
        "privacy/evaluations/report.html",
        evaluation=evaluation,
        subject=subject,
        advice=get_advice(evaluation),
        is_alarming=any(map(is_disproved, targets)) or is_severe,
        name=name,
        is_disproved=is_disproved,
        leakage=lambda target: get_leakage_name(grade_leakage(target)),
        strongest=select_strongest_attack,
        by_exposure=_get_most_exposed_classes,
        verdict=lambda value: Verdict.Name(value).removeprefix("VERDICT_"),
        trade_offs=_plot_trade_offs(evaluation) if len(targets) > 1 and evaluation.advice else [],
        roc=[render_plot(partial(_draw_roc, target), **labels, **rates) for target in targets],
    )


def _format_target_name(evaluation: pb.Evaluation, target: pb.Target) -> str:
    if target.epsilon:
        return f"ε = {target.epsilon:g}"
    return "no privacy" if evaluation.dataset_id else "this model"


def _get_most_exposed_classes(attack: pb.Attack) -> list[pb.ClassResult]:
    field = "tpr_at_1_percent" if attack.HasField("tpr_at_1_percent") else "auc"
    return sorted(attack.classes, key=lambda result: -getattr(result, field))[:_MAX_CLASSES]


def _plot_trade_offs(evaluation: pb.Evaluation) -> list[tuple[str, str]]:
    targets = evaluation.targets
    names = [_format_target_name(evaluation, each) for each in targets]
    attacks = [select_strongest_attack(each) for each in targets]

    def draw_quality(axes: Axes) -> None:
        _draw_estimates(axes, names, [each.utility for each in targets])
        axes.axhline(evaluation.constant_utility, color="grey", ls=":", label="always one answer")

    def draw_exposure(axes: Axes) -> None:
        _draw_estimates(axes, names, [each.tpr_at_1_percent for each in attacks])
        axes.axhline(LOW_FPRS[0], color="grey", ls=":", label="guessing")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set_ylim(bottom=0)

    def draw_auc(axes: Axes) -> None:
        _draw_estimates(axes, names, [each.auc for each in attacks])
        axes.axhline(0.5, color="grey", ls=":", label="guessing")

    has_tpr = attacks[0].HasField("tpr_at_1_percent")
    return [
        (
            render_plot(draw_quality, ylabel=evaluation.utility_measure),
            "What privacy costs: higher is better.",
        ),
        (
            render_plot(draw_exposure, ylabel="members exposed")
            if has_tpr
            else render_plot(draw_auc, ylabel="AUC"),
            "What the strongest attack finds: lower is better.",
        ),
    ]


def _draw_estimates(axes: Axes, names: list[str], estimates: Sequence[pb.Estimate]) -> None:
    values, low, high = np.array(
        [(estimate.value, estimate.low, estimate.high) for estimate in estimates]
    ).T
    axes.errorbar(range(len(names)), values, [values - low, high - values], marker="o")
    axes.set_xticks(range(len(names)), names, rotation=45 * (len(names) > _MAX_UNROTATED_LABELS))
    axes.margins(x=0.1)


def _draw_roc(target: pb.Target, axes: Axes) -> None:
    for attack in target.attacks:
        axes.plot(attack.false_positive_rates, attack.true_positive_rates, label=attack.name)
    axes.plot(_ROC_RANGE, _ROC_RANGE, ":", color="grey", label="guessing")
