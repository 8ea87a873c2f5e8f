"""FAPR's loss. The terms are the paper's; their weights and label rules are ours."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fapr_fast.repair import Repair, RepairResult
from fapr_fast.repair.losses import balanced_bce, tversky
from fapr_fast.repair.specialists.repair import SUPPRESS
from fapr_fast.training.recipe import Recipe

TERMS = ("candidate", "state", "final", "gate", "router", "preservation", "sparsity")
# Keeps the logarithm of a certain mistake finite.
FLOOR = 1e-6


def repair_losses(
    result: RepairResult, truth: Tensor, recipe: Recipe, repair: Repair | type[Repair] = Repair
) -> dict[str, Tensor]:
    """Each weighted term, summed over the stages. The miss stage counts by the share of samples it ran on."""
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
        emphasis = region.mul(recipe.region_emphasis).add_(1)

        candidate = step.candidate_logit.float()
        overlap = tversky(candidate.sigmoid(), target, 1 - recipe.tversky if removes else recipe.tversky)
        state = map_loss(result.states[stage + 1][rows].float(), target)
        parts = {
            "candidate": F.binary_cross_entropy_with_logits(candidate, target, emphasis) + overlap,
            "state": state,
            "gate": F.binary_cross_entropy_with_logits(step.gate_logit.float(), region, emphasis),
            "sparsity": result.gates[stage][rows].float().mean(),
        }
        if step.route_logit is not None:
            needed = region.sum((1, 2, 3)) > recipe.needed_above * target.sum((1, 2, 3))
            parts["router"] = balanced_bce(step.route_logit, needed)
        terms |= {name: terms[name] + share * part for name, part in parts.items()}

    last = result.steps[-1]
    terms["final"] = state if last and last.rows is None else map_loss(result.probability.float(), truth)
    prior = result.states[0].detach()
    terms["preservation"] = torch.mean((result.probability - prior).abs() * ((prior >= 0.5) == lesion)).float()
    return {name: getattr(recipe, f"{name}_weight") * term for name, term in terms.items()}


def map_loss(probability: Tensor, truth: Tensor) -> Tensor:
    """BCE + Dice on probabilities. PyTorch's own BCE refuses autocast, and aborts on NaN."""
    likelihood = torch.addcmul((1 + FLOOR) - truth, probability, 2 * truth - 1)
    return tversky(probability, truth) - likelihood.log().mean()
