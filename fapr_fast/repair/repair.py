"""Three gated specialists, each working on the mask that the last one left."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fapr_fast.ops.checks import check_count
from fapr_fast.ops.decode import decode
from fapr_fast.ops.moments import moments
from fapr_fast.repair.architecture import Architecture, resolve
from fapr_fast.repair.inputs import check_shapes, checked_values
from fapr_fast.repair.specialist import Specialist
from fapr_fast.repair.tail_router import TailRouter


class Step(NamedTuple):
    """What the losses need from one stage."""

    rows: Tensor | None  # the samples that the miss stage ran on; None means all
    candidate_logit: Tensor
    gate_logit: Tensor
    route_logit: Tensor | None  # (N,), from the tail router


class RepairResult(NamedTuple):
    probability: Tensor
    states: tuple[Tensor, ...]  # M0 to M3
    gates: tuple[Tensor, ...]  # sample gate times pixel gate, for each of the three stages
    steps: tuple[Step | None, ...]  # None for a stage that did not run


class Outcome(NamedTuple):
    mask: Tensor
    gate: Tensor
    step: Step | None


class Repair(nn.Module):
    """Repairs a probability map, given the feature pyramid of the model that made it.

    `channels` counts the channels of 3 to 6 features, finest first. The first is half the size of the
    map, and each next one half again, rounded up.
    """

    def __init__(self, channels: Sequence[int] = (16, 32, 128, 160, 256), preset: str | Architecture = "paper") -> None:
        super().__init__()
        if not 3 <= len(channels) <= 6:
            raise ValueError(f"Repair takes 3 to 6 features, got {len(channels)} channel counts")
        for count in channels:
            check_count("a channel count", count, 1)
        self.channels = tuple(channels)
        self.architecture = resolve(preset)
        self.recover = Specialist(channels, self.architecture, removes=False)
        self.complete = Specialist(channels, self.architecture, removes=False)
        self.suppress = Specialist(channels, self.architecture, removes=True)
        self.router = TailRouter(channels[-1], self.architecture.router_width)

    def forward(self, probability: Tensor, features: Sequence[Tensor], missed: Tensor | None = None) -> RepairResult:
        """`missed`, (N,) bool, routes samples through the miss stage; None routes none."""
        check_shapes(probability, features, missed, self.channels, self.router.hidden.weight)
        return self.run(checked_values(probability, features), features, missed)

    def run(self, probability: Tensor, features: Sequence[Tensor], missed: Tensor | None = None) -> RepairResult:
        """`forward` for inputs that are known to be good."""
        first = self.recover_missed(probability, features, missed)
        masks, gates, steps = zip(first, *self.complete_and_suppress(first.mask, features), strict=True)
        return RepairResult(masks[-1], (probability, *masks), gates, steps)

    def recover_missed(self, mask: Tensor, features: Sequence[Tensor], missed: Tensor | None) -> Outcome:
        """Stage 1, whose decoder runs only for the routed samples."""
        closed = torch.zeros_like(mask)
        if missed is None or len(rows := missed.nonzero()[:, 0].to(mask.device)) == 0:
            return Outcome(mask, closed, None)
        routed = mask
        if len(rows) < len(mask):
            routed, features = mask[rows], [feature[rows] for feature in features]
        (decoded,) = self.decode(features, routed, self.recover)
        area = moments(routed)[:, 0]
        maps = self.recover(routed, area, decoded, torch.ones_like(area))
        step = Step(rows, maps.candidate_logit, maps.gate_logit, None)
        return Outcome(mask.index_copy(0, rows, maps.mask), closed.index_copy(0, rows, maps.gate), step)

    def complete_and_suppress(self, mask: Tensor, features: Sequence[Tensor]) -> list[Outcome]:
        """Stages 2 and 3. Decoders do not read the mask, so both run first, together."""
        specialists = self.complete, self.suppress
        pooled = self.router.pool(features[-1])
        outcomes = []
        for index, decoded in enumerate(self.decode(features, mask, *specialists)):
            summary = moments(mask)
            route_logit = self.router(pooled, summary)[:, index]
            maps = specialists[index](mask, summary[:, 0], decoded, route_logit.sigmoid())
            mask = maps.mask
            outcomes.append(Outcome(mask, maps.gate, Step(None, maps.candidate_logit, maps.gate_logit, route_logit)))
        return outcomes

    def decode(self, features: Sequence[Tensor], mask: Tensor, *specialists: Specialist) -> Sequence[Tensor]:
        decoders = [specialist.decoder.tensors() for specialist in specialists]
        return decode(features, decoders, (mask.shape[2], mask.shape[3]), self.architecture.groups)
