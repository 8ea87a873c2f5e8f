"""The whole system: a frozen base and three stages, led by learned specialists or by a second reader."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fapr_fast.ops.checks import check_count
from fapr_fast.repair.method import Method, Refined
from fapr_fast.repair.reader import tuned
from fapr_fast.repair.reader.network import ReaderSize
from fapr_fast.repair.reader.vote import Consensus
from fapr_fast.repair.specialists.ablations import AblatedRepair
from fapr_fast.repair.specialists.architecture import Architecture
from fapr_fast.repair.specialists.miss_router import MissRouter
from fapr_fast.repair.specialists.repair import Repair
from fapr_fast.repair.specialists.rollback import Rollback

if TYPE_CHECKING:
    from fapr_fast.bases import Base, BaseOutput

READER = "reader"
MISS_WIDTHS = {"paper": (32, 64, 128, 630), "compact": (8, 16, 32)}
# The defaults of `training.Recipe` are the paper's.
RECIPES: dict[str, dict[str, Any]] = {
    READER: {
        "epochs": 8,
        "epoch_scans": 240,
        "batch_size": 8,
        "learning_rate": 4e-5,
        "rate_factor": 50.0,
        "warmup": 0.1,
        "weight_decay": 0.01,
        "decoupled_decay": True,
        "clip_norm": 1.0,
        "precision": "auto",
        "augment": True,
        "keep_best": False,
        "confidence": 0.8,
    },
    "compact": {
        "epochs": 20,
        "batch_size": 4,
        "learning_rate": 2e-3,
        "rate_factor": 10.0,
        "keep_best": False,
        "router_epochs": 4,
    },
    "paper": {},
}


class FAPR(Method):
    """Repairs the masks of `base`, which comes from `attach`.

    A preset gives the networks and the training recipe. `reader`, the default, has a `consensus`, sized by `reader`
    (a `ReaderSize`, or its fields). With `tuned_copy`, which `fit` turns on for few cases, a copy of the base learns
    too and votes in its place.

    `compact` and `paper` have the paper's `miss_router`, `repair` and `rollback`. `architecture` (an `Architecture`, or
    its fields) and `miss_widths` replace their widths, and `ablation` is one of `ABLATIONS`. With any of those three,
    the default is `compact`.
    """

    name = "fapr"

    def __init__(
        self,
        base: "Base",
        preset: str | None = None,
        architecture: Architecture | Mapping[str, Any] | None = None,
        miss_widths: Sequence[int] | None = None,
        ablation: str | None = None,
        reader: ReaderSize | Mapping[str, Any] | None = None,
        tuned_copy: bool = False,
    ) -> None:
        super().__init__(base)
        for_specialists = any(option is not None for option in (architecture, miss_widths, ablation))
        self.preset = preset = ("compact" if for_specialists else READER) if preset is None else preset
        if preset not in RECIPES:
            raise ValueError(f"unknown preset {preset!r}: choose from {', '.join(RECIPES)}")
        if preset == READER:
            if for_specialists:
                raise ValueError("architecture, miss_widths and ablation belong to the presets compact and paper")
            self.consensus = Consensus(base, reader if isinstance(reader, ReaderSize) else ReaderSize(**reader or {}))
            if tuned_copy:
                self.consensus.tuned_copy = tuned.tuned_copy(base)
        else:
            if reader is not None or tuned_copy:
                raise ValueError(f"the preset {preset} has no reader or tuned copy")
            self.miss_widths = tuple(MISS_WIDTHS[preset] if miss_widths is None else miss_widths)
            check_count("the number of miss_widths", len(self.miss_widths), 2)
            sizes = Architecture(**architecture) if isinstance(architecture, Mapping) else architecture or preset
            self.miss_router = MissRouter(self.miss_widths)
            self.repair = (
                Repair(base.channels, sizes) if ablation is None else AblatedRepair(base.channels, sizes, ablation)
            )
            self.rollback = Rollback()
        self.to(self.like.device)

    @property
    def has_specialists(self) -> bool:
        return self.preset != READER

    def reads_features(self) -> bool:
        return self.has_specialists

    def settings(self) -> dict[str, Any]:
        if not self.has_specialists:
            reader, has_copy = asdict(self.consensus.reader.size), self.consensus.tuned_copy is not None
            return {"preset": self.preset, "reader": reader, "tuned_copy": has_copy}
        architecture = asdict(self.repair.architecture)
        ablation = {"ablation": self.repair.ablation} if isinstance(self.repair, AblatedRepair) else {}
        return {"preset": self.preset, "architecture": architecture, "miss_widths": self.miss_widths, **ablation}

    def recipe(self) -> Mapping[str, Any]:
        return RECIPES[self.preset]

    def stage_order(self) -> tuple[str, ...]:
        return self.repair.order if self.has_specialists else Repair.order

    def refine(self, images: Tensor, output: "BaseOutput") -> Refined:
        if not self.has_specialists:
            return self.consensus(images, output)
        missed = self.miss_router(images, output.probability)
        repaired = self.repair.run(output.probability, output.features, missed)
        return Refined(repaired.states, repaired.gates, missed, self.rollback(output.probability, repaired.probability))

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        state, prefix = args[:2]
        has_copy = any(name.startswith(f"{prefix}consensus.tuned_copy.") for name in state)
        if has_copy and not self.has_specialists and self.consensus.tuned_copy is None:
            self.consensus.tuned_copy = tuned.tuned_copy(self.base).train(self.training)
        super()._load_from_state_dict(*args, **kwargs)

    def compile(self, **options: Any) -> None:
        """Compile the specialists, or the reader, in place. The base and the routing stay eager."""
        (self.repair if self.has_specialists else self.consensus.reader).compile(**options)
