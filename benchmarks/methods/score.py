"""Scores a study's contenders on their test cases: python -m benchmarks.methods.score STUDY [TABLE...]

Each new contender adds a line to results/methods/TABLE.jsonl, so a study can be spread over days and machines.
"""

import json
import sys
from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import pandas as pd
import torch

import fapr_fast as fapr
from benchmarks.methods.contenders import BASE, alone, contenders, fitted
from fapr_fast import data, metrics, runs
from fapr_fast.ops.precision import low_precision
from fapr_fast.repair.confidence import is_drawn
from fapr_fast.repair.scans import resize
from fapr_fast.repair.specialists.losses import gross_miss

RESULTS = Path(__file__).parents[1] / "results/methods"
FOLDS = [f"breast{number}" for number in range(5)]
TRUE_ROUTES = "dice with true routes"
UNSPARED, CLEARED_UNSPARED = "dice, sparing none", "cleared, sparing none"
ADAPTED = ("reader", "compact", "compact-unaugmented", "fine-tuned")  # these are scored on BUSI too
ROUTES = ("routed", "missed", "rolled_back", "cleared")


def read(table: str) -> dict[str, dict]:
    path = RESULTS / f"{table}.jsonl"
    return {line["name"]: line for line in map(json.loads, path.read_text().splitlines())} if path.exists() else {}


def held_out(study: Path, name: str) -> list[data.Case]:
    return [case for case in fapr.read_cases(study / f"{name}.csv") if case.split == "test"]


def each_dice(contender, cases: list[data.Case]) -> list[float]:
    scores = (metrics.dice(contender(data.load_image(case)[None]), data.load_truth(case)[None]) for case in cases)
    return [round(score.item(), 4) for score in scores]


def scored_run(run: Path, cases: list[data.Case]) -> dict:
    """Each case's Dice, the verdict, the mean gain of each step, and the share of the scans on each route."""
    model, report, rows = fitted(run), runs.read_record(run)["report"], []
    names = (BASE, *model.step_names(), "rollback")
    for case in cases:
        result, truth = model(data.load_image(case)[None]), data.load_truth(case)[None]
        maps = zip(names, (*result.steps, result.probability), strict=True)
        routes = {name: getattr(result, name).item() for name in ROUTES}
        rows.append({name: metrics.dice(resize(mask, truth.shape[2:]), truth).item() for name, mask in maps} | routes)
    means = pd.DataFrame(rows).mean()
    return {
        "dice": [round(row[names[-1]], 4) for row in rows],
        "accepted": report["accepted"],
        "validation": [round(report[name], 4) for name in ("base_dice", "dice")],
        "steps": {after: round(means[after] - means[before], 5) for before, after in pairwise(names)},
        **{name: round(means[name], 4) for name in ROUTES},
    }


def about_cases(path: Path, cases: list[data.Case]) -> dict:
    twins = pd.read_csv(path).get("twin")
    about = {"group": [case.group for case in cases], "lesion": [int(data.load_truth(case).any()) for case in cases]}
    return about if twins is None else about | {"twin": twins.astype(int).tolist()}


class Entry(NamedTuple):
    """A contender in one table."""

    study: Path
    base: str
    cases: list[data.Case]
    contender: partial

    @property
    def folder(self) -> Path:
        return self.contender.args[-1]


def on_busi(entry: Entry) -> dict:
    return {"dice on BUSI": each_dice(entry.contender, held_out(entry.study, "busi"))}


def where_fitted(entry: Entry) -> dict:
    return {"base where fitted": base_dice_in_training(entry.study, entry.base, entry.folder.resolve())}


@cache
def base_dice_in_training(study: Path, base: str, run: Path) -> float:
    splits = runs.read_record(run)["cases"]
    cases = [case for case in fapr.read_cases(study / "busi.csv") if splits.get(case.name) == "train"]
    return round(fmean(each_dice(partial(alone, study / base), cases)), 4)


@low_precision()
def with_true_routes(entry: Entry) -> dict:
    """The most that a miss router could do: just the true gross misses take the recovery stage. No rollback."""
    model, dice, routed = fitted(entry.folder), [], 0
    for case in entry.cases:
        truth = data.load_truth(case)[None]
        output = model.base_output(resize(data.load_image(case)[None], model.base.size))
        missed = gross_miss(resize(output.probability, truth.shape[2:]), truth)
        repaired = model.repair.run(output.probability, output.features, missed).probability
        dice.append(round(metrics.dice(resize(repaired, truth.shape[2:]), truth).item(), 4))
        routed += missed.item()
    return {TRUE_ROUTES: dice, "true misses": routed}


@low_precision()
def sparing_none(entry: Entry) -> dict:
    """What the clearing would do if it went by the presence alone. Every scan is read."""
    model, dice, cleared = fitted(entry.folder), [], 0
    for case in entry.cases:
        image = data.load_image(case)[None]
        opinions = model.consensus.opinions(image, model.base_output(image))
        repaired = model.consensus.stages(opinions._replace(spared=False)).states[-1]
        dice.append(round(metrics.dice(repaired, data.load_truth(case)[None]).item(), 4))
        cleared += bool(is_drawn(opinions.prior) & ~is_drawn(repaired))
    return {UNSPARED: dice, CLEARED_UNSPARED: round(cleared / len(dice), 4)}


class Table(NamedTuple):
    base: str
    scored_on: str
    rivals: bool = False
    extras: tuple[tuple[str, Callable[[Entry], dict]], ...] = ()  # a contender, and more fields for it


TABLES = {
    "busi": Table("busi-base", "busi", rivals=True),
    "normal": Table("busi-base", "normal", extras=(("reader", sparing_none),)),
    "normal-elsewhere": Table("busi-base", "breast", extras=(("reader", sparing_none),)),
    "ddti": Table("ddti-base", "ddti", rivals=True),
    **{
        fold: Table("busi-base", fold, rivals=True, extras=tuple((name, on_busi) for name in ADAPTED)) for fold in FOLDS
    },
    "ablations": Table("busi-base", "ablations"),
    "ukan": Table("busi-ukan", "busi", rivals=True, extras=(("paper", where_fitted), ("paper", with_true_routes))),
    "ukan-128": Table("busi-ukan-128", "busi", extras=(("paper", where_fitted),)),
    "half": Table("half-ukan", "busi", extras=(("seen", where_fitted), ("unseen", where_fitted))),
    "random": Table("half-ukan", "random", extras=(("seen", where_fitted),)),
}


def score(study: Path, table: str) -> None:
    (base, on, rivals, extras), known = TABLES[table], read(table)
    cases = held_out(study, on)
    for name, contender in contenders(study, table, base).items():
        entry = Entry(study, base, cases, contender)
        folder = entry.folder
        is_run = (folder / runs.RECORD).exists()
        if name in known or not (is_run or name == BASE or rivals):
            continue
        line = {"name": name, **(scored_run(folder, cases) if is_run else {"dice": each_dice(contender, cases)})}
        if name == BASE:
            line |= about_cases(study / f"{on}.csv", cases)
        for measure in (measure for owner, measure in extras if owner == name):
            line |= measure(entry)
        if (folder / "history.csv").exists():
            line["training_seconds"] = round(pd.read_csv(folder / "history.csv").seconds.sum())
        with (RESULTS / f"{table}.jsonl").open("a") as file:
            print(json.dumps(line, separators=(",", ":")), file=file)


if __name__ == "__main__":
    RESULTS.mkdir(exist_ok=True)
    with torch.no_grad():
        for chosen in sys.argv[2:] or TABLES:
            score(Path(sys.argv[1]), chosen)
