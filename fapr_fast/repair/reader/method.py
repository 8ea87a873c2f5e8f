"""The default method: a second reader votes with the base on the scans that the base is unsure of."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fapr_fast.repair.method import Method
from fapr_fast.repair.reader import tuned
from fapr_fast.repair.reader.network import ReaderSize
from fapr_fast.repair.reader.vote import Consensus
from fapr_fast.repair.result import Refined

if TYPE_CHECKING:
    from fapr_fast.bases import Base, BaseOutput

RECIPE = {
    "epochs": 8,
    "epoch_scans": 240,
    "batch_size": 8,
    "learning_rate": 5e-5,
    "rate_factor": 40.0,
    "frozen_share": 0.25,
    "first_side": 0.625,
    "warmup": 0.1,
    "weight_decay": 0.01,
    "decoupled_decay": True,
    "clip_norm": 1.0,
    "precision": "auto",
    "augment": True,
    "keep_best": False,
}


class SecondReader(Method):
    """`reader` sizes the network. With `tuned_copy`, a copy of the base learns too, and votes in its place."""

    name = "fapr"
    preset = "reader"
    reads_features = False

    def __init__(
        self, base: "Base", reader: ReaderSize | Mapping[str, Any] | None = None, tuned_copy: bool = False
    ) -> None:
        super().__init__(base)
        self.consensus = Consensus(base, reader if isinstance(reader, ReaderSize) else ReaderSize(**reader or {}))
        if tuned_copy:
            self.consensus.tuned_copy = tuned.tuned_copy(base)
        self.to(self.like.device)

    def settings(self) -> dict[str, Any]:
        reader, has_copy = asdict(self.consensus.reader.size), self.consensus.tuned_copy is not None
        return {"preset": self.preset, "reader": reader, "tuned_copy": has_copy}

    def recipe(self) -> Mapping[str, Any]:
        return RECIPE

    def step_names(self) -> tuple[str, ...]:
        copy = () if self.consensus.tuned_copy is None else ("tuned copy",)
        return *copy, "vote with the second reader", "clearing of normal scans"

    def refine(self, images: Tensor, output: "BaseOutput") -> Refined:
        return self.read(images, output)

    def read(self, images: Tensor, output: "BaseOutput") -> Refined:
        """The work on the routed scans."""
        return self.consensus(images, output)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        state, prefix = args[:2]
        has_copy = any(name.startswith(f"{prefix}consensus.tuned_copy.") for name in state)
        if has_copy and self.consensus.tuned_copy is None:
            self.consensus.tuned_copy = tuned.tuned_copy(self.base).train(self.training)
        super()._load_from_state_dict(*args, **kwargs)

    def compile(self, **options: Any) -> None:
        """Compile the reader in place. The base and the routing stay eager."""
        self.consensus.reader.compile(**options)
