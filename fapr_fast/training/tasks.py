"""How a method is trained and calibrated, unless it has a task of its own."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from torch import Tensor, nn

from fapr_fast.repair.method import Example, Method
from fapr_fast.training.dataset import Batch, Dataset
from fapr_fast.training.loop import Task
from fapr_fast.training.recipe import Recipe


class Validation:
    """The validation examples, read afresh on each pass."""

    def __init__(self, model: Method, dataset: Dataset) -> None:
        self.model, self.dataset = model, dataset

    def __iter__(self) -> Iterator[Example]:
        return (batch.through(self.model) for batch in self.dataset.batches(self.dataset.val, "calibration"))


class MethodTask(Task):
    """A method that brings its own loss and calibration."""

    recipe_kind: ClassVar[type[Recipe]] = Recipe
    tries_low_precision: ClassVar[bool] = False  # a baseline is a yardstick, so it stays exact
    if_memorised: ClassVar[str] = ""  # advice for when the base has learned the training cases

    def __init__(self, model: Method, recipe: Recipe) -> None:
        super().__init__()
        self.model, self.recipe = model, recipe

    def loss(self, batch: Batch) -> Mapping[str, Tensor]:
        return self.model.loss(batch.through(self.model))

    def predict(self, batch: Batch) -> Tensor:
        return self.model.refine(batch.images, batch.through(self.model).output).states[-1]

    def own_weights(self) -> list[nn.Parameter]:
        frozen = set(self.model.base.parameters())
        return [weight for weight in self.model.parameters() if weight.requires_grad and weight not in frozen]

    def base_weights(self) -> list[nn.Parameter]:
        """The encoder of saved predictions learns with the method that reads it."""
        return self.model.base.trainable_parameters() if self.model.reads_features else []

    def weights(self) -> list[nn.Parameter]:
        own = self.own_weights()
        return own and [*own, *self.base_weights()]

    def changing_state(self) -> dict[str, Tensor]:
        state = self.model.state_dict() if self.base_weights() else self.model.own_state()
        return {f"model.{name}": value for name, value in state.items()}

    def load_changing_state(self, state: Mapping[str, Tensor]) -> None:
        self.model.load_own_state({name.removeprefix("model."): value for name, value in state.items()})

    def size_for(self, dataset: Dataset) -> bool:
        """Add any part of the model that depends on the cases, and say whether there was one."""
        return False

    def size_back(self) -> None:
        """Remove what `size_for` added."""

    def examples(self, train: Sequence[int], base_dice: Tensor) -> list[int]:
        return list(train)

    def calibrate(self, dataset: Dataset) -> None:
        self.model.calibrate(Validation(self.model, dataset))
