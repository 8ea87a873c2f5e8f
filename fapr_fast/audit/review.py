"""A blinded review sheet: drawing it, and reading it back."""

import json
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import pandas as pd

from fapr_fast.audit.definition import ErrorRule
from fapr_fast.audit.gallery import outlined
from fapr_fast.audit.sampling import draw_sample, review_probabilities, weighted_estimate
from fapr_fast.audit.scores import predicted_mask, score_cases
from fapr_fast.audit.sheets import write_sheet
from fapr_fast.data import Case, load_truth
from fapr_fast.data.case import listing
from fapr_fast.data.drawing import PREDICTED_COLOUR, REFERENCE_COLOUR
from fapr_fast.data.table import read_rows
from fapr_fast.files import require_new_folder, staged_folder
from fapr_fast.metrics import Interval

CATEGORIES = (
    "none",
    "reference mismatch",
    "evidence unavailable",
    "evidence missed",
    "mimic",
    "acquisition",
    "aggregation",
    "threshold",
    "routing",
    "response",
)
KEY, FOR_REVIEWERS = "key.json", "for_reviewers"
PICTURE_SIDE = 512
_GUIDE = f"""Each row of sheet.csv has a picture.
The reference is outlined in {REFERENCE_COLOUR}, the prediction in {PREDICTED_COLOUR}.
Fill in every row:

reviewer  your name (left empty, the sheet is one reviewer)
category  the primary cause of any fault, one of: {", ".join(CATEGORIES)}
harm      a number, 0 for none, on the scale that your team has agreed
"""


class Rating(NamedTuple):
    category: str
    harm: float
    note: str


class Review(NamedTuple):
    cases: int
    reviewed: int
    harm: Interval
    categories: dict[str, Interval]  # shares of all cases
    disagreements: dict[str, dict[str, Rating]]  # by case, then by reviewer


def draw_review(
    cases: Sequence[Case],
    out: str | Path,
    size: int = 50,
    error_weight: float = 4,
    rule: ErrorRule = ErrorRule(),  # noqa: B008 (frozen)
    seed: int = 0,
) -> int:
    """Draw about `size` of the cases, which have predictions, and return how many were drawn.

    `out`/for_reviewers holds no name, score or metadata, and its order is random. `out`/key.json unblinds it.
    """
    require_new_folder(out)
    chances = review_probabilities(
        rule.errors(score_cases({"predictions": cases}).systems["predictions"]), size, error_weight
    )
    drawn = np.random.default_rng([seed, 1]).permutation(np.flatnonzero(draw_sample(chances, seed))).tolist()
    if not drawn:
        raise ValueError("the draw came out empty: ask for a larger size")
    # The tag keeps one review's sheet from being read with another's key.
    tag = zlib.crc32(repr([cases[row].name for row in drawn]).encode())
    item_of = {row: f"r{tag:08x}-{number:04d}" for number, row in enumerate(drawn, 1)}
    key = [
        {"case": case.name, "group": case.group, "probability": chance, "item": item_of.get(row)}
        for row, (case, chance) in enumerate(zip(cases, chances.tolist(), strict=True))
    ]
    sheet = pd.DataFrame({"item": item_of.values(), "picture": [f"{item}.png" for item in item_of.values()]})
    with staged_folder(out) as folder:
        (folder / KEY).write_text(json.dumps(key, indent=1), "utf-8")
        (blinded := folder / FOR_REVIEWERS).mkdir()
        (blinded / "README.txt").write_text(_GUIDE, "utf-8")
        write_sheet(sheet.assign(reviewer="", category="", harm="", note=""), blinded / "sheet.csv")
        for row, item in item_of.items():
            prediction = predicted_mask(cases[row], load_truth(cases[row]))
            outlined(cases[row], prediction, PICTURE_SIDE).save(blinded / f"{item}.png", compress_level=1)
    return len(drawn)


def read_review(
    folder: str | Path, sheets: Iterable[str | Path] = (), seed: int = 0, encoding: str = "utf-8"
) -> Review:
    """Weighted estimates from filled sheets; by default, the one that was drawn. An item's reviewers count equally."""
    key = json.loads((Path(folder) / KEY).read_text("utf-8"))
    case_of = {entry["item"]: entry["case"] for entry in key if entry["item"]}
    ratings = _ratings([*map(Path, sheets)] or [Path(folder) / FOR_REVIEWERS / "sheet.csv"], case_of, encoding)
    if unrated := sorted(case_of.keys() - ratings.keys()):
        raise ValueError(f"every drawn item needs a rating, or the estimate is biased: {listing(unrated)} have none")
    rated = [list(ratings.get(entry["item"], {}).values()) for entry in key]

    def estimate(value: Callable[[Rating], float]) -> Interval:
        values = [fmean(map(value, own)) if own else math.nan for own in rated]
        chances, groups = ([entry[field] for entry in key] for field in ("probability", "group"))
        mean, low, high = weighted_estimate(values, [*map(bool, rated)], chances, groups, seed)
        return Interval(mean, max(low, 0), high)

    def share_of(category: str) -> Interval:
        return estimate(lambda rating: rating.category == category)

    named = {rating.category for own in rated for rating in own}
    return Review(
        len(key),
        len(case_of),
        estimate(lambda rating: rating.harm),
        {category: share_of(category) for category in CATEGORIES[1:] if category in named},
        {case_of[item]: own for item, own in ratings.items() if len({rating[:2] for rating in own.values()}) > 1},
    )


def _ratings(sheets: Sequence[Path], items: Container[str], encoding: str) -> dict[str, dict[str, Rating]]:
    ratings: dict[str, dict[str, Rating]] = defaultdict(dict)
    for path in sheets:
        for line, row in read_rows(path, "item", encoding):
            item, reviewer = row["item"], row.get("reviewer") or str(path)
            if not row.get("category") and not row.get("harm"):
                continue
            try:
                if item not in items:
                    raise ValueError(f"{item!r} is not an item of this review")
                if reviewer in ratings[item]:
                    raise ValueError(f"{reviewer} has rated {item} already")
                ratings[item][reviewer] = _rating(row)
            except ValueError as error:
                raise ValueError(f"{path}, line {line}: {error}") from None
    return ratings


def _rating(row: dict[str, str]) -> Rating:
    category, harm = " ".join(row.get("category", "").lower().split()), row.get("harm", "")
    if category not in CATEGORIES:
        raise ValueError(f"the category {category!r} is none of: {', '.join(CATEGORIES)}")
    # "1,5" is a decimal comma, but "1,500" could be either.
    if not re.fullmatch(r"\d+(\.\d*|,\d{1,2})?|\.\d+", harm):
        raise ValueError(f"the harm must be a number, 0 or more, not {harm!r}")
    return Rating(category, float(harm.replace(",", ".")), row.get("note", ""))
