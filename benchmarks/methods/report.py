"""Rewrites the comparison of methods in docs/accuracy.md, and its chart: python -m benchmarks.methods.report"""

import json
from pathlib import Path
from statistics import median

import numpy as np
from matplotlib.figure import Figure

from benchmarks.methods.contenders import BASE
from benchmarks.methods.score import ADAPTED, FOLDS, read
from benchmarks.methods.timing import TIMES
from benchmarks.report import replace_section, save_chart, table
from fapr_fast import metrics

DOCS = Path(__file__).parents[2] / "docs"
PAGE, CHART = DOCS / "accuracy.md", DOCS / "methods.svg"
DEFAULT, TUNING_FOLD = "reader", "breast1"
SETS = {
    "busi": ("BUSI: the base's own hospital", ["busi"]),
    "ddti": ("DDTI: thyroid, its own base", ["ddti"]),
    "breast": ("BrEaST: the BUSI base elsewhere", FOLDS),
}
# In the tables' order, with each one's mark in the chart.
MARKS = {
    BASE: ("+", "black"),
    DEFAULT: ("o", "tab:blue"),
    "reader fitted on BUSI": ("o", "tab:cyan"),
    "compact": ("s", "tab:green"),
    "flip averaging": ("^", "tab:gray"),
    "second U-Net alone": ("v", "tab:brown"),
    "two U-Nets": ("v", "tab:orange"),
    "two U-Nets with the cut": ("v", "tab:red"),
    "fine-tuned": ("D", "tab:purple"),
    "fine-tuned, with flip averaging": ("D", "tab:pink"),
}


class Pool:
    """The test lesions of some tables together, for the contenders that all of them have."""

    def __init__(self, tables: list[str]) -> None:
        self.tables = [read(name) for name in tables]
        self.lesion = self.joined(BASE, "lesion").astype(bool)
        self.groups, self.base = self.joined(BASE, "group")[self.lesion], self.dice(BASE)

    def __contains__(self, name: str) -> bool:
        return all(name in lines for lines in self.tables)

    def joined(self, name: str, field: str) -> np.ndarray:
        return np.hstack([lines[name].get(field, np.nan) for lines in self.tables])

    def dice(self, name: str) -> np.ndarray:
        return self.joined(name, "dice")[self.lesion]

    def lead(self, name: str, over: str = BASE) -> list[float]:
        """The mean and the ends of its interval, in points."""
        return [100 * end for end in metrics.paired_interval(self.dice(name) - self.dice(over), self.groups)]

    def strata(self, name: str) -> dict[str, str]:
        change = 100 * (self.dice(name) - self.base)
        members = {"very hard": self.base < metrics.VERY_HARD_DICE, "easy": self.base >= metrics.HARD_DICE}
        if name == BASE:
            return {key: f"{100 * self.base[rows].mean():.1f} ({rows.sum()})" for key, rows in members.items()}
        moved = f"{(change > 10).sum()}, {(change < -10).sum()}"
        return {key: f"{change[rows].mean():+.1f}" for key, rows in members.items()} | {"up, down": moved}


def interval(ends: list[float]) -> str:
    return "{:+.1f} ({:+.1f} to {:+.1f})".format(*ends)


def comparison(pool: Pool, times: dict[str, list[float]]) -> str:
    rows = []
    for name in filter(pool.__contains__, MARKS):
        change = f"Dice {100 * pool.base.mean():.1f}" if name == BASE else interval(pool.lead(name))
        lead = {} if name in (BASE, DEFAULT) else {"the reader's lead": interval(pool.lead(DEFAULT, name))}
        row = {f"{len(pool.base)} lesions": name, "ms": f"{median(times[name]):.0f}", "change": change}
        rows.append(row | pool.strata(name) | lead)
    return table(rows)


def adaptation() -> str:
    pool, untouched = Pool(FOLDS), Pool([fold for fold in FOLDS if fold != TUNING_FOLD])
    at_home, rows = Pool(["busi"]).base.mean(), []
    for name in filter(pool.__contains__, ADAPTED):
        by_fold = [f"{Pool([fold]).lead(name)[0]:+.1f}" for fold in FOLDS]
        accepted = pool.joined(name, "accepted")
        rows.append(
            {
                "fitted on BrEaST": name,
                "folds 0 to 4": ", ".join(by_fold),
                f"without fold 1 ({len(untouched.base)})": interval(untouched.lead(name)),
                "folds that `fit` accepts": None if np.isnan(accepted).any() else accepted.sum(),
                "change on BUSI": f"{100 * (pool.joined(name, 'dice on BUSI').mean() - at_home):+.1f}",
            }
        )
    return table(rows)


def draw(times: dict) -> None:
    figure, handles = Figure(figsize=(11, 4.6), layout="constrained"), {}
    for axes, (key, (title, tables)) in zip(figure.subplots(1, len(SETS)), SETS.items(), strict=True):
        pool = Pool(tables)
        axes.axhline(0, color="0.8", linewidth=1)
        for name in filter(pool.__contains__, MARKS):
            (gain, *ends), time, (marker, colour) = pool.lead(name), median(times[key][name]), MARKS[name]
            axes.vlines(time, *(ends if name != BASE else (0, 0)), colour, alpha=0.4)
            (handles[name],) = axes.plot(time, gain, marker, color=colour, markersize=7)
        axes.set(title=title, xlabel="milliseconds a scan", ylabel="change in Dice")
        axes.set_xlim(0, 1.05 * axes.get_xlim()[1])
        axes.spines[["top", "right"]].set_visible(False)
    names = [name for name in MARKS if name in handles]
    figure.legend([handles[name] for name in names], names, loc="outside lower center", ncols=4, frameon=False)
    save_chart(figure, CHART)


def main() -> None:
    times = json.loads(TIMES.read_text())
    sections = {key: comparison(Pool(tables), times[key]) for key, (_, tables) in SETS.items()}
    for key, text in (sections | {"adaptation": adaptation()}).items():
        replace_section(PAGE, key, [text], "benchmarks/methods/report.py")
    draw(times)


if __name__ == "__main__":
    main()
