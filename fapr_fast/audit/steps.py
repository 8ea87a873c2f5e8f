"""The scores of a run's masks after each of its steps."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch
from tqdm import tqdm

from fapr_fast.audit.scores import Scores, score_row
from fapr_fast.data import Case, load_image, load_prediction, load_truth
from fapr_fast.metrics import MASK_THRESHOLD
from fapr_fast.repair.method import Method
from fapr_fast.repair.scans import carry_over, resize

BASE, ROLLBACK, REJECTED = "base", "rollback", "verdict of fit"
# Another device or batch size may flip a few pixels.
SAME_DICE = 0.01


@torch.no_grad()
def score_steps(model: Method, cases: Sequence[Case], progress: bool = False) -> dict[str, pd.DataFrame]:
    """Tables for the base, each stage, the rollback and, where `fit` rejected the repair, the return to the base."""
    # The rollback's own decisions are hidden while the verdict rolls every scan back.
    forced = copy.copy(model)
    forced.accepted = True

    def score(case: Case) -> dict[str, dict[str, Any]]:
        truth = load_truth(case)
        if model.base.needs_prediction and case.prediction is None:
            missing = score_row(None, truth)
            return defaultdict(lambda: missing)
        prediction = load_prediction(case)[None] if model.base.needs_prediction else None
        return {
            name: score_row(mask, truth) for name, mask in _masks(forced, load_image(case)[None], prediction).items()
        }

    rows = [score(case) for case in tqdm(cases, "steps", leave=False, disable=None if progress else True)]
    steps = {name: pd.DataFrame([row[name] for row in rows]) for name in max(rows, key=len)}
    return steps if model.accepted else steps | {REJECTED: steps[BASE]}


def count_unlike_run(scores: Scores) -> dict[str, int]:
    """How many scans of each folder score unlike the run's own masks."""
    own = {"before": [BASE], "after": [ROLLBACK, list(scores.steps)[-1]]}
    return {
        name: min(int(((table.dice - scores.steps[step].dice).abs() > SAME_DICE).sum()) for step in own[name])
        for name, table in scores.systems.items()
    }


def _masks(model: Method, image: torch.Tensor, prediction: torch.Tensor | None) -> dict[str, torch.Tensor]:
    device = model.like.device
    result = model(image.to(device), None if prediction is None else prediction.to(device))
    states = [resize(state, image.shape[2:]).cpu() for state in result.steps]
    if prediction is not None:
        states = [carry_over(prediction, states[0], state) for state in states]
    stages = model.step_names() or [f"step {number}" for number in range(1, len(states))]
    masks = {name: state[0] >= MASK_THRESHOLD for name, state in zip((BASE, *stages), states, strict=True)}
    return masks | {ROLLBACK: result.mask[0].cpu()}
