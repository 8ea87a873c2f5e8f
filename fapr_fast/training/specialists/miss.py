"""Training the miss router, and setting its threshold."""

import torch
from torch import Tensor

from fapr_fast.repair.losses import balanced_bce
from fapr_fast.repair.specialists.losses import corrupt_priors, gross_miss
from fapr_fast.repair.specialists.miss_router import NEVER, MissRouter
from fapr_fast.training.dataset import Batch, Dataset, as_saved, shuffled
from fapr_fast.training.specialists.recipe import SpecialistsRecipe


def corrupted(prior: Tensor, batch: Batch, recipe: SpecialistsRecipe) -> Tensor:
    # Among binary masks, a soft corruption would give itself away.
    def restyle(damaged: Tensor, rows: Tensor) -> Tensor:
        return as_saved(damaged, batch.binary_sizes and [batch.binary_sizes[row] for row in rows.tolist()])

    return corrupt_priors(prior, batch.truth, recipe, restyle)


def _prior(batch: Batch) -> Tensor:
    assert batch.probability is not None, "the dataset has been surveyed"
    return batch.probability


def train_router(router: MissRouter, dataset: Dataset, recipe: SpecialistsRecipe) -> None:
    if recipe.router_epochs == 0:
        return
    optimiser = torch.optim.Adam(router.parameters(), weight_decay=recipe.weight_decay, fused=True)
    for epoch in range(recipe.router_epochs):
        optimiser.param_groups[0]["lr"] = recipe.rate_at(recipe.router_learning_rate, epoch / recipe.router_epochs)
        for batch in dataset.batches(shuffled(dataset.train), f"miss router {epoch + 1}", outputs=False):
            prior = corrupted(_prior(batch), batch, recipe)
            optimiser.zero_grad()
            balanced_bce(router.logit(batch.images, prior), gross_miss(prior, batch.truth, recipe)).backward()
            optimiser.step()
    optimiser.zero_grad()
    scores, labels = [], []
    with torch.no_grad():
        for batch in dataset.batches(dataset.val, "miss threshold", outputs=False):
            scores.append(router.logit(batch.images, _prior(batch)).sigmoid())
            labels.append(gross_miss(_prior(batch), batch.truth, recipe))
        router.threshold.fill_(best_threshold(torch.cat(scores).cpu(), torch.cat(labels).cpu(), recipe.miss_precision))


def best_threshold(scores: Tensor, misses: Tensor, least_precision: float) -> float:
    """The threshold with the best F1 among those precise enough, or else `NEVER`.

    Where there is no miss to find, one that routes none of these cases.
    """
    if not misses.any():
        return (scores.max().item() + 1) / 2 + 1e-6
    scores, order = scores.sort(descending=True)
    following = torch.cat([scores[1:], scores.new_zeros(1)])
    found, routed = misses[order].cumsum(0), torch.arange(1, len(scores) + 1)
    allowed = (scores > following) & (found / routed >= least_precision)
    f1, best = (2 * found / (routed + misses.sum())).where(allowed, 0).max(0)
    return (scores[best] + following[best]).item() / 2 if f1 > 0 else NEVER
