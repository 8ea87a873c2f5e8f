"""The paper's ablations of the architecture. It names them and no more, so their exact forms are ours."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fapr_fast.ops.stage import StageMaps
from fapr_fast.repair.specialists.architecture import Architecture
from fapr_fast.repair.specialists.repair import COMPLETE, RECOVER, SUPPRESS, Outcome, Repair, RepairResult, Step

# Each ablation, and the specialist that it leaves out.
ABLATIONS = {
    "no-recovery": RECOVER,
    "no-completion": COMPLETE,
    "no-suppression": SUPPRESS,
    "shared-refiner": None,
    "parallel": None,
    "conditioned-on-m0": None,
    "reversed": None,
}


class AblatedRepair(Repair):
    """A `Repair` with one of `ABLATIONS`. It still has four states: a stage that is left out changes nothing."""

    def __init__(self, channels: Sequence[int], preset: str | Architecture, ablation: str) -> None:
        if ablation not in ABLATIONS:
            raise ValueError(f"unknown ablation {ablation!r}: choose from {', '.join(ABLATIONS)}")
        super().__init__(channels, preset)
        self.ablation = ablation
        if (absent := ABLATIONS[ablation]) is not None:
            delattr(self, absent)
        elif ablation == "shared-refiner":
            for specialist in self.recover, self.suppress:
                for name, part in self.complete.named_children():
                    setattr(specialist, name, part)
        elif ablation == "reversed":
            self.order = self.order[::-1]
        else:
            self.reads = (0, 0, 0)

    def run(self, probability: Tensor, features: Sequence[Tensor], missed: Tensor | None = None) -> RepairResult:
        states, outcomes = [probability], []
        for name, read in zip(self.order, self.reads, strict=True):
            outcomes.append(outcome := self.stage(name, states[read], features, missed))
            states.append(outcome.mask if read == len(states) - 1 else self.merge(states[-1], probability, outcome))
        _, gates, steps = zip(*outcomes, strict=True)
        return RepairResult(states[-1], tuple(states), gates, steps)

    def stage(self, name: str, mask: Tensor, features: Sequence[Tensor], missed: Tensor | None) -> Outcome:
        if name == ABLATIONS[self.ablation]:
            return Outcome(mask, torch.zeros_like(mask), None)
        if name == RECOVER:
            return self.recover_missed(mask, features, missed)
        specialist = getattr(self, name)
        (decoded,) = self.decode(features, mask, specialist)
        area, route_logit, sample_gate = self.router(self.router.pool(features[-1]), mask, int(name == SUPPRESS))
        maps: StageMaps = specialist(mask, area, decoded, sample_gate)
        return Outcome(maps.mask, maps.gate, Step(None, maps.candidate_logit, maps.gate_logit, route_logit))

    def merge(self, latest: Tensor, first: Tensor, outcome: Outcome) -> Tensor:
        """Apply to the latest state what a stage made of the first."""
        if self.ablation == "parallel":
            return (latest + outcome.mask - first).clamp(0, 1)
        # (1 - G) latest + G Q, given that the stage returned (1 - G) first + G Q.
        return (outcome.mask + (1 - outcome.gate) * (latest - first)).clamp(0, 1)

    def compile(self, **options: object) -> None:
        raise ValueError(f"the ablation {self.ablation} has no compiled form: use torch.compile(model)")
