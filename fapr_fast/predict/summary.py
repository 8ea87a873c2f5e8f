"""What is reported of each scan, in `summary.csv`, and of them all."""

import csv
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fapr_fast.data import spreadsheet_text
from fapr_fast.data.case import listing, printable
from fapr_fast.metrics import HARD_DICE
from fapr_fast.predict.scans import Failure

Stage = Literal["base", "repaired"]

TABLE = "summary.csv"
COLUMNS = ("case", "confidence", "change", "routed", "cleared", "flag", "lesions", "area_px", "area_mm2", "longest_mm")


class Finding(NamedTuple):
    case: str
    confidence: float
    change: float  # 1 minus the Dice with the base's mask
    routed: bool
    cleared: bool
    flag: str
    lesions: int
    area_px: int
    area_mm2: float | None
    longest_mm: float | None
    dice: float | None  # with the reference mask
    normal: bool  # the reference is empty
    unscored: str  # why the reference could not be read


@dataclass
class Summary:
    stage: Stage  # whose masks were written
    written: int = 0
    failed: dict[str, str] = field(default_factory=dict)  # case: why no mask was written
    unscored: dict[str, str] = field(default_factory=dict)  # case: why its reference mask could not be read
    dice: dict[str, float] = field(default_factory=dict)  # case: 0 to 1
    normal: set[str] = field(default_factory=set)  # scored cases whose reference is empty
    cleared: list[str] = field(default_factory=list)  # the base drew something, and the repair removed it all
    flagged: dict[str, str] = field(default_factory=dict)  # case: why it keeps the base's mask
    doubtful: int = 0  # masks with a confidence under HARD_DICE
    page: Path | None = None

    def add(self, finding: Finding | Failure) -> None:
        if isinstance(finding, Failure):
            self.failed[finding.case.name] = finding.reason
            return
        self.written += 1
        self.doubtful += finding.confidence < HARD_DICE
        if finding.dice is not None:
            self.dice[finding.case] = finding.dice
        if finding.normal:
            self.normal.add(finding.case)
        if finding.unscored:
            self.unscored[finding.case] = finding.unscored
        if finding.cleared:
            self.cleared.append(finding.case)
        if finding.flag:
            self.flagged[finding.case] = finding.flag

    def sentences(self) -> list[str]:
        lines = [f"Wrote {self.written} {self.stage} masks."]
        if lesions := [dice for name, dice in self.dice.items() if name not in self.normal]:
            lines.append(f"Dice {100 * statistics.fmean(lesions):.1f} on {len(lesions)} scans with a lesion.")
        if self.normal:
            empty = sum(self.dice[name] == 1 for name in self.normal)
            lines.append(f"{empty} of {len(self.normal)} normal scans were left empty.")
        if self.doubtful:
            lines.append(f"Confidence is under {HARD_DICE} for {self.doubtful} of them.")
        if self.cleared:
            lines.append(f"The repair cleared {len(self.cleared)} that the base had drawn on: {listing(self.cleared)}.")
        for flag in sorted(set(self.flagged.values())):
            names = [name for name, own in self.flagged.items() if own == flag]
            lines.append(f"Flagged {len(names)} ({flag}) and kept the base's mask: {listing(names)}.")
        if self.failed:
            lines.append(f"No mask could be made for {len(self.failed)}: {listing(self.failed)}.")
        return [printable(line) for line in lines]

    def __str__(self) -> str:
        advice = [printable(f"Open {self.page} to see the least trusted masks first.")] if self.page else []
        return "\n".join(self.sentences() + advice)


@contextmanager
def open_table(folder: Path) -> Iterator[Any]:
    with (folder / TABLE).open("w", newline="", encoding="utf-8") as file:
        table = csv.DictWriter(file, COLUMNS)
        table.writeheader()
        yield table


def table_row(finding: Finding | Failure) -> dict[str, Any]:
    if isinstance(finding, Failure):
        return {"case": _cell(finding.case.name), "flag": "no mask"}
    return {column: _cell(getattr(finding, column)) for column in COLUMNS}


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return spreadsheet_text(printable(value))
    return round(value, 4) if isinstance(value, float) else value
