"""The page's charts, as SVG."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fapr_fast.audit.cells import bounded, brief
from fapr_fast.audit.change import OUTCOMES, outcomes
from fapr_fast.audit.definition import ErrorRule
from fapr_fast.audit.scores import Scores
from fapr_fast.audit.severity import expected_loss
from fapr_fast.audit.summary import Json

# The pairs differ in shape or dash too, for grey print.
_OUTCOME_STYLES = (("#0b6fb0", "^"), ("#c8440a", "v"), ("#4a4f57", "."), ("#aab0b8", "."))
_SYSTEM_STYLES: dict[str, Any] = {"before": {"color": "#6b7280", "linestyle": "--"}, "after": {"color": "#0b6fb0"}}
_MOST_VECTOR_DOTS = 1000
_LONGEST_LABEL = 40


def charts_of(summary: Json, scores: Scores, rule: ErrorRule) -> dict[str, bytes]:
    """By file name. A chart that would show nothing is left out."""
    charts, severity, names = {}, summary["severity"], summary["sources"]["masks"]
    if summary["lesions"]:
        units = scores.by_group() if rule.unit == "group" else scores
        charts["distribution"] = distribution(units.where(~units.cases.normal), rule)
        if len(names) > 2:
            changes = [row for row in summary["metrics"] if row["metric"] == "dice" and row["change"]]
            charts["comparison"] = comparison([(names[row["masks"]], row["change"]) for row in changes])
        if confidence := summary["lesions"]["confidence"]:
            role = scores.unseen if scores.unseen in confidence["roles"] else "all"
            found = confidence["roles"][role]
            if found["auroc"] is not None and len(found["curve"]) > 1:
                charts["risk_by_coverage"] = risk_by_coverage(found["curve"], role)
    if any(rates["severe"] for rates in severity["rates"].values()):  # without a miss, its harm changes nothing
        charts["loss_by_harm"] = loss_by_harm(severity["rates"], severity["break_even"])
    return charts


def comparison(changes: Sequence[tuple[str, Json]]) -> bytes:
    figure = Figure((8.4, 0.7 + 0.3 * len(changes)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(0, linewidth=1, **_SYSTEM_STYLES["before"])
    for place, (_, interval) in enumerate(changes):
        change = bounded(interval, least=-1)
        axes.plot(
            np.array(change.bounds, float), [place, place], change.value or 0, place, "o", **_SYSTEM_STYLES["after"]
        )
    labels = [brief(name)[-_LONGEST_LABEL:] for name, _ in changes]
    axes.set_yticks(range(len(changes)), labels, parse_math=False)
    axes.set(xlabel="Change in Dice, with its 95% interval", ylim=(len(changes) - 0.5, -0.5))
    return _svg(figure)


def distribution(lesions: Scores, rule: ErrorRule) -> bytes:
    """The cumulative share of cases by Dice, and with two systems each case before against after."""
    figure = Figure((8.4, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    grid = np.linspace(0, 100, 401)
    for name, table in lesions.systems.items():
        at_or_below = np.searchsorted(np.sort(100 * table.dice), grid, side="right") / len(table)
        left.step(grid, 100 * at_or_below, where="post", label=name, **_SYSTEM_STYLES[name])
    left.set(xlabel="Dice", ylabel="Cases at or below (%)", xlim=(0, 100), ylim=(0, 100))
    if "after" in lesions.systems:
        left.legend(frameon=False, loc="upper left")
        _before_against_after(right, lesions, rule)
    else:
        table = lesions.systems["before"]
        right.scatter(100 * table.true_area, 100 * table.dice, 12, "#4a4f57", alpha=0.6, linewidths=0)
        right.set(xlabel="Lesion size (% of the image)", ylabel="Dice", ylim=(-3, 103))
    return _svg(figure)


def loss_by_harm(rates: Mapping[str, Mapping[str, float]], tie: float | None) -> bytes:
    figure = Figure((4.2, 2.5), layout="constrained")
    axes, harms = figure.subplots(), [0, max(10, 2 * (tie or 0))]
    for name, rate in rates.items():
        losses = [100 * expected_loss((rate["minor"], rate["severe"]), 1, harm) for harm in harms]
        axes.plot(harms, losses, label=name, **_SYSTEM_STYLES[name])
    if tie:
        axes.axvline(tie, color="#c8440a", linewidth=1, label="break-even")
    axes.set(xlabel="Harm of a miss, in invented lesions", ylabel="Loss per 100 cases", xlim=harms)
    axes.legend(frameon=False)
    return _svg(figure)


def risk_by_coverage(curve: Sequence[Mapping[str, float]], role: str) -> bytes:
    figure = Figure((4.2, 2.7), layout="constrained")
    axes, overall = figure.subplots(), 100 * curve[-1]["risk"]
    coverage, risk = (100 * np.array([point[name] for point in curve]) for name in ("coverage", "risk"))
    axes.axhline(overall, label="in random order", **_SYSTEM_STYLES["before"])
    grid = np.linspace(1, 100, 100)
    axes.plot(grid, 100 * np.maximum(0, 1 - (100 - overall) / grid), ":", color="#4a4f57", label="at best")
    axes.plot(coverage, risk, label="by confidence", marker=".", markersize=2, **_SYSTEM_STYLES["after"])
    axes.set(xlabel=f"Coverage: masks kept (% of {role} cases)", ylabel="Risk: errors among them (%)", xlim=(0, 100))
    figure.legend(frameon=False, loc="outside upper center", ncols=3, fontsize="small", columnspacing=1)
    return _svg(figure)


def _before_against_after(axes: Axes, lesions: Scores, rule: ErrorRule) -> None:
    before, after = lesions.systems.values()
    outcome = outcomes(rule.errors(before), rule.errors(after))
    axes.plot([0, 100], [0, 100], color="#d5d9de", linewidth=1, zorder=0)
    for layer, (name, (colour, marker)) in enumerate(zip(OUTCOMES, _OUTCOME_STYLES, strict=True)):
        x, y = (100 * table.dice[outcome == name] for table in (before, after))
        axes.scatter(x, y, 24, colour, marker=marker, label=name, linewidths=0, zorder=9 - layer)
    axes.set(xlabel="Dice before", ylabel="Dice after", xlim=(-3, 103), ylim=(-3, 103))
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5), handletextpad=0.1)


def _svg(figure: Figure) -> bytes:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        for dots in axes.collections:
            dots.set_rasterized(np.size(dots.get_offsets()) > _MOST_VECTOR_DOTS)
    file = io.BytesIO()
    # The same audit gives the same bytes. Text stays text, for the viewer to draw in a font that has its letters.
    with matplotlib.rc_context({"svg.hashsalt": "fapr", "svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(file, format="svg", dpi=200, metadata={"Date": None, "Creator": None})
    return file.getvalue()
