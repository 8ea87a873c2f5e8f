"""The scores of a run's masks after each of its steps."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch
from tqdm import tqdm

from fapr_fast.audit.scores import score_row
from fapr_fast.data import Case, load_image, load_prediction, load_truth
from fapr_fast.data.parallel import map_ahead
from fapr_fast.metrics import MASK_THRESHOLD
from fapr_fast.repair.method import Method
from fapr_fast.repair.scans import carry_over, resize

FAPR_STAGES = ("gross-miss recovery", "false-negative completion", "false-positive suppression")
REJECTED = "verdict of fit"


@torch.inference_mode()
def score_steps(model: Method, cases: Sequence[Case], progress: bool = False) -> dict[str, pd.DataFrame]:
    """Tables for the base, each stage, the rollback and, where `fit` rejected the repair, the return to the base."""

    def load(case: Case) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None] | tuple[None, torch.Tensor, None]:
        if not model.base.needs_prediction:
            return load_image(case)[None], load_truth(case), None
        if case.prediction is None:
            return None, load_truth(case), None
        return load_image(case)[None], load_truth(case), load_prediction(case)[None]

    accepted, training = model.accepted, model.training
    # The rollback's own decisions are hidden while the verdict rolls every scan back.
    model.eval().accepted = True
    rows: list[dict[str, Any]] = []
    loaded = tqdm(map_ahead(load, cases), "stages", len(cases), leave=False, disable=None if progress else True)
    try:
        for image, truth, prediction in loaded:
            masks = {} if image is None else _masks(model, image, prediction)
            rows.append({name: score_row(mask, truth) for name, mask in masks.items()} or {"": score_row(None, truth)})
    finally:
        model.train(training).accepted = accepted
    steps = {name: pd.DataFrame([row.get(name) or row[""] for row in rows]) for name in max(rows, key=len)}
    return steps if accepted else steps | {REJECTED: steps["base"]}


def _masks(model: Method, image: torch.Tensor, prediction: torch.Tensor | None) -> dict[str, torch.Tensor]:
    device = next(model.parameters(), image).device
    result = model(image.to(device), None if prediction is None else prediction.to(device))
    states = [resize(state, image.shape[2:]).cpu() for state in result.states]
    if prediction is not None:
        states = [carry_over(prediction, states[0], state) for state in states]
    stages = FAPR_STAGES if model.name == "fapr" else [f"step {number}" for number in range(1, len(states))]
    masks = {name: state[0] >= MASK_THRESHOLD for name, state in zip(("base", *stages), states, strict=True)}
    return masks | {"rollback": result.mask[0].cpu()}
