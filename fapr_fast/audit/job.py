"""The whole audit: from cases and predictions to a folder."""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from fapr_fast import __version__, runs
from fapr_fast.audit import features, page
from fapr_fast.audit.charts import charts_of
from fapr_fast.audit.definition import ErrorRule
from fapr_fast.audit.pathways import MASK_STAGES
from fapr_fast.audit.scores import Scores, development_groups
from fapr_fast.audit.sheets import case_table, write_sheet
from fapr_fast.audit.sources import CHECKSUM_DIGITS, describe_data, short_names
from fapr_fast.audit.steps import count_unlike_run
from fapr_fast.audit.summary import Json, Questions, summarise
from fapr_fast.audit.systems import Systems, gather
from fapr_fast.audit.tables import tables_of
from fapr_fast.bases import Base
from fapr_fast.bases.networks.folder import read_splits
from fapr_fast.bases.storage import recorded_splits
from fapr_fast.data import Case, Split, read_cases
from fapr_fast.data.splits import seen_by_base, unlabelled_test
from fapr_fast.devices import choose_device
from fapr_fast.files import require_new_folder, staged_folder
from fapr_fast.repair.method import Method


def audit(
    cases: Sequence[Case] | str | Path,
    before: str | Path | None = None,
    after: str | Path | Sequence[str | Path] | None = None,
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
    source: str | Path | None = None,
    progress: bool = False,
) -> Json:
    """Write report.html, summary.json, cases.csv, figures/ and tables/ to the new folder `out`, and return the summary.

    `before` is a folder of predictions, and `after` one or several; without `before`, the cases' own are used. `run`
    makes the masks that are not given, adds what each of its steps contributed, and marks the cases it was fitted on.
    A `base` from `train-base` marks its own. `source` is where a list of cases came from, for the page to name.
    """
    require_new_folder(out)
    questions = Questions(rule, [by] if isinstance(by, str) else by, cohort, stages, seed)
    afters = [after] if isinstance(after, str | Path) else list(after or ())
    if isinstance(cases, str | Path):
        source, cases = cases, read_cases(cases, skip=(before, *afters))
    if split != "test" and (unlabelled := unlabelled_test(cases)):
        cases = [case for case in cases if case.name not in unlabelled]
    if not cases:
        raise ValueError("there are no cases to audit")
    known = ["split", "group", *dict.fromkeys(name for case in cases for name in case.metadata)]
    for name in questions.columns():
        features.column_name(name, known)
    has_masks = before is not None or any(case.prediction for case in cases)
    model, about_run = (None, None) if run is None else _open_run(run, base, has_masks)
    base_cases = _base_cases(cases, run, base)
    # Before the split is picked: a test case may share its group with a training case.
    used = development_groups(cases, {*(base_cases or ()), *(() if run is None else runs.development_cases(run))})
    systems = gather(cases, before, afters, model, run, split)
    scores = systems.score({case.name for case in cases if case.group in used}, progress)
    differs = count_unlike_run(scores) if scores.steps else None
    # A run's record says nothing of masks that some other model made.
    is_on_record = not any(differs.values()) if differs else len(afters) <= (run is not None)
    scores = replace(scores, training_known=base_cases is not None and is_on_record)

    summary = summarise(scores, questions)
    summary["sources"] = {
        "version": __version__,
        "data": describe_data(source),
        "split": split,
        "masks": systems.labels,
        "run": None if run is None else _describe_run(run),
    }
    if about_run:
        summary["run"] = about_run | {"differs": differs}
    if about_run and model is None:
        summary["verdict"]["caveats"].append("The run's steps are left out: they need its base, given with --base.")
    with staged_folder(out) as folder:
        write_report(folder, summary, scores, systems, questions)
    return summary


def write_report(folder: Path, summary: Json, scores: Scores, systems: Systems, questions: Questions) -> None:
    tables, figures = tables_of(summary), charts_of(summary, scores.pair(), questions.rule)
    texts = {
        "report.html": page.render(summary, tables, figures, page.galleries(scores.pair(), systems, questions)),
        "summary.json": json.dumps(summary, indent=1, allow_nan=False),
        **{f"figures/{name}.svg": svg.decode() for name, svg in figures.items()},
        **{f"tables/{name}.tex": table.latex() for name, table in tables.items()},
    }
    for name, text in texts.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, "utf-8")
    for name, table in tables.items():
        write_sheet(table.sheet(), folder / f"tables/{name}.csv")
    write_sheet(case_table(scores, questions.rule), folder / "cases.csv")


def _describe_run(run: str | Path) -> Json:
    checksum = runs.read_record(run)["weights_sha256"][:CHECKSUM_DIGITS]
    return {"name": short_names({"run": run})["run"], "sha256": checksum}


def _base_cases(
    cases: Sequence[Case], run: str | Path | None, base: Base | str | Path | None
) -> Collection[str] | None:
    """The names of the cases that shaped the base, or None where they are not known."""
    recorded = (
        {} if base is None else read_splits(Path(base)) if isinstance(base, str | Path) else recorded_splits(base)
    )
    seen = seen_by_base(recorded, cases)
    if run is not None:
        return seen or seen_by_base(runs.read_record(run).get("base_cases") or {}, cases)
    if base is not None and seen is None:
        raise ValueError("without a run, a base only marks its training cases, and this one has no record of these")
    return seen


def _open_run(run: str | Path, base: Base | str | Path | None, has_masks: bool) -> tuple[Method | None, Json]:
    """A run on the user's own code still marks its cases when that code is not given, if the masks are."""
    record = runs.read_record(run)
    if base is None and has_masks and record["base"].get("kind") == "code":
        return None, {"method": record["method"], "accepted": record.get("report", {}).get("accepted", True)}
    model = runs.load(run, base=base).to(choose_device("auto", torch.device("cpu")))
    return model, {"method": model.name, "accepted": model.accepted}
