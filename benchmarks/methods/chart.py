"""Times a study's contenders, and draws gain against time: python -m benchmarks.methods.chart [STUDY]

Without a study it draws from the times that are kept.
"""

import json
import statistics
import sys
from functools import partial
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.default.__main__ import take_turns
from benchmarks.default.machine import describe_machine
from benchmarks.methods.contenders import BASE, contenders
from benchmarks.methods.score import TABLES, held_out
from fapr_fast import data

ROOT = Path(__file__).parents[2]
SCORES, TIMES = (ROOT / "benchmarks/results" / name for name in ("methods.json", "methods-times.json"))
CHART = ROOT / "docs/methods.svg"
# The scores of each panel, its title, and the table whose test scans are timed.
PANELS = {
    "busi": ("BUSI: the base's own hospital", "busi"),
    "ddti": ("DDTI: thyroid, its own base", "ddti"),
    "breast": ("BrEaST: the BUSI base elsewhere", "breast0"),
}
MARKS = {
    BASE: ("+", "black"),
    "reader": ("o", "tab:blue"),
    "reader fitted on BUSI": ("o", "tab:cyan"),
    "compact": ("s", "tab:green"),
    "flip averaging": ("^", "tab:gray"),
    "two U-Nets": ("v", "tab:orange"),
    "two U-Nets with the cut": ("v", "tab:red"),
    "fine-tuned": ("D", "tab:purple"),
    "fine-tuned, with flip averaging": ("D", "tab:pink"),
}
SCANS, ROUNDS = 48, 3


def one_by_one(contender, images):
    for image in images:
        contender(image)


def milliseconds(study: Path, table: str) -> dict[str, list[float]]:
    cases = held_out(study, table)
    images = [data.load_image(cases[index * len(cases) // SCANS])[None] for index in range(SCANS)]
    found = contenders(study, table, TABLES[table][0])
    return take_turns(
        {name: partial(one_by_one, found[name], images) for name in MARKS if name in found}, SCANS, ROUNDS
    )


def draw(scores: dict, times: dict) -> None:
    figure, handles = Figure(figsize=(10, 4.2), layout="constrained"), {}
    for axes, (panel, (title, _)) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        axes.axhline(0, color="0.8", linewidth=1)
        for name, rounds in times[panel].items():
            row, time, (marker, colour) = scores[panel][name], statistics.median(rounds), MARKS[name]
            axes.vlines(time, *((row["low"], row["high"]) if name != BASE else (0, 0)), colour, alpha=0.4)
            (handles[name],) = axes.plot(time, row["mean"], marker, color=colour, markersize=7)
        axes.set(title=title, xlabel="milliseconds a scan", ylabel="change in Dice", xlim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    names = [name for name in MARKS if name in handles]
    figure.legend([handles[name] for name in names], names, loc="outside lower center", ncols=5, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": CHART.name}):
        figure.savefig(CHART, metadata={"Date": None})


def main(study: Path | None = None) -> None:
    if study:
        times = {panel: milliseconds(study, table) for panel, (_, table) in PANELS.items()}
        TIMES.write_text(json.dumps({"machine": describe_machine(), **times}) + "\n")
    draw(*(json.loads(path.read_text()) for path in (SCORES, TIMES)))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
