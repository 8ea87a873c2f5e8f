"""How each kind of method is trained and calibrated."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from fapr_fast import ops, runs
from fapr_fast.repair.fapr import FAPR
from fapr_fast.repair.method import Example, Method
from fapr_fast.repair.specialists.losses import gross_miss, repair_losses
from fapr_fast.repair.specialists.miss_router import NEVER
from fapr_fast.repair.specialists.rollback import Rollback
from fapr_fast.training.dataset import Batch, Dataset, dice_of
from fapr_fast.training.loop import Task
from fapr_fast.training.miss import corrupted, train_router
from fapr_fast.training.recipe import Recipe
from fapr_fast.training.rollback import Outcomes, allowance, choose_rollback


class Validation:
    """The validation examples, read afresh on each pass."""

    def __init__(self, model: Method, dataset: Dataset) -> None:
        self.model, self.dataset = model, dataset

    def __iter__(self) -> Iterator[Example]:
        return (batch.through(self.model.base) for batch in self.dataset.batches(self.dataset.val, "calibration"))


class MethodTask(Task):
    """A method that brings its own loss and calibration."""

    def __init__(self, model: Method, recipe: Recipe) -> None:
        super().__init__()
        self.model, self.recipe = model, recipe

    def loss(self, batch: Batch) -> Mapping[str, Tensor]:
        return self.model.loss(batch.through(self.model.base))

    def predict(self, batch: Batch) -> Tensor:
        return self.model.refine(batch.images, batch.through(self.model.base).output).states[-1]

    def own_weights(self) -> list[nn.Parameter]:
        frozen = set(self.model.base.parameters())
        return [weight for weight in self.model.parameters() if weight.requires_grad and weight not in frozen]

    def weights(self) -> list[nn.Parameter]:
        own = self.own_weights()
        return own and [*own, *self.model.base.trainable_parameters()]

    def changing_state(self) -> dict[str, Tensor]:
        state = self.model.state_dict() if list(self.model.base.trainable_parameters()) else runs.own_state(self.model)
        return {f"model.{name}": value for name, value in state.items()}

    def size_for(self, dataset: Dataset) -> bool:
        """Add any part of the model that depends on the cases, and say whether there was one."""
        return False

    def size_back(self) -> None:
        """Remove what `size_for` added."""

    def examples(self, train: Sequence[int], base_dice: Tensor) -> list[int]:
        return list(train)

    def calibrate(self, dataset: Dataset) -> None:
        self.model.calibrate(Validation(self.model, dataset))


class FAPRTask(MethodTask):
    """The paper's procedure: miss router, specialists with replay and corruption, then rollback."""

    model: FAPR

    def prepare(self, dataset: Dataset) -> None:
        self.model.miss_router.threshold.fill_(NEVER)
        self.model.rollback.load_state_dict(Rollback().state_dict())
        train_router(self.model.miss_router, dataset)

    def examples(self, train: Sequence[int], base_dice: Tensor) -> list[int]:
        return [*train, *(index for index in train if base_dice[index] < self.recipe.replay_below)]

    def loss(self, batch: Batch) -> Mapping[str, Tensor]:
        output = batch.through(self.model.base).output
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
            before, *_, after = self.model.refine(batch.images, batch.through(self.model.base).output).states
            descriptors.append(ops.descriptors(before, after).float().cpu())
            gains.append(dice_of(after, batch.truth) - dice_of(before, batch.truth))
        return Outcomes(torch.cat(descriptors), torch.cat(gains))
