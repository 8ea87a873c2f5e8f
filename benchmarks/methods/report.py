"""Rewrites the comparison of methods in docs/accuracy.md, and its chart: python -m benchmarks.methods.report"""

import json
from pathlib import Path
from statistics import median

import numpy as np
from matplotlib.figure import Figure

from benchmarks.methods.contenders import BASE
from benchmarks.methods.pool import Pool, interval
from benchmarks.methods.score import ADAPTED, CLEARED_UNSPARED, FOLDS, UNSPARED
from benchmarks.methods.specialists import ablations, beside_the_paper, causes, twins
from benchmarks.methods.timing import TIMES
from benchmarks.report import replace_section, save_chart, table

DOCS = Path(__file__).parents[2] / "docs"
PAGE, CHART = DOCS / "accuracy.md", DOCS / "methods.svg"
DEFAULT, TUNING_FOLD = "reader", "breast1"
SETS = {
    "busi": ("BUSI: the base's own hospital", ["busi"]),
    "ddti": ("DDTI: thyroid, its own base", ["ddti"]),
    "breast": ("BrEaST: the BUSI base elsewhere", FOLDS),
}
CHARTED = SETS | {"ukan": ("BUSI: a U-KAN base", ["ukan"])}
# In the tables' order, with each one's mark in the chart.
MARKS = {
    BASE: ("+", "black"),
    DEFAULT: ("o", "tab:blue"),
    "reader fitted on BUSI": ("o", "tab:cyan"),
    "compact": ("s", "tab:green"),
    "compact-unaugmented": ("s", "tab:olive"),
    "paper": ("s", "darkgreen"),
    "flip averaging": ("^", "tab:gray"),
    "second U-Net alone": ("v", "tab:brown"),
    "two U-Nets": ("v", "tab:orange"),
    "two U-Nets with the cut": ("v", "tab:red"),
    "fine-tuned": ("D", "tab:purple"),
    "fine-tuned, with flip averaging": ("D", "tab:pink"),
}


def comparison(pool: Pool, times: dict[str, list[float]]) -> str:
    rows = []
    for name in filter(pool.__contains__, MARKS):
        lead = {} if name in (BASE, DEFAULT) else {"the reader's lead": interval(pool.lead(DEFAULT, name))}
        row = {f"{len(pool.base)} lesions": name, "ms": f"{median(times[name]):.0f}", "change": pool.change(name)}
        rows.append(row | pool.strata(name, "very hard", "easy") | lead)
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


def normal_scans() -> str:
    rows = []
    for label, name, scores, cleared in (
        (BASE, BASE, "dice", "cleared"),
        (DEFAULT, DEFAULT, "dice", "cleared"),
        ("the same, reading all and sparing none", DEFAULT, UNSPARED, CLEARED_UNSPARED),
    ):
        home, elsewhere = Pool(["normal"], scores=scores), Pool(["normal-elsewhere"], scores=scores)
        normal = home.joined(name, scores)[~home.chosen]
        row = {"fitted with normal scans": label, f"normal scans drawn on, of {len(normal)}": (normal < 1).sum()}
        row |= {f"BUSI's {len(home.base)} lesions": home.change(name), "easy": home.strata(name)["easy"]}
        erased = round(elsewhere.tables[0][name].get(cleared, 0) * len(elsewhere.base))
        rows.append(row | {f"BrEaST's {len(elsewhere.base)}": elsewhere.change(name), "erased there": erased})
    return table(rows)


def draw(times: dict) -> None:
    figure, handles = Figure(figsize=(13, 4.6), layout="constrained"), {}
    for axes, (key, (title, tables)) in zip(figure.subplots(1, len(CHARTED)), CHARTED.items(), strict=True):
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
    writers = adaptation, normal_scans, ablations, beside_the_paper, causes, twins
    for key, text in (sections | {write.__name__: write() for write in writers}).items():
        replace_section(PAGE, key, [text], "benchmarks/methods/report.py")
    draw(times)


if __name__ == "__main__":
    main()
