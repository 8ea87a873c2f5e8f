"""The settings that only the second reader has."""

from dataclasses import dataclass

from fapr_fast.repair.reader.hub import DINOV2
from fapr_fast.training.recipe import Recipe


@dataclass(frozen=True)
class ReaderRecipe(Recipe):
    pretrained: str = DINOV2
    tune_copy_below: int = 200  # training cases
    presence_weight: float = 0.5
    least_presence: float = 0.7

    owner = "the preset reader"
    shares = (*Recipe.shares, "least_presence")
