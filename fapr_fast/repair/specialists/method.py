"""The paper's method: a miss router, three specialists and a rollback."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fapr_fast.ops.checks import check_count
from fapr_fast.repair.method import Method, Route
from fapr_fast.repair.result import Refined
from fapr_fast.repair.specialists.ablations import AblatedRepair
from fapr_fast.repair.specialists.architecture import Architecture
from fapr_fast.repair.specialists.miss_router import NEVER, MissRouter
from fapr_fast.repair.specialists.repair import COMPLETE, RECOVER, SUPPRESS, Repair
from fapr_fast.repair.specialists.rollback import Rollback

if TYPE_CHECKING:
    from fapr_fast.bases import Base, BaseOutput

MISS_WIDTHS = {"paper": (32, 64, 128, 630), "compact": (8, 16, 32)}
# The recipe's own defaults are the paper's.
RECIPES: dict[str, dict[str, Any]] = {
    "paper": {},
    "compact": {
        "epochs": 20,
        "batch_size": 4,
        "learning_rate": 2e-3,
        "rate_factor": 10.0,
        "augment": True,
        "keep_best": False,
        "router_epochs": 4,
    },
}
STEP_NAMES = {
    RECOVER: "gross-miss recovery",
    COMPLETE: "false-negative completion",
    SUPPRESS: "false-positive suppression",
}
PAPER_MISS_RATE = 3 / 129  # of its BUSI test scans


class Specialists(Method):
    """`architecture` and `miss_widths` replace the preset's widths, and `ablation` is one of `ABLATIONS`."""

    name = "fapr"
    has_rollback = True
    optional_route = Route("miss", "miss_rate", PAPER_MISS_RATE)

    def __init__(
        self,
        base: "Base",
        preset: str = "compact",
        architecture: Architecture | Mapping[str, Any] | None = None,
        miss_widths: Sequence[int] | None = None,
        ablation: str | None = None,
    ) -> None:
        super().__init__(base)
        self.preset = preset
        self.miss_widths = tuple(MISS_WIDTHS[preset] if miss_widths is None else miss_widths)
        check_count("the number of miss_widths", len(self.miss_widths), 2)
        sizes = Architecture(**architecture) if isinstance(architecture, Mapping) else architecture or preset
        self.miss_router = MissRouter(self.miss_widths)
        self.repair = (
            Repair(base.channels, sizes) if ablation is None else AblatedRepair(base.channels, sizes, ablation)
        )
        self.rollback = Rollback()
        self.to(self.like.device)

    def settings(self) -> dict[str, Any]:
        architecture = asdict(self.repair.architecture)
        ablation = {"ablation": self.repair.ablation} if isinstance(self.repair, AblatedRepair) else {}
        return {"preset": self.preset, "architecture": architecture, "miss_widths": self.miss_widths, **ablation}

    def recipe(self) -> Mapping[str, Any]:
        return RECIPES[self.preset]

    def step_names(self) -> tuple[str, ...]:
        return tuple(STEP_NAMES[stage] for stage in self.repair.order)

    def refine(self, images: Tensor, output: "BaseOutput") -> Refined:
        missed = self.miss_router(images, output.probability)
        repaired = self.repair.run(output.probability, output.features, missed)
        return Refined(repaired.states, repaired.gates, missed, self.rollback(output.probability, repaired.probability))

    def force_route(self, taken: bool) -> None:
        self.miss_router.threshold.fill_(0 if taken else NEVER)
        if self.rollback.family == "never":  # which would skip the descriptors that a fitted one may pay for
            self.rollback.family = "logistic"

    def compile(self, **options: Any) -> None:
        """Compile the specialists in place. The base and the routing stay eager."""
        self.repair.compile(**options)
