"""The settings that only the specialists have."""

from dataclasses import dataclass

from fapr_fast.ops.corrupt import MAX_STRENGTH
from fapr_fast.repair import LossSettings
from fapr_fast.training.recipe import Recipe


@dataclass(frozen=True)
class SpecialistsRecipe(LossSettings, Recipe):
    replay_below: float = 0.7
    router_epochs: int = 10
    router_learning_rate: float = 2e-3
    miss_precision: float = 0.5
    rollback: bool = True

    owner = "the preset compact or paper"
    positive = (*Recipe.positive, "corruption_strength", "router_learning_rate")
    shares = (
        *Recipe.shares,
        "replay_below",
        "corruption",
        "tversky",
        "gross_miss_dice",
        "needed_above",
        "miss_precision",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.corruption_strength > MAX_STRENGTH:
            raise ValueError(f"corruption_strength must be at most {MAX_STRENGTH}, got {self.corruption_strength}")
