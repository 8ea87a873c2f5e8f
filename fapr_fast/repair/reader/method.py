"""The default method: a second reader votes with the base on the scans that the base is unsure of."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from fapr_fast.bases.base import Base, BaseOutput
from fapr_fast.ops.precision import low_precision
from fapr_fast.repair.confidence import soft_dice
from fapr_fast.repair.method import Method, Route
from fapr_fast.repair.reader import tuned
from fapr_fast.repair.reader.network import ReaderSize
from fapr_fast.repair.reader.routing import on_rows
from fapr_fast.repair.reader.stranger import StrangerConsensus
from fapr_fast.repair.reader.vote import READ_ALL, Consensus
from fapr_fast.repair.result import Refined

COPY, CHANGE = "consensus.tuned_copy.", "tuned_change."  # prefixes in a state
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
    """`reader` sizes the network. With `tuned_copy`, a copy of the base learns too, and votes in its place.

    `stranger` is for `ready`: the reader was trained elsewhere, and nothing has been measured on this base.
    """

    name = "fapr"
    preset = "reader"
    reads_features = False

    def __init__(
        self,
        base: Base,
        reader: ReaderSize | Mapping[str, Any] | None = None,
        tuned_copy: bool = False,
        stranger: bool = False,
    ) -> None:
        super().__init__(base)
        size = reader if isinstance(reader, ReaderSize) else ReaderSize(**reader or {})
        self.consensus = (StrangerConsensus if stranger else Consensus)(base, size)
        # Saved masks may be binary, or come from a model other than the one that a threshold was set for.
        self.optional_route = None if base.needs_prediction else Route("reader", "routed_rate", 1.0)
        if tuned_copy:
            self.consensus.tuned_copy = tuned.tuned_copy(base)
        self.to(self.like.device)

    def settings(self) -> dict[str, Any]:
        reader, has_copy = asdict(self.consensus.reader.size), self.consensus.tuned_copy is not None
        stranger = {"stranger": True} if self.is_stranger else {}
        return {"preset": self.preset, "reader": reader, "tuned_copy": has_copy, **stranger}

    @property
    def is_stranger(self) -> bool:
        return isinstance(self.consensus, StrangerConsensus)

    def base_output(self, images: Tensor, prediction: Tensor | None = None) -> BaseOutput:
        # Only a fit shows whether a base bears low precision.
        with low_precision(False) if self.is_stranger and not torch.compiler.is_compiling() else nullcontext():
            return super().base_output(images, prediction)

    def recipe(self) -> Mapping[str, Any]:
        return RECIPE

    def step_names(self) -> tuple[str, ...]:
        copy = () if self.consensus.tuned_copy is None else ("tuned copy",)
        return *copy, "vote with the second reader", "clearing of normal scans"

    def refine(self, images: Tensor, output: BaseOutput) -> Refined:
        # Without gradients the reader runs its fast kernels, and a caller who only wants masks need not know that.
        with torch.set_grad_enabled(torch.is_grad_enabled() and (self.training or images.requires_grad)):
            if self.route == "all" or self.optional_route is None or self.is_stranger:
                return self.consensus(images, output)
            routed = self.consensus.is_unsure(soft_dice(output.probability))
            states, none = (output.probability,) * (1 + len(self.step_names())), torch.zeros_like(routed)
            unread = Refined(states, None, none, flag=torch.zeros_like(routed, dtype=torch.uint8))
            # A trace reads every scan, unless `force_route` has ruled that out for a count of the FLOPs.
            skips = torch.jit.is_tracing() and self.consensus.read_below == 0
            refined = unread if skips else on_rows(routed, self.consensus, (images, output), unread)
            return refined._replace(routed=routed)

    def force_route(self, taken: bool) -> None:
        self.consensus.read_below.fill_(READ_ALL if taken else 0)

    def own_state(self) -> dict[str, Tensor]:
        """A tuned copy is too like the base to be shared, so only its difference from the base is given."""
        state = super().own_state()
        if self.consensus.tuned_copy is None:
            return state
        changes = tuned.difference(self.consensus.tuned_copy, self.base)
        kept = {name: value for name, value in state.items() if not name.startswith(COPY)}
        return kept | {CHANGE + name: value for name, value in changes.items()}

    def load_own_state(self, state: Mapping[str, Tensor]) -> list[str]:
        """Runs and checkpoints of format 1 hold the whole copy, which loads as it is."""
        changes = {name.removeprefix(CHANGE): value for name, value in state.items() if name.startswith(CHANGE)}
        if changes and self.consensus.tuned_copy is not None:
            whole = {COPY + name: value for name, value in tuned.changed(self.base, changes).items()}
            state = {name: value for name, value in state.items() if not name.startswith(CHANGE)} | whole
        return super().load_own_state(state)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        state, prefix = args[:2]
        has_copy = any(name.startswith(prefix + COPY) for name in state)
        if has_copy and self.consensus.tuned_copy is None:
            self.consensus.tuned_copy = tuned.tuned_copy(self.base).train(self.training)
        super()._load_from_state_dict(*args, **kwargs)

    def compile(self, **options: Any) -> None:
        """Compile the reader in place. The base and the routing stay eager."""
        (self.consensus if self.is_stranger else self.consensus.reader).compile(**options)
