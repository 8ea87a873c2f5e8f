"""What a data set holds, and what would go wrong in training on it."""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor
from tqdm import tqdm

from fapr_fast.data import Case, duplicates, load_image, load_prediction, load_truth, overlay, read_cases
from fapr_fast.data.case import listing, printable
from fapr_fast.data.drawing import PREDICTED_COLOUR, REFERENCE_COLOUR
from fapr_fast.data.frames import FILE_FAULTS, Size
from fapr_fast.data.images import read_header
from fapr_fast.data.parallel import map_ahead
from fapr_fast.data.splits import copy_leaks, group_leaks, sharing, twin_leaks, unlabelled_test
from fapr_fast.data.table import spreadsheet_text
from fapr_fast.files import require_new_folder, staged_folder

SHEET_CASES, _SHEET_COLUMNS, _TILE, _CAPTION = 48, 8, 192, 14


class Finding(NamedTuple):
    """One case as it was read."""

    case: Case
    fault: str = ""
    size: Size | None = None
    encoding: str = ""
    mask_encodings: tuple[str, ...] = ()
    lesion_share: float | None = None  # of the pixels
    thumbnail: np.ndarray | None = None


@dataclass(frozen=True)
class Report:
    facts: list[str]
    cautions: list[str]  # worth a look
    problems: list[str]  # `fit` refuses these, or would train on less than was meant

    def __str__(self) -> str:
        cautions = (f"Caution: {caution}" for caution in self.cautions)
        problems = [f"Problem: {problem}" for problem in self.problems] or ["No problems."]
        return "\n".join([*self.facts, *cautions, *problems])


def check(
    source: str | Path,
    out: str | Path | None = None,
    *,
    cases: Iterable[Case] | None = None,
    predictions: str | Path | None = None,
    progress: bool = False,
) -> Report:
    """Read every case of `source`. The new folder `out` gets `overlays.png` and `findings.csv`.

    `predictions` is a folder of them. Pass `cases` too if they need other options of `read_cases`.
    """
    if out is not None:
        require_new_folder(out)
    cases = read_cases(source, predictions=predictions) if cases is None else list(cases)
    unlabelled = unlabelled_test(cases)
    inspected = map_ahead(lambda case: _inspect(case, case.name not in unlabelled), cases)
    findings = list(tqdm(inspected, "check", len(cases), unit="scan", disable=None if progress else True))
    readable = [finding.case for finding in findings if finding.thumbnail is not None]
    thumbnails = [finding.thumbnail for finding in findings if finding.thumbnail is not None]
    twins = duplicates.near_duplicates(thumbnails)
    twin_sets = [members for members in sharing(readable, twins.tolist()).values() if len(members) > 1]

    problems = _by_kind([finding.fault for finding in findings if finding.fault])
    if predictions is not None and (
        lacking := [case.name for case in cases if not case.prediction and case.split != "test"]
    ):
        problems.append(f"no prediction for {listing(lacking)}")
    problems += group_leaks(cases) + copy_leaks(readable, thumbnails)
    if {finding.lesion_share for finding in findings} - {None} == {0}:
        problems.append("every mask is empty")
    cautions = [f"{pair} look alike" for pair in twin_leaks(readable, twins)]
    if unlabelled:
        cautions.append(f"the {len(unlabelled)} test cases have no masks, so they cannot be scored")
    if inverted := [finding.case.name for finding in findings if (finding.lesion_share or 0) > 0.75]:
        cautions.append(f"masks that cover most of the image may be inverted: {listing(inverted)}")
    if out is not None:
        with staged_folder(out) as folder:
            _sheet(_sample(findings)).save(folder / "overlays.png")
            _write_findings(findings, twin_sets, folder / "findings.csv")
    return Report(_facts(findings, twin_sets), cautions, problems)


def _by_kind(faults: list[str]) -> list[str]:
    """One line for faults that differ only in their files and numbers, if there are more than three."""
    kinds = defaultdict(list)
    for fault in dict.fromkeys(map(printable, faults)):
        kinds[re.sub(r"\S*[/\\].*?\.\w+(?=[ :]|$)|\d+", "", fault)].append(fault)
    return [
        line
        for same in kinds.values()
        for line in ([f"{same[0]}. The same goes for {len(same) - 1} more files"] if same[3:] else same)
    ]


