"""The plots in an audit's report.

User-supplied names appear only in the HTML, which can display any writing system.
"""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from mefa.v1.authentication_pb2 import Audit
from mefa.v1.datasets_pb2 import BASIS_OWN_MODEL
from mefa.v1.fingerprints_pb2 import Fingerprint
from mefa_server.audits.explanations import get_leading_test, get_running_p_values
from mefa_server.audits.report_data import OddsScale, QueryBreakdown

_BIN_COUNT = 20
_MAX_SINGLE_STEP_EXPONENT = 6  # A taller axis has a tick at every factor of 1,000.
_BLUE, _ORANGE, _RED = "#1f5f9e", "#d9730d", "firebrick"


def draw_evidence(audit: Audit, fingerprint: Fingerprint, axes: Axes) -> None:
    """Plot the running p-value by query count, or the mean score if the audit has no test."""
    if audit.result.HasField("p_value"):
        _draw_odds(audit, axes)
    else:
        _draw_mean_score(audit, fingerprint, axes)
    axes.set(xlabel="Queries so far", xlim=(0, 1.04 * audit.result.queries))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.0f}")


def _draw_odds(audit: Audit, axes: Axes) -> None:
    odds, is_difference = OddsScale(audit.alpha), get_leading_test(audit).is_difference
    running_p_values = get_running_p_values(audit, is_difference=is_difference)
    heights = [odds.get_height(each) for each in running_p_values.values()]
    label = "evidence of different treatment" if is_difference else "evidence"
    # Use a step plot, because no test runs between two looks.
    axes.step([0, *running_p_values], [0, *heights], where="post", color=_BLUE, label=label)
    axes.plot(list(running_p_values), heights, "o", color=_BLUE, markersize=4)
    alpha_height = odds.get_height(audit.alpha)
    axes.axhline(alpha_height, color=_RED, linestyle="--", label=f"standard: {odds.alpha_odds}")
    max_height = math.ceil(max(*heights, alpha_height + 0.5))
    step = 1 if max_height <= _MAX_SINGLE_STEP_EXPONENT else 3
    powers = range(0, min(max_height + step - 1, odds.max_exponent) + 1, step)
    tick_labels = {0: "no evidence", odds.max_exponent: f"{odds.format_odds(0)}\nor rarer"}
    axes.set_yticks(
        powers, [tick_labels.get(each) or odds.format_odds(10.0**-each) for each in powers]
    )
    axes.set(ylabel="How rarely luck gives this", ylim=(-0.04 * powers[-1], 1.04 * powers[-1]))


def _draw_mean_score(audit: Audit, fingerprint: Fingerprint, axes: Axes) -> None:
    looks = [look for look in audit.result.looks if look.HasField("inference_score")]
    queries, means = [look.queries for look in looks], [look.inference_score for look in looks]
    axes.plot(queries, means, "o-", color=_BLUE, markersize=4)
    axes.set(ylabel="Average score", ylim=(-0.04, 1.04))
    if threshold := fingerprint.threshold:
        axes.axhline(threshold, color=_RED, linestyle="--", label=f"threshold: {threshold:.2f}")


def draw_scores(audit: Audit, breakdown: QueryBreakdown, axes: Axes) -> None:
    """Plot histograms of the scores of the released and the withheld records."""
    names = (
        ("in the copy", "left out of the copy") if audit.recipients else ("released", "withheld")
    )
    # One group is filled and one hatched, so that they also differ in grayscale.
    styles: tuple[dict[str, Any], ...] = (
        {"color": _BLUE, "alpha": 0.55},
        {"histtype": "step", "edgecolor": _ORANGE, "hatch": "////"},
    )
    for name, group, style in zip(
        names, (breakdown.included, breakdown.withheld), styles, strict=True
    ):
        if len(group):
            weights, label = np.full(len(group), 1 / len(group)), f"{name} ({len(group):,})"
            axes.hist(group, _BIN_COUNT, range=(0, 1), weights=weights, label=label, **style)
    is_similarity = audit.result.basis == BASIS_OWN_MODEL
    meaning = "1 is like the owner's model" if is_similarity else "1 is like a record seen before"
    axes.set(xlabel=f"Score of the answer ({meaning})", ylabel="Share of the group")
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
