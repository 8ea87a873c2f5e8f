"""The scores of a run's masks after each of its steps."""

import copy
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import pandas as pd
import torch
from tqdm import tqdm

from fapr_fast.audit.scores import Scores, score_row
from fapr_fast.data import Case, load_image, load_prediction, load_truth, spacing_of
from fapr_fast.metrics import MASK_THRESHOLD
from fapr_fast.repair.method import Method
from fapr_fast.repair.result import Result
from fapr_fast.repair.scans import carry_over, resize

BASE, ROLLBACK, REJECTED = "base", "rollback", "verdict of fit"
# Another device or batch size may flip a few pixels.
SAME_DICE = 0.01


@torch.no_grad()
def score_steps(model: Method, cases: Sequence[Case], progress: bool = False) -> dict[str, pd.DataFrame]:
    """Tables for the base, each step, any rollback and, where `fit` rejected the repair, the return to the base.

    The table of the method's own final masks also holds their confidence.
    """
    # The rollback's own decisions are hidden while the verdict rolls every scan back.
    forced = copy.copy(model)
    forced.accepted = True
    rows: list[dict[str, dict[str, Any]]] = []
    confidence, has_rollback, device = [], model.has_rollback, model.like.device
    for case in tqdm(cases, "steps", leave=False, disable=None if progress else True):
        truth, spacing = load_truth(case), spacing_of(case)
        if model.base.needs_prediction and case.prediction is None:
            rows.append(defaultdict(score_row(None, truth, spacing).copy))
            confidence.append(math.nan)
            continue
        prediction = load_prediction(case)[None] if model.base.needs_prediction else None
        result = forced(load_image(case)[None].to(device), None if prediction is None else prediction.to(device))
        rows.append({name: score_row(mask, truth, spacing) for name, mask in _masks(model, result, prediction).items()})
        confidence.append(result.confidence.item())
        has_rollback |= bool(result.rolled_back)  # any method leaves a flagged scan with the base's mask
    names = [name for name in max(rows, key=len) if has_rollback or name != ROLLBACK]
    steps = {name: pd.DataFrame([row[name] for row in rows]) for name in names}
    steps[names[-1]]["confidence"] = confidence
    return steps if model.accepted else steps | {REJECTED: steps[BASE]}


def last_step(scores: Scores, without: Collection[str] = ()) -> pd.DataFrame:
    """The run's masks as its method left them, whatever the verdict of `fit`."""
    return [table for name, table in scores.steps.items() if name not in (REJECTED, *without)][-1]


def count_unlike_run(scores: Scores) -> dict[str, int]:
    """How many scans of each folder score unlike the run's own masks."""
    own = {"before": [scores.steps[BASE]], "after": [last_step(scores), list(scores.steps.values())[-1]]}
    return {
        name: min(int(((table.dice - step.dice).abs() > SAME_DICE).sum()) for step in own[name])
        for name, table in scores.systems.items()
    }


def _masks(model: Method, result: Result, prediction: torch.Tensor | None) -> dict[str, torch.Tensor]:
    maps = [resize(step, result.mask.shape[2:]).cpu() for step in result.steps]
    if prediction is not None:
        maps = [carry_over(prediction, maps[0], step) for step in maps]
    names = model.step_names() or [f"step {number}" for number in range(1, len(maps))]
    masks = {name: step[0] >= MASK_THRESHOLD for name, step in zip((BASE, *names), maps, strict=True)}
    return masks | {ROLLBACK: result.mask[0].cpu()}
