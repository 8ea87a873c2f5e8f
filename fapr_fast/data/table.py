"""A CSV of cases, as spreadsheets save it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from fapr_fast.data.case import SPLIT_SPELLINGS, Case, listing

_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 20
_NO_VALUE = {"", "-", "na", "n/a", "#n/a", "nan", "none", "null"}
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def spreadsheet_text(text: str) -> str:
    """Keep a spreadsheet from running a cell as a formula."""
    is_formula = text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula and not _NUMBER.fullmatch(text) else text


def _rows(lines: list[str], delimiter: str, start: int = 0) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        yield start + reader.line_num, [cell.strip() for cell in cells]


def _column_names(cells: list[str]) -> list[str]:
    return [" ".join(cell.lower().split()) for cell in cells]


def _find_header(path: Path, lines: list[str]) -> tuple[int, list[str], str]:
    """The header's line, its columns and the delimiter: the first row that has a column `image`."""
    for number, line in enumerate(islice(lines, _LINES_ABOVE_HEADER), 1):
        for delimiter in _DELIMITERS:
            columns = _column_names(next(_rows([line], delimiter))[1])
            if "image" in columns:
                if repeated := [name for name, count in Counter(columns).items() if name and count > 1]:
                    raise ValueError(f"{path}, line {number}: more than one column is named {listing(repeated)}")
                return number, columns, delimiter
    first = next((line.strip() for line in lines if line.strip()), "")
    raise ValueError(f"{path} has no column named `image`: it begins {first[:80]!r}")


def _case(row: dict[str, str], folder: Path) -> Case:
    def optional(column: str) -> str:
        cell = row.pop(column, "")
        return "" if cell.lower() in _NO_VALUE else cell

    def file(cell: str) -> Path:
        return folder / cell.replace("\\", "/")

    name, image = row.pop("case", ""), row.pop("image")
    mask, split, group, prediction = (optional(column) for column in ("mask", "split", "group", "prediction"))
    if not image:
        raise ValueError("the `image` cell is empty")
    if split and split.lower() not in SPLIT_SPELLINGS:
        raise ValueError(f"the split {split!r} is none of train, val and test (leave it empty to have one drawn)")
    masks = (file(mask),) if mask else ()
    predicted = file(prediction) if prediction else None
    return Case(name, file(image), masks, SPLIT_SPELLINGS.get(split.lower()), group, predicted, row)


def read_table(path: Path, encoding: str) -> list[Case]:
    try:
        text = path.read_text(encoding).removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"cannot read {path} as {encoding} text ({error}): save it as CSV UTF-8, or name its --encoding"
        ) from None
    lines = io.StringIO(text).readlines()
    cases: dict[tuple[str, Path], Case] = {}
    try:
        header_line, columns, delimiter = _find_header(path, lines)
        rows = list(_rows(lines, delimiter, header_line))
    except csv.Error as error:
        raise ValueError(f"{path} is not a readable CSV: {error}") from None
    for number, cells in rows:
        if not any(cells) or _column_names(cells) == columns:
            continue
        try:
            if any(cells[len(columns) :]):
                raise ValueError(
                    f"{len(cells)} cells under {len(columns)} columns: quote cells that hold {delimiter!r}"
                )
            cells += [""] * (len(columns) - len(cells))
            case = _case({name: cell for name, cell in zip(columns, cells, strict=False) if name}, path.parent)
            cases[case.name, case.image] = _merged(cases.get((case.name, case.image), case), case)
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    return list(cases.values())


def _merged(first: Case, again: Case) -> Case:
    """One image on several rows is one case, with a mask from each."""
    for column in ("split", "group", "prediction"):
        if (before := getattr(first, column)) != (now := getattr(again, column)):
            raise ValueError(f"{again.image} is listed twice, with the {column} {before} and then {now}")
    return first if first is again else replace(first, masks=tuple(dict.fromkeys(first.masks + again.masks)))
