"""Which cases the page shows, and their pictures."""

import io

import pandas as pd
import torch
import torch.nn.functional as F
from PIL import Image

from fapr_fast.audit.definition import ErrorRule
from fapr_fast.audit.scores import Scores
from fapr_fast.data import Case, load_image, load_truth, overlay
from fapr_fast.data.drawing import PREDICTED_COLOUR, REFERENCE_COLOUR
from fapr_fast.repair.scans import resize

CASES_IN_A_ROW = 4
THUMBNAIL_SIDE = 256


def choose(scores: Scores, rule: ErrorRule, seed: int) -> dict[str, pd.Index]:
    """The extremes, and correct cases drawn at random so that the extremes are not all that a reader sees."""
    before, *after = scores.systems.values()
    latest, lesion = [before, *after][-1], ~scores.cases.normal
    errors, chosen = rule.errors(latest), {}
    if after:
        change = (latest.dice - before.dice)[lesion & ~before.missing & ~latest.missing]
        chosen["Most helped"] = change[change > 0].nlargest(CASES_IN_A_ROW)
        chosen["Most harmed"] = change[change < 0].nsmallest(CASES_IN_A_ROW)
    correct = latest.dice[lesion & ~errors]
    chosen["Lowest Dice"] = latest.dice[lesion & errors & ~latest.missing].nsmallest(CASES_IN_A_ROW)
    chosen["Correct, drawn at random"] = correct.sample(min(CASES_IN_A_ROW, len(correct)), random_state=seed % 2**32)
    drawn = latest.predicted_area[~lesion & (latest.predicted_area > 0)]
    chosen["Largest drawn on normal scans"] = drawn.nlargest(CASES_IN_A_ROW)
    return {title: rows.index for title, rows in chosen.items() if len(rows)}


def outlined(case: Case, prediction: torch.Tensor | None, longest_side: int) -> Image.Image:
    """The scan with its reference and a prediction. Outlines are drawn after resizing, to stay sharp."""
    image, truth = load_image(case), load_truth(case)
    scale = longest_side / max(image.shape[1:])
    size = tuple(max(1, round(side * scale)) for side in image.shape[1:])
    masks = {REFERENCE_COLOUR: truth, PREDICTED_COLOUR: prediction}
    shown = {colour: F.adaptive_max_pool2d(mask.float(), size) for colour, mask in masks.items() if mask is not None}
    return overlay(resize(image[None], size)[0], shown)


def thumbnail(case: Case, prediction: torch.Tensor | None) -> bytes:
    file = io.BytesIO()
    outlined(case, prediction, THUMBNAIL_SIDE).save(file, "JPEG", quality=88, subsampling=0)
    return file.getvalue()
