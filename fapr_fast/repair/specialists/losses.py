"""What the specialists learn from: corrupted priors and a loss. The terms are the paper's, and the rest is ours."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fapr_fast import metrics, ops
from fapr_fast.ops.checks import check_companion
from fapr_fast.repair.losses import balanced_bce, tversky
from fapr_fast.repair.scans import in_unit_range
from fapr_fast.repair.specialists.repair import SUPPRESS, Repair, RepairResult

TERMS = ("candidate", "state", "final", "gate", "router", "preservation", "sparsity")
# Keeps the logarithm of a certain mistake finite.
FLOOR = 1e-6


@dataclass(frozen=True)
class LossSettings:
    """docs/training.md explains each."""

    corruption: float = 0.55
    corruption_strength: float = 1.0
    gross_miss_dice: float = metrics.GROSS_MISS_DICE
    tversky: float = 0.7
    region_emphasis: float = 4.0
    needed_above: float = 0.05  # a stage is needed where its errors cover more than this share of the lesion
    candidate_weight: float = 0.5
    state_weight: float = 0.5
    final_weight: float = 1.0
    gate_weight: float = 0.5
    router_weight: float = 0.1
    preservation_weight: float = 0.5
    sparsity_weight: float = 0.01


DEFAULTS = LossSettings()


def corrupt_priors(
    prior: Tensor, truth: Tensor, settings: LossSettings = DEFAULTS, restyle: Callable[..., Tensor] | None = None
) -> Tensor:
    """Replace each prior, by chance, with a corruption of its truth, or with `restyle(corruptions, their rows)`."""
    check_companion("truth", truth.float(), prior.shape, prior, mixed=True)
    rows = (torch.rand(len(prior)) < settings.corruption).nonzero()[:, 0].to(prior.device)
    damaged = ops.corrupt(truth[rows], int(torch.randint(2**31, ())), strength=settings.corruption_strength)
    return prior.index_copy(0, rows, (restyle(damaged, rows) if restyle else damaged).to(prior.dtype))


def gross_miss(prior: Tensor, truth: Tensor, settings: LossSettings = DEFAULTS) -> Tensor:
    """(N,) bool: there is a lesion, and the prior has all but missed it."""
    dice = metrics.dice(prior >= metrics.MASK_THRESHOLD, truth.bool())
    return (dice < settings.gross_miss_dice) & (truth.amax((1, 2, 3)) > 0)


def repair_losses(
    result: RepairResult, truth: Tensor, settings: LossSettings = DEFAULTS, repair: Repair | type[Repair] = Repair
) -> dict[str, Tensor]:
    """Each weighted term, summed over the stages. The miss stage counts by the share of samples it ran on."""
    truth = truth.float()
    check_companion("truth", truth, result.probability.shape, result.probability, mixed=True)
    truth = in_unit_range(truth, "truth")
    terms = dict.fromkeys(TERMS, truth.new_zeros(()))
    lesion = truth.bool()
    for stage, step in enumerate(result.steps):
        if step is None:
            continue
        rows = slice(None) if step.rows is None else step.rows
        target, inside = truth[rows], lesion[rows]
        share, removes = len(target) / len(truth), repair.order[stage] == SUPPRESS
        drawn = result.states[repair.reads[stage]].detach()[rows] >= 0.5
        region = (drawn > inside if removes else inside > drawn).float()
        emphasis = region.mul(settings.region_emphasis).add_(1)

        candidate = step.candidate_logit.float()
        overlap = tversky(candidate.sigmoid(), target, 1 - settings.tversky if removes else settings.tversky)
        state = map_loss(result.states[stage + 1][rows].float(), target)
        parts = {
            "candidate": F.binary_cross_entropy_with_logits(candidate, target, emphasis) + overlap,
            "state": state,
            "gate": F.binary_cross_entropy_with_logits(step.gate_logit.float(), region, emphasis),
            "sparsity": result.gates[stage][rows].float().mean(),
        }
        if step.route_logit is not None:
            needed = region.sum((1, 2, 3)) > settings.needed_above * target.sum((1, 2, 3))
            parts["router"] = balanced_bce(step.route_logit, needed)
        terms |= {name: terms[name] + share * part for name, part in parts.items()}

    last = result.steps[-1]
    terms["final"] = state if last and last.rows is None else map_loss(result.probability.float(), truth)
    prior = result.states[0].detach()
    terms["preservation"] = torch.mean((result.probability - prior).abs() * ((prior >= 0.5) == lesion)).float()
    return {name: getattr(settings, f"{name}_weight") * term for name, term in terms.items()}


def map_loss(probability: Tensor, truth: Tensor) -> Tensor:
    """BCE + Dice on probabilities. PyTorch's own BCE refuses autocast, and aborts on NaN."""
    likelihood = torch.addcmul((1 + FLOOR) - truth, probability, 2 * truth - 1)
    return tversky(probability, truth) - likelihood.log().mean()
