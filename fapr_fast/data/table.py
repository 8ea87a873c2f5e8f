"""A CSV or a workbook of cases, as spreadsheets save it."""

import csv
import functools
import io
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, zip_longest
from pathlib import Path

from fapr_fast.data.case import Case, listing, name_key, split_named
from fapr_fast.data.columns import FILE_ENDING, NO_VALUE, plain_role, roles_of
from fapr_fast.data.files import visible_files
from fapr_fast.data.folders import Layout
from fapr_fast.data.frames import decoding
from fapr_fast.data.names import stem_of
from fapr_fast.data.sampling import one_truth

SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm")

_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 20
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")

_Record = tuple[int, list[str]]  # a line's number, and its cells
_Row = tuple[int, dict[str, str]]


def spreadsheet_text(text: str) -> str:
    """Keep a spreadsheet from running a cell as a formula."""
    is_formula = text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula and not _NUMBER.fullmatch(text) else text


def _heading(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", cell).split())


def _as_header(record: _Record, key: str) -> tuple[bool, int, int]:
    """The header is the first row that has the key column, or else the first of the widest."""
    number, cells = record
    width = sum(map(bool, cells))
    has_key = any(name_key(key) in (name_key(heading), plain_role(heading)) for heading in map(_heading, cells))
    return has_key, min(width, 2) if has_key else width, -number


def _csv_records(path: Path, key: str, encoding: str) -> list[_Record]:
    def records(lines: list[str], delimiter: str, start: int) -> Iterator[_Record]:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        return ((start + reader.line_num, [cell.strip() for cell in cells]) for cells in reader)

    try:
        lines = io.StringIO(path.read_text(encoding).removeprefix("\ufeff")).readlines()
        tried = [
            (next(records([line], delimiter, number)), delimiter)
            for number, line in enumerate(lines[:_LINES_ABOVE_HEADER])
            for delimiter in _DELIMITERS
        ]
        (start, _), delimiter = max(tried, key=lambda one: _as_header(one[0], key), default=((1, []), ","))
        found = list(records([*lines[start - 1 :], "\n"], delimiter, start - 1))
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"cannot read {path} as {encoding} text ({error}): save it as CSV UTF-8, or name its --encoding"
        ) from None
    except csv.Error as error:
        raise ValueError(f"{path} is not a readable CSV: {error}") from None
    if found[-1][1]:  # the added blank line was swallowed, and any number of rows with it
        raise ValueError(f"{path}: a quotation mark after line {found[-2][0] if found[1:] else start} is never closed")
    return found


def _workbook_records(path: Path, key: str) -> list[_Record]:
    import openpyxl

    def records(sheet: "openpyxl.worksheet.worksheet.Worksheet") -> Iterator[_Record]:
        sheet.reset_dimensions()  # some writers state them wrongly
        for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
            yield number, ["" if value is None else str(value).strip() for value in values]

    with decoding(path), path.open("rb") as file:
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        tried = [
            (_as_header(top, key), sheet) for sheet in sheets for top in islice(records(sheet), _LINES_ABOVE_HEADER)
        ]
        if len(titles := {sheet.title for (has_key, *_), sheet in tried if has_key}) > 1:
            raise ValueError(
                f"the sheets {listing(sorted(titles))} all list cases: put them in one, with a `split` column"
            )
        (*_, above), sheet = max(tried, key=lambda one: one[0], default=((False, 0, -1), sheets[0]))
        return list(islice(records(sheet), -above - 1, None))


def _rows(path: Path, key: str, encoding: str) -> tuple[list[str], list[_Row]]:
    is_workbook = path.suffix.lower() in (".xlsx", ".xlsm")
    records = _workbook_records(path, key) if is_workbook else _csv_records(path, key, encoding)
    if not records or not any(headings := [_heading(cell) for cell in records[0][1]]):
        raise ValueError(f"{path} is empty")
    if repeated := [name for name, count in Counter(map(str.lower, headings)).items() if name and count > 1]:
        raise ValueError(f"{path}, line {records[0][0]}: more than one column is named {listing(repeated)}")
    rows = []
    for number, cells in records[1:]:
        if any(cells[len(headings) :]) and not is_workbook:
            raise ValueError(
                f"{path}, line {number}: {len(cells)} cells under {len(headings)} columns; "
                "quote cells that hold the separator"
            )
        if any(cells) and [_heading(cell).lower() for cell in cells] != [name.lower() for name in headings]:
            rows.append((number, {name: cell for name, cell in zip_longest(headings, cells, fillvalue="") if name}))
    return list(filter(None, headings)), rows


def read_rows(path: Path, key_column: str = "image", encoding: str = "utf-8") -> list[_Row]:
    """Each row's line number, and its cells as text under lower-case column names."""
    headings, rows = _rows(path, key_column, encoding)
    if key_column not in map(str.lower, headings):
        raise ValueError(f"{path} has no column named `{key_column}`, but {listing(headings)}")
    return [(number, {name.lower(): cell for name, cell in row.items()}) for number, row in rows]


