"""Tables for spreadsheets."""

from pathlib import Path

import pandas as pd

from fapr_fast.audit.change import outcomes
from fapr_fast.audit.definition import ErrorRule, failure_modes
from fapr_fast.audit.scores import Scores
from fapr_fast.data import spreadsheet_text


def case_table(scores: Scores, rule: ErrorRule) -> pd.DataFrame:
    """A row for every image: what it is, its scores, and its metadata."""
    before, *after = scores.systems.values()
    table = scores.cases.assign(true_lesions=before.lesions, true_area=before.true_area)
    table["dice_before"], table["dice_after"] = before.dice, after[0].dice if after else None
    table = table.assign(**{f"dice_{name}": system.dice for name, system in list(scores.systems.items())[2:]})
    if after:
        table["outcome"] = outcomes(rule.errors(before), rule.errors(after[0]))
    for name, system in scores.systems.items():
        judged = system.assign(error=rule.errors(system), failure_mode=failure_modes(system, rule))
        known = judged.drop(columns=["dice", "lesions", "true_area"]).dropna(axis=1, how="all")
        table = table.join(known.add_suffix(f"_{name}"))
    for name, step in scores.steps.items():
        table[f"dice_{name}".replace(" ", "_").replace("-", "_")] = step.dice
    return table.merge(scores.metadata, left_index=True, right_index=True, suffixes=(None, "_metadata"))


def write_sheet(table: pd.DataFrame, path: Path) -> None:
    safe = table.map(lambda cell: spreadsheet_text(cell) if isinstance(cell, str) else cell)
    safe.rename(columns=spreadsheet_text).to_csv(path, index=False, lineterminator="\r\n")
