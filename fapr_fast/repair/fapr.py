"""The whole system: frozen base, miss router, three specialists and rollback."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fapr_fast.ops.checks import check_count
from fapr_fast.repair.architecture import Architecture
from fapr_fast.repair.method import Method, Refined
from fapr_fast.repair.miss_router import MissRouter
from fapr_fast.repair.repair import Repair
from fapr_fast.repair.rollback import Rollback

if TYPE_CHECKING:
    from fapr_fast.bases import Base, BaseOutput

MISS_WIDTHS = {"paper": (32, 64, 128, 630), "compact": (8, 16, 32)}
# The defaults of `training.Recipe` are the paper's.
RECIPES: dict[str, dict[str, Any]] = {
    "paper": {},
    "compact": {"epochs": 20, "batch_size": 4, "learning_rate": 2e-3, "rate_factor": 10.0, "router_epochs": 4},
}


class FAPR(Method):
    """Repairs the masks of `base`, which comes from `attach`.

    A preset gives the widths and the training recipe. `architecture` (an `Architecture`, or its fields)
    and `miss_widths` replace the preset's widths.
    """

    name = "fapr"

    def __init__(
        self,
        base: "Base",
        preset: str = "compact",
        architecture: Architecture | Mapping[str, Any] | None = None,
        miss_widths: Sequence[int] | None = None,
    ) -> None:
        super().__init__(base)
        if preset not in RECIPES:
            raise ValueError(f"unknown preset {preset!r}: choose from {', '.join(RECIPES)}")
        self.preset = preset
        self.miss_widths = tuple(MISS_WIDTHS[preset] if miss_widths is None else miss_widths)
        check_count("the number of miss_widths", len(self.miss_widths), 2)
        if isinstance(architecture, Mapping):
            architecture = Architecture(**architecture)
        self.miss_router = MissRouter(self.miss_widths)
        self.repair = Repair(base.channels, architecture or preset)
        self.rollback = Rollback()
        self.to(self.like.device)

    def settings(self) -> dict[str, Any]:
        architecture = asdict(self.repair.architecture)
        return {"preset": self.preset, "architecture": architecture, "miss_widths": self.miss_widths}

    def recipe(self) -> Mapping[str, Any]:
        return RECIPES[self.preset]

    def refine(self, images: Tensor, output: "BaseOutput") -> Refined:
        missed = self.miss_router(images, output.probability)
        repaired = self.repair.run(output.probability, output.features, missed)
        return Refined(repaired.states, repaired.gates, missed, self.rollback(output.probability, repaired.probability))

    def compile(self, **options: Any) -> None:
        """Compile the repair in place. The base and the routing stay eager."""
        self.repair.compile(**options)
