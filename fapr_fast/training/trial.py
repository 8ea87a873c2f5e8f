"""The trained model on the validation cases, as it will run: routed, flagged, and in the precision that proved safe."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor

from fapr_fast import metrics
from fapr_fast.bases.runtimes import offers_bf16
from fapr_fast.ops.frozen.native import HAS_LOW_PRECISION
from fapr_fast.repair.confidence import WEIGHTS, evidence
from fapr_fast.repair.method import Method
from fapr_fast.repair.result import Result
from fapr_fast.training.dataset import Dataset, dice_of

# Low precision is faithful if its masks have this mean Dice with those of FP32, and score this close to them.
LEAST_AGREEMENT, MOST_SHIFT = 0.995, 0.001
# A Dice varies about a quarter as much as a coin with the same mean, so a case counts as four tosses.
TOSSES = 4.0
NEWTON_STEPS = 50


class Trial(NamedTuple):
    """One row for each validation case."""

    dice: Tensor  # without the rollback, which was chosen to hide the worst of these very cases
    final_dice: Tensor
    agreement: Tensor  # the Dice with the mask of FP32
    missed: Tensor
    rolled_back: Tensor
    routed: Tensor
    cleared: Tensor
    flagged: Tensor
    evidence: Tensor  # of the final mask
    base_evidence: Tensor


@torch.no_grad()
def run_trial(model: Method, dataset: Dataset, tries_low_precision: bool) -> tuple[Trial, float | None]:
    """Decide `model.calibration.faithful`. Returns the trial in that precision, and low precision's mean agreement."""
    tries_low_precision &= HAS_LOW_PRECISION  # or FP32 would be found faithful to itself
    if tries_low_precision:
        model.cpu()  # where the kernels are
    model.calibration.faithful.fill_(tries_low_precision)
    model.calibration.bf16.fill_(offers_bf16())
    trying = copy.copy(model)
    trying.accepted, trying.route = True, "auto"
    rows: dict[str, list[Trial]] = {"fp32": [], "auto": []} if tries_low_precision else {"fp32": []}
    order: list[int] = []
    for batch in dataset.batches(dataset.val, "trial", outputs=False):
        images, truth = batch.images.to(model.like.device), batch.truth.to(model.like.device)
        prediction = None if batch.prediction is None else batch.prediction.to(model.like.device)
        results = {}
        for trying.precision, found in rows.items():
            results[trying.precision] = result = trying.run(images, prediction)
            found.append(_rows(result, results["fp32"], truth, model.calibration.basis))
        order += batch.indices
    by_case = torch.tensor(order).argsort()
    exact, *fast = (
        Trial(*(torch.cat(column)[by_case] for column in zip(*each, strict=True))) for each in rows.values()
    )
    if not fast:
        return exact, None
    agreement, shift = fast[0].agreement.mean().item(), (fast[0].final_dice - exact.final_dice).mean().item()
    faithful = agreement >= LEAST_AGREEMENT and abs(shift) <= MOST_SHIFT
    model.calibration.faithful.fill_(faithful)
    return fast[0] if faithful else exact, agreement


def _rows(result: Result, exact: Result, truth: Tensor, basis: Tensor) -> Trial:
    flagged, final = result.flag.bool().cpu(), dice_of(result.probability, truth)
    scores = final.where(flagged, dice_of(result.steps[-1], truth)), final, metrics.dice(result.mask, exact.mask)
    evidences = (evidence(maps, basis) for maps in (result.probability, result.steps[0]))
    decisions = result.missed, result.rolled_back, result.routed, result.cleared, flagged
    return Trial(*(column.cpu() for column in (*scores, *decisions, *evidences)))


def calibrate_confidence(model: Method, trial: Trial, base_dice: Tensor) -> None:
    """Fit the confidence to the masks that the model returns, now that it has its verdict."""
    found, dice = (trial.evidence, trial.final_dice) if model.accepted else (trial.base_evidence, base_dice)
    model.calibration.weights.copy_(fitted_weights(found[~trial.flagged], dice[~trial.flagged]))


def fitted_weights(found: Tensor, dice: Tensor) -> Tensor:
    """Logistic regression of Dice on the evidence. A few cases mostly move the level; many can change the ranking."""
    usual, deviation = torch.tensor(list(WEIGHTS.values()), dtype=torch.float64).unbind(1)
    weights, found, stiffness = usual.clone(), found.double(), deviation**-2
    for _ in range(NEWTON_STEPS):
        expected = (found @ weights).sigmoid()
        slope = TOSSES * found.T @ (expected - dice) + stiffness * (weights - usual)
        curvature = TOSSES * (found.T * expected * (1 - expected)) @ found + stiffness.diag()
        step = torch.linalg.solve(curvature, slope)
        # A step that moves a logit by more than 1 may overshoot.
        weights -= step / max([1, *(found @ step).abs().tolist()])
    return weights