def _inspect(case: Case, labelled: bool) -> Finding:
    finding = Finding(case)
    try:
        header = read_header(case.image)
        finding = Finding(case, "", header.size, header.encoding, thumbnail=duplicates.thumbnail(load_image(case)))
        finding = finding._replace(mask_encodings=tuple(read_header(mask).encoding for mask in case.masks))
        finding = finding._replace(lesion_share=float(load_truth(case).numpy().mean()) if labelled else None)
        if case.prediction:
            load_prediction(case)
    except FILE_FAULTS as fault:
        return finding._replace(fault=printable(str(fault)))
    return finding


def _facts(findings: list[Finding], twin_sets: list[list[Case]]) -> list[str]:
    def tally(values: Iterable[str]) -> str:
        counts = Counter(filter(None, values)).most_common()
        return ", ".join(f"{count} {value}" for value, count in counts) or "none"

    def pairing(case: Case) -> str:
        return ("without a mask", "with one mask", "with several masks")[min(len(case.masks), 2)]

    cases = [finding.case for finding in findings]
    sizes = sorted({finding.size for finding in findings if finding.size}, key=lambda size: size[0] * size[1])
    extremes = dict.fromkeys(f"{width}x{height}" for height, width in sizes[:1] + sizes[-1:])
    empty = [finding.case.name for finding in findings if finding.lesion_share == 0]
    twins = [listing((case.name for case in members), limit=3) for members in twin_sets]
    predicted = sum(case.prediction is not None for case in cases)
    return [
        f"Cases: {len(cases)}, in {len({case.group for case in cases})} groups",
        f"Splits: {tally(case.split or 'to be drawn' for case in cases)}",
        f"Pairing: {tally(map(pairing, cases))}" + (f"; {predicted} with a prediction" if predicted else ""),
        f"Sizes: {' to '.join(extremes) or 'none'}",
        f"Image encodings: {tally(finding.encoding for finding in findings)}",
        f"Mask encodings: {tally(encoding for finding in findings for encoding in finding.mask_encodings)}",
        f"Empty masks: {len(empty)}" + (f" ({listing(empty)})" if empty else ""),
        f"Sets of near-duplicates: {len(twins)}" + (f" ({listing(twins, '; ')})" if twins else ""),
    ]


def _sample(findings: list[Finding]) -> list[Finding]:
    """One case of each kind of file, since a misreading affects a whole kind, and the rest evenly spread."""
    shown = [finding for finding in findings if finding.thumbnail is not None]
    kinds = {(finding.encoding, finding.mask_encodings, bool(finding.fault)): row for row, finding in enumerate(shown)}
    rows = list(kinds.values())[:SHEET_CASES]
    others = np.setdiff1d(np.arange(len(shown)), rows)
    rows += others[np.linspace(0, len(others) - 1, min(len(others), SHEET_CASES - len(rows)), dtype=int)].tolist()
    return [shown[row] for row in sorted(rows)]


def _sheet(findings: Sequence[Finding]) -> Image.Image:
    rows = max(1, -(-len(findings) // _SHEET_COLUMNS))
    sheet = Image.new("RGB", (_SHEET_COLUMNS * _TILE, rows * (_TILE + _CAPTION)))
    for index, finding in enumerate(findings):
        case, (row, column) = finding.case, divmod(index, _SHEET_COLUMNS)
        masks: dict[str, Tensor] = {} if finding.lesion_share is None else {REFERENCE_COLOUR: load_truth(case)}
        if case.prediction and not finding.fault:
            masks[PREDICTED_COLOUR] = load_prediction(case)
        tile = Image.new("RGB", (_TILE, _TILE + _CAPTION))
        tile.paste(ImageOps.pad(overlay(load_image(case), masks), (_TILE - 2, _TILE - 2)), (1, _CAPTION))
        ImageDraw.Draw(tile).text((2, 1), case.name, "red" if finding.fault else "white")
        sheet.paste(tile, (column * tile.width, row * tile.height))
    return sheet


def _write_findings(findings: list[Finding], twin_sets: list[list[Case]], path: Path) -> None:
    first_twin = {case.name: members[0].name for members in twin_sets for case in members}
    with path.open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["case", "split", "group", "width", "height", "masks", "lesion_share", "twin_set", "fault"])
        for finding in findings:
            case, (height, width) = finding.case, finding.size or (None, None)
            row = [case.name, case.split, case.group, width, height, len(case.masks), finding.lesion_share]
            row += [first_twin.get(case.name), finding.fault]
            table.writerow([spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in row])
