"""The whole audit: from cases and predictions to a folder."""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from fapr_fast import runs
from fapr_fast.audit import features, page
from fapr_fast.audit.definition import ErrorRule
from fapr_fast.audit.pathways import MASK_STAGES
from fapr_fast.audit.scores import development_groups, score_cases
from fapr_fast.audit.sheets import case_table, write_sheet
from fapr_fast.audit.steps import count_unlike_run, score_steps
from fapr_fast.audit.summary import Json, Questions, summarise
from fapr_fast.bases import Base
from fapr_fast.bases.networks.folder import read_splits
from fapr_fast.bases.storage import recorded_splits
from fapr_fast.data import Case, Split, read_cases, with_predictions
from fapr_fast.data.splits import seen_by_base
from fapr_fast.devices import choose_device
from fapr_fast.files import require_new_folder, staged_folder
from fapr_fast.predict import in_split
from fapr_fast.repair.method import Method


def audit(
    cases: Sequence[Case] | str | Path,
    before: str | Path | None = None,
    after: str | Path | None = None,
    *,
    out: str | Path,
    run: str | Path | None = None,
    base: Base | str | Path | None = None,
    split: Split | None = None,
    rule: ErrorRule = ErrorRule(),  # noqa: B008 (frozen)
    by: Sequence[str] | str = (),
    cohort: str | None = None,
    stages: Sequence[str] = MASK_STAGES,
    seed: int = 0,
    progress: bool = False,
) -> Json:
    """Write report.html, summary.json and cases.csv to the new folder `out`, and return the summary.

    `before` and `after` are folders of predictions; without `before`, the cases' own are used. `run` adds what each
    of its steps contributed, and marks the cases it was fitted on. A `base` from `train-base` marks its own.
    """
    require_new_folder(out)
    questions = Questions(rule, [by] if isinstance(by, str) else by, cohort, stages, seed)
    cases = read_cases(cases, skip=(before, after)) if isinstance(cases, str | Path) else cases
    known = ["split", "group", *dict.fromkeys(name for case in cases for name in case.metadata)]
    for name in questions.columns():
        features.column_name(name, known)
    model, about_run = (None, None) if run is None else _open_run(run, base)
    base_cases = _base_cases(cases, run, base)
    # Before the split is picked: a test case may share its group with a training case.
    used = development_groups(cases, {*(base_cases or ()), *(() if run is None else runs.development_cases(run))})
    systems = {"before": cases if before is None else with_predictions(cases, before, split)}
    if after is not None:
        systems["after"] = with_predictions(cases, after, split)
    if split is not None:
        systems = {name: in_split(list(own), split, Path(run) if run else None) for name, own in systems.items()}

    scores = score_cases(systems, {case.name for case in cases if case.group in used}, progress)
    scores = replace(scores, training_known=base_cases is not None and (run is not None or after is None))
    if model is not None:
        scores = replace(scores, steps=score_steps(model, systems["before"], progress))
    summary = summarise(scores, questions)
    if about_run:
        summary["run"] = about_run | {"differs": count_unlike_run(scores) if scores.steps else None}
    if about_run and model is None:
        summary["verdict"]["caveats"].append("The run's steps are left out: they need its base, given with --base.")
    with staged_folder(out) as folder:
        (folder / "report.html").write_text(page.render(summary, scores, systems, questions), "utf-8")
        (folder / "summary.json").write_text(json.dumps(summary, indent=1, allow_nan=False), "utf-8")
        write_sheet(case_table(scores, rule), folder / "cases.csv")
    return summary


def _base_cases(
    cases: Sequence[Case], run: str | Path | None, base: Base | str | Path | None
) -> Collection[str] | None:
    """The names of the cases that shaped the base, or None where they are not known."""
    recorded = (
        {} if base is None else read_splits(Path(base)) if isinstance(base, str | Path) else recorded_splits(base)
    )
    seen = seen_by_base(recorded, cases)
    if run is not None:
        return seen or runs.read_record(run).get("base_cases")
    if base is not None and seen is None:
        raise ValueError("without a run, a base only marks its training cases, and this one has no record of these")
    return seen


def _open_run(run: str | Path, base: Base | str | Path | None) -> tuple[Method | None, Json]:
    """A run on the user's own code still marks its cases when that code is not given."""
    record = runs.read_record(run)
    if base is None and record["base"].get("kind") == "code":
        return None, {"method": record["method"], "accepted": record.get("report", {}).get("accepted", True)}
    model = runs.load(run, base=base).to(choose_device("auto", torch.device("cpu")))
    return model, {"method": model.name, "accepted": model.accepted}
