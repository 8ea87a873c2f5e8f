"""The scores of a run's masks after each of its steps."""

import copy
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd
import torch
from tqdm import tqdm

from fapr_fast.audit.scores import Scores, score_row
from fapr_fast.data import Case, load_image, load_prediction, load_truth, spacing_of
from fapr_fast.metrics import MASK_THRESHOLD
from fapr_fast.repair.method import Method
from fapr_fast.repair.scans import resize

BASE, ROLLBACK, REJECTED = "base", "rollback", "verdict of fit"
# Another device or batch size may flip a few pixels.
SAME_DICE = 0.01


class RunMasks(NamedTuple):
    masks: dict[str, torch.Tensor]  # by step; none where the prediction to repair is missing
    confidence: float = math.nan
    rolled_back: bool = False


@torch.no_grad()
def run_masks(model: Method, case: Case) -> RunMasks:
    if model.base.needs_prediction and case.prediction is None:
        return RunMasks({})
    prediction = load_prediction(case)[None] if model.base.needs_prediction else None
    inputs = [maps.to(model.like.device) for maps in (load_image(case)[None], prediction) if maps is not None]
    # The rollback's own decisions are hidden while the verdict rolls every scan back.
    forced = copy.copy(model)
    forced.accepted = True
    result = forced(*inputs)
    maps = [resize(step, result.mask.shape[2:]).cpu() for step in result.steps]
    if prediction is not None:
        maps = [model.with_detail(prediction, maps[0], step) for step in maps]
    if forced.takes_low_precision(inputs[0]):  # which the base by itself does not
        maps[0] = forced.unrepaired(*inputs).probability
    names = model.step_names() or [f"step {number}" for number in range(1, len(maps))]
    masks = {name: step[0] >= MASK_THRESHOLD for name, step in zip((BASE, *names), maps, strict=True)}
    return RunMasks(masks | {ROLLBACK: result.mask[0].cpu()}, result.confidence.item(), bool(result.rolled_back))


def score_steps(model: Method, cases: Sequence[Case], progress: bool = False) -> dict[str, pd.DataFrame]:
    """Tables for the base, each step, any rollback and, where `fit` rejected the repair, the return to the base.

    The table of the method's own final masks also holds their confidence.
    """
    rows: list[dict[str, dict[str, Any]]] = []
    confidence, has_rollback = [], model.has_rollback
    for case in tqdm(cases, "running", leave=False, disable=None if progress else True):
        truth, spacing, made = load_truth(case), spacing_of(case), run_masks(model, case)
        scored = {name: score_row(mask, truth, spacing) for name, mask in made.masks.items()}
        rows.append(scored or defaultdict(score_row(None, truth, spacing).copy))
        confidence.append(made.confidence)
        has_rollback |= made.rolled_back  # any method leaves a flagged scan with the base's mask
    names = [name for name in max(rows, key=len) if has_rollback or name != ROLLBACK]
    steps = {name: pd.DataFrame([row[name] for row in rows]).assign(confidence=math.nan) for name in names}
    steps[names[-1]]["confidence"] = confidence
    return steps if model.accepted else steps | {REJECTED: steps[BASE]}


def last_step(steps: Mapping[str, pd.DataFrame], without: Collection[str] = ()) -> pd.DataFrame:
    """The run's masks as its method left them, whatever the verdict of `fit`."""
    return [table for name, table in steps.items() if name not in (REJECTED, *without)][-1]


def count_unlike_run(scores: Scores) -> dict[str, int]:
    """How many scans of each system score unlike the run's own masks: its base's, or its repair's."""
    own = scores.steps[BASE], last_step(scores.steps)
    return {
        name: min(int(((table.dice - step.dice).abs() > SAME_DICE).sum()) for step in own)
        for name, table in scores.systems.items()
    }
