"""The paper's procedure: miss router, specialists with replay and corruption, then rollback."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from fapr_fast import ops
from fapr_fast.repair.specialists.losses import gross_miss, repair_losses
from fapr_fast.repair.specialists.method import Specialists
from fapr_fast.repair.specialists.miss_router import NEVER
from fapr_fast.repair.specialists.rollback import Rollback
from fapr_fast.training.dataset import Batch, Dataset, dice_of
from fapr_fast.training.specialists.miss import corrupted, train_router
from fapr_fast.training.specialists.recipe import SpecialistsRecipe
from fapr_fast.training.specialists.rollback import Outcomes, allowance, choose_rollback
from fapr_fast.training.tasks import MethodTask


class SpecialistsTask(MethodTask):
    model: Specialists
    recipe: SpecialistsRecipe
    recipe_kind = SpecialistsRecipe
    tries_low_precision = True
    if_memorised = (
        "The specialists will meet few real failures there, and are unlikely to help: "
        "use the default preset, or fit them at a hospital that is new to the base."
    )

    def prepare(self, dataset: Dataset) -> None:
        self.model.miss_router.threshold.fill_(NEVER)
        self.model.rollback.load_state_dict(Rollback().state_dict())
        train_router(self.model.miss_router, dataset, self.recipe)

    def examples(self, train: Sequence[int], base_dice: Tensor) -> list[int]:
        return [*train, *(index for index in train if base_dice[index] < self.recipe.replay_below)]

    def loss(self, batch: Batch) -> Mapping[str, Tensor]:
        output = batch.through(self.model).output
        prior = corrupted(output.probability.float(), batch, self.recipe)
        result = self.model.repair.run(prior, output.features, gross_miss(prior, batch.truth, self.recipe))
        return repair_losses(result, batch.truth, self.recipe, self.model.repair)

    def own_weights(self) -> list[nn.Parameter]:
        return [weight for weight in self.model.repair.parameters() if weight.requires_grad]

    def fast_weights(self) -> list[nn.Parameter]:
        """All but the decoders' levels: without normalisation, these must travel far before a gate opens."""
        named = self.model.repair.named_parameters()
        return [weight for name, weight in named if weight.requires_grad and ".levels." not in name]

    def calibrate(self, dataset: Dataset) -> None:
        if not self.recipe.rollback or allowance(len(dataset.val)) == 0:
            return
        val = self.outcomes(dataset, dataset.val)
        if (val.gain < 0).any():
            chosen = choose_rollback(self.outcomes(dataset, dataset.train), val, self.recipe.seed)
            self.model.rollback.load_state_dict(chosen.state_dict())

    def outcomes(self, dataset: Dataset, indices: Sequence[int]) -> Outcomes:
        descriptors, gains = [], []
        for batch in dataset.batches(indices, "rollback"):
            before, *_, after = self.model.refine(batch.images, batch.through(self.model).output).states
            descriptors.append(ops.descriptors(before, after).float().cpu())
            gains.append(dice_of(after, batch.truth) - dice_of(before, batch.truth))
        return Outcomes(torch.cat(descriptors), torch.cat(gains))