def read_table(
    path: Path, encoding: str, columns: Mapping[str, Sequence[str]], layout: Callable[[], Layout], by_pattern: bool
) -> list[Case]:
    """`layout` reads the table's folder, for rows that give their scans' names and not their paths."""
    headings, rows = _rows(path, (columns.get("image") or ["image"])[0], encoding)
    try:
        roles = roles_of({heading: [row[heading] for _, row in rows] for heading in headings}, columns)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    image = roles["image"][0]
    by_name = by_pattern or (
        ("image" in columns or image.lower() != "image")
        and not any((path.parent / row[image].replace("\\", "/")).is_file() for _, row in rows)
    )
    finder = _Finder(path.parent, by_name, functools.cache(layout), by_pattern)
    cases: dict[tuple[str, Path], Case] = {}
    kinds = []
    for number, row in rows:
        try:
            masks = {heading: finder.files(row[heading]) for heading in roles.get("mask", ())}
            kinds.append({heading: paths for heading, paths in masks.items() if paths})
            case = _case(row, roles, finder, tuple(path for paths in masks.values() for path in paths))
            cases[case.name, case.image] = _merged(cases.get((case.name, case.image), case), case)
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if "mask" not in columns and one_truth(kinds):
        choices = " or ".join(f"--column 'mask={heading}'" for heading in roles["mask"])
        raise ValueError(f"{path} lists masks of several kinds: add {choices}, or several to unite them")
    return list(cases.values())


class _Finder:
    """The files that cells name: by their paths, or `by_name` anywhere under the table's folder."""

    def __init__(self, folder: Path, by_name: bool, layout: Callable[[], Layout], by_pattern: bool) -> None:
        self.folder, self.by_name = folder, by_name
        self.masks = functools.cache(lambda: {case.image: case.masks for case in layout().cases})
        self.named: dict[str, set[Path]] = defaultdict(set)
        ids = layout().ids if by_pattern else {}
        for path in {*visible_files(folder), *ids} if by_name else ():
            for name in (path.name, stem_of(path), ids.get(path, path.name)):
                self.named[name_key(name)].add(path)

    def file(self, cell: str, role: str) -> Path:
        path = self.folder / cell.replace("\\", "/")
        found = set() if not self.named or path.is_file() else self.named.get(name_key(cell), set())
        if len(found) > 1 and role != "prediction":  # a scan and its mask may bear one name
            scans = found & self.masks().keys()
            found = (
                scans if role == "image" else {mask for scan in scans for mask in self.masks()[scan]} & found
            ) or found
        if len(found) > 1:
            raise ValueError(f"{cell!r} could be {listing(sorted(found))}: choose with --images and --masks")
        return next(iter(found), path)

    def files(self, cell: str) -> list[Path]:
        cells = re.sub(rf"({FILE_ENDING})\s*[&;|,]\s*(?=.)", "\\1\n", cell, flags=re.IGNORECASE).split("\n")
        return [self.file(one, "mask") for one in cells if one.lower() not in NO_VALUE]


def _case(row: dict[str, str], roles: Mapping[str, list[str]], finder: _Finder, masks: tuple[Path, ...]) -> Case:
    cells = {role: row[headings[0]] for role, headings in roles.items()}
    split, group, prediction = (
        "" if (cell := cells.get(role, "")).lower() in NO_VALUE else cell for role in ("split", "group", "prediction")
    )
    if not cells["image"]:
        raise ValueError("the `image` cell is empty: name the scan's file, or delete the row")
    if split and not split_named(split):
        raise ValueError(f"the split {split!r} is none of train, val and test (leave it empty to have one drawn)")
    files = {heading for role in ("image", "mask", "prediction") for heading in roles.get(role, ())}
    metadata = {
        heading.lower(): cell for heading, cell in row.items() if heading not in files and not plain_role(heading)
    }
    metadata |= {"spacing": cells["spacing"]} if "spacing" in cells else {}
    image = finder.file(cells["image"], "image")
    masks = finder.masks().get(image, ()) if finder.by_name and "mask" not in roles else masks
    predicted = finder.file(prediction, "prediction") if prediction else None
    return Case(cells.get("case", ""), image, masks, split_named(split), group, predicted, metadata)


def _merged(first: Case, again: Case) -> Case:
    """One image on several rows is one case, with a mask from each."""
    for column in ("split", "group", "prediction"):
        if (before := getattr(first, column)) != (now := getattr(again, column)):
            raise ValueError(f"{again.image} is listed twice, with the {column} {before} and then {now}")
    return first if first is again else replace(first, masks=tuple(dict.fromkeys(first.masks + again.masks)))
