"""The settings that only the second reader has."""

from dataclasses import dataclass

from fapr_fast.repair.reader.hub import DINOV2
from fapr_fast.repair.reader.network import SIDE_STEP
from fapr_fast.training.recipe import Recipe


@dataclass(frozen=True)
class ReaderRecipe(Recipe):
    pretrained: str = DINOV2
    frozen_share: float = 0.0  # of the pretrained blocks, the first ones
    first_side: float = 1.0  # the share of the reader's side that the first epoch reads at
    tune_copy_below: int = 200  # training cases
    presence_weight: float = 0.5
    least_presence: float = 0.7

    owner = "the preset reader"
    shares = (*Recipe.shares, "least_presence", "frozen_share", "first_side")

    def side_in(self, epoch: int, full_side: int) -> int:
        """It stays small for most of the epochs, which learn as much from fewer patches, and ends at `full_side`."""
        progress = (epoch - 1) / (self.epochs - 1) if self.epochs > 1 else 1
        share = self.first_side + (1 - self.first_side) * progress**3
        return max(round(share * full_side / SIDE_STEP), 1) * SIDE_STEP
