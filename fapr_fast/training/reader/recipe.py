"""The settings that only the second reader has."""

from dataclasses import dataclass

from fapr_fast.repair.reader.hub import DINOV2
from fapr_fast.training.recipe import GrowingRecipe


@dataclass(frozen=True)
class ReaderRecipe(GrowingRecipe):
    pretrained: str = DINOV2
    frozen_share: float = 0.0  # of the pretrained blocks, the first ones
    tune_copy_below: int = 200  # training cases
    presence_weight: float = 0.5
    least_presence: float = 0.7

    shares = (*GrowingRecipe.shares, "least_presence", "frozen_share")
