"""A CSV of cases, as spreadsheets save it."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, zip_longest
from pathlib import Path

from fapr_fast.data.case import SPLIT_SPELLINGS, Case, listing

_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 20
_NO_VALUE = {"", "-", "na", "n/a", "#n/a", "nan", "none", "null"}
_LONG_NAME = re.compile(r"(image|mask|prediction|split|group|case)(?:s|[ _]?(?:path|file|filename))")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def spreadsheet_text(text: str) -> str:
    """Keep a spreadsheet from running a cell as a formula."""
    is_formula = text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula and not _NUMBER.fullmatch(text) else text


def _records(lines: list[str], delimiter: str, start: int = 0) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        yield start + reader.line_num, [cell.strip() for cell in cells]


def _word(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", cell).lower().split())


def _column_names(cells: list[str]) -> list[str]:
    names = [_word(cell) for cell in cells]
    # Left as metadata, a column `Splits` would have its cases dealt out afresh.
    usual = [match[1] if (match := _LONG_NAME.fullmatch(name)) else name for name in names]
    return [short if usual.count(short) == 1 else name for name, short in zip(names, usual, strict=True)]


def _find_header(path: Path, lines: list[str], key_column: str) -> tuple[int, list[str], str]:
    """The header's line, its columns and the delimiter: the first row that has the key column."""
    for number, line in enumerate(islice(lines, _LINES_ABOVE_HEADER), 1):
        for delimiter in _DELIMITERS:
            columns = _column_names(next(_records([line], delimiter))[1])
            if key_column in columns:
                if repeated := [name for name, count in Counter(columns).items() if name and count > 1]:
                    raise ValueError(f"{path}, line {number}: more than one column is named {listing(repeated)}")
                return number, columns, delimiter
    first = next((line.strip() for line in lines if line.strip()), "")
    raise ValueError(
        f"{path} has no column named `{key_column}`: it " + (f"begins {first[:80]!r}" if first else "is empty")
    )


def read_rows(path: Path, key_column: str = "image", encoding: str = "utf-8") -> list[tuple[int, dict[str, str]]]:
    """Each row's line number, and its cells as text under lower-case column names."""
    try:
        lines = io.StringIO(path.read_text(encoding).removeprefix("\ufeff")).readlines()
        header_line, columns, delimiter = _find_header(path, lines, key_column)
        records = list(_records([*lines, "\n"], delimiter, header_line))
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"cannot read {path} as {encoding} text ({error}): save it as CSV UTF-8, or name its --encoding"
        ) from None
    except csv.Error as error:
        raise ValueError(f"{path} is not a readable CSV: {error}") from None
    if records[-1][1]:  # the added blank line was swallowed, and any number of rows with it
        raise ValueError(
            f"{path}: a quotation mark after line {records[-2][0] if records[1:] else header_line} is never closed"
        )
    rows = []
    for number, cells in records:
        if any(cells[len(columns) :]):
            raise ValueError(
                f"{path}, line {number}: {len(cells)} cells under {len(columns)} columns; "
                f"quote cells that hold {delimiter!r}"
            )
        if any(cells) and _column_names(cells) != columns:
            rows.append((number, {name: cell for name, cell in zip_longest(columns, cells, fillvalue="") if name}))
    return rows


def _case(row: dict[str, str], folder: Path) -> Case:
    def optional(column: str) -> str:
        cell = row.pop(column, "")
        return "" if cell.lower() in _NO_VALUE else cell

    def file(cell: str) -> Path:
        return folder / cell.replace("\\", "/")

    name, image = row.pop("case", ""), row.pop("image")
    mask, split, group, prediction = (optional(column) for column in ("mask", "split", "group", "prediction"))
    if not image:
        raise ValueError("the `image` cell is empty: name the scan's file, or delete the row")
    known_split = SPLIT_SPELLINGS.get(_word(split).rstrip("."))
    if split and not known_split:
        raise ValueError(f"the split {split!r} is none of train, val and test (leave it empty to have one drawn)")
    masks = (file(mask),) if mask else ()
    predicted = file(prediction) if prediction else None
    return Case(name, file(image), masks, known_split, group, predicted, row)


def read_table(path: Path, encoding: str) -> list[Case]:
    cases: dict[tuple[str, Path], Case] = {}
    for number, row in read_rows(path, "image", encoding):
        try:
            case = _case(row, path.parent)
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
