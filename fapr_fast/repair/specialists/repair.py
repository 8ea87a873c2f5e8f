"""Three gated specialists, each working on the mask that the last one left."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn
from torch.func import debug_unwrap

from fapr_fast.ops.backends import in_reference_mode, is_exporting, values_are_hidden
from fapr_fast.ops.checks import check_count
from fapr_fast.ops.decode import decode
from fapr_fast.ops.moments import moments
from fapr_fast.ops.stage import StageMaps
from fapr_fast.repair.result import exportable
from fapr_fast.repair.specialists.architecture import Architecture, resolve
from fapr_fast.repair.specialists.compiled import Compiled, Method
from fapr_fast.repair.specialists.inputs import check_shapes, with_checked_values
from fapr_fast.repair.specialists.specialist import Specialist
from fapr_fast.repair.specialists.tail_router import TailRouter

RECOVER, COMPLETE, SUPPRESS = "recover", "complete", "suppress"


class Step(NamedTuple):
    """What the losses need from one stage."""

    rows: Tensor | None  # the samples that the miss stage ran on; None means all
    candidate_logit: Tensor
    gate_logit: Tensor
    route_logit: Tensor | None  # (N,), from the tail router


@exportable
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

    order: tuple[str, ...] = (RECOVER, COMPLETE, SUPPRESS)
    reads = (0, 1, 2)  # the state that each stage is given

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
        self.compiled: Compiled | None = None

    def forward(self, probability: Tensor, features: Sequence[Tensor], missed: Tensor | None = None) -> RepairResult:
        """`missed`, (N,) bool, routes samples through the miss stage; None routes none."""
        check_shapes(probability, features, missed, self.channels, self.router.hidden.weight)
        if torch.is_grad_enabled() and distributed.is_available() and distributed.is_initialized():
            # DistributedDataParallel waits for every weight's gradient, even in a step that routes no sample.
            idle = (weight for name, weight in self.named_parameters() if name.startswith(RECOVER))
            probability = probability + sum(weight[:0].sum() for weight in idle)
        result = with_checked_values(self.run, probability, features, missed)
        # A recorded graph returns only tensors.
        return result._replace(steps=()) if is_exporting() or torch.jit.is_tracing() else result

    def run(self, probability: Tensor, features: Sequence[Tensor], missed: Tensor | None = None) -> RepairResult:
        """`forward` for inputs that are known to be good."""
        recovered, first_gate, first_step = self.recover_missed(probability, features, missed)
        maps = self.through(Repair.complete_and_suppress, recovered, features)
        (completed, second_gate, *second), (suppressed, third_gate, *third) = maps[:5], maps[5:]
        states, gates = (probability, recovered, completed, suppressed), (first_gate, second_gate, third_gate)
        return RepairResult(suppressed, states, gates, (first_step, Step(None, *second), Step(None, *third)))

    def recover_missed(self, mask: Tensor, features: Sequence[Tensor], missed: Tensor | None) -> Outcome:
        """Stage 1, whose decoder runs only for the routed samples."""
        closed, hidden = torch.zeros_like(mask), values_are_hidden()
        if missed is None:
            return Outcome(mask, closed, None)
        # Neither an exported graph nor vmap can have a batch whose size depends on values.
        if hidden and (
            torch.compiler.is_compiling() or torch.onnx.is_in_onnx_export() or debug_unwrap(missed).dim() > 1
        ):
            return self.recover_gated(mask, features, missed.to(mask.device))
        rows, routed = missed.nonzero()[:, 0].to(mask.device), mask
        if len(rows) == 0 and not torch.jit.is_tracing():
            return Outcome(mask, closed, None)
        if len(rows) < len(mask) or hidden:
            routed, features = mask[rows], [feature[rows] for feature in features]
        maps = StageMaps(*self.through(Repair.recover_all, routed, features))
        step = Step(rows, maps.candidate_logit, maps.gate_logit, None)
        return Outcome(mask.index_copy(0, rows, maps.mask), closed.index_copy(0, rows, maps.gate), step)

    def recover_gated(self, mask: Tensor, features: Sequence[Tensor], missed: Tensor) -> Outcome:
        """Stage 1 for the whole batch, with `missed` as its sample gate. An export skips it when none is routed."""

        # Both branches must give the same strides, which flat tensors settle.
        def recover(mask: Tensor, missed: Tensor, *features: Tensor) -> tuple[Tensor, Tensor]:
            maps = self.recover_all(mask, *features, sample_gate=missed)
            return maps.mask.flatten(), maps.gate.flatten()

        def skip(mask: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor]:
            return mask.flatten().clone(), torch.zeros_like(mask.flatten())

        inputs = mask, missed, *features
        maps = torch.cond(missed.any(), recover, skip, inputs) if is_exporting() else recover(*inputs)
        return Outcome(maps[0].view_as(mask), maps[1].view_as(mask), None)

    def recover_all(self, mask: Tensor, *features: Tensor, sample_gate: Tensor | None = None) -> StageMaps:
        (decoded,) = self.decode(features, mask, self.recover)
        area = moments(mask)[:, 0]
        return self.recover(mask, area, decoded, torch.ones_like(area) if sample_gate is None else sample_gate.to(area))

    def complete_and_suppress(self, mask: Tensor, *features: Tensor) -> list[Tensor]:
        """The four maps and the route logit of stage 2, then of stage 3.

        Decoders do not read the mask, so both run first, together.
        """
        specialists = self.complete, self.suppress
        pooled = self.router.pool(features[-1])
        results = []
        for index, decoded in enumerate(self.decode(features, mask, *specialists)):
            area, route_logit, sample_gate = self.router(pooled, mask, index)
            maps = specialists[index](mask, area, decoded, sample_gate)
            mask = maps.mask
            results += [*maps, route_logit]
        return results

    def decode(self, features: Sequence[Tensor], mask: Tensor, *specialists: Specialist) -> Sequence[Tensor]:
        decoders = [specialist.decoder.tensors() for specialist in specialists]
        return decode(features, decoders, (mask.shape[2], mask.shape[3]), self.architecture.groups)

    def compile(self, **options: Any) -> None:
        """Run the stages through `torch.compile`, given `options`. On a GPU, inference also gets CUDA graphs."""
        self.compiled = Compiled(options)

    def through(self, method: Method, mask: Tensor, features: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.compiled is None or torch.compiler.is_compiling() or in_reference_mode():
            return method(self, mask, *features)
        return self.compiled(method, self, mask, *features)
