"""The baselines that need no training, and that a repair has to beat."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fapr_fast.metrics import dice
from fapr_fast.ops.components import largest_component
from fapr_fast.repair.method import Example, Method
from fapr_fast.repair.result import Refined

if TYPE_CHECKING:
    from fapr_fast.bases import Base, BaseOutput

# Probabilities from 0.0003 to 0.9997. Nearest to 0.5 first, so that a tie changes the least.
CUT_LOGITS = sorted((step / 4 for step in range(-32, 33)), key=abs)


class Threshold(Method):
    """The threshold with the best mean Dice on validation. The logits are shifted so that it lies at 0.5."""

    name = "threshold"
    reads_features = False
    cut_logit: Tensor

    def __init__(self, base: "Base") -> None:
        super().__init__(base)
        self.register_buffer("cut_logit", torch.tensor(0.0))

    def refine(self, images: Tensor, output: "BaseOutput") -> Refined:
        return Refined((output.probability, (output.logits - self.cut_logit).sigmoid()))

    def calibrate(self, validation: Iterable[Example]) -> None:
        totals = [
            torch.stack([dice(example.output.logits >= cut, example.truth >= 0.5).sum() for cut in CUT_LOGITS])
            for example in validation
        ]
        self.cut_logit.fill_(CUT_LOGITS[int(torch.stack(totals).sum(0).argmax())])


class LargestComponent(Method):
    """Drops every connected component of the mask but the largest."""

    name = "largest-component"
    reads_features = False

    def refine(self, images: Tensor, output: "BaseOutput") -> Refined:
        probability = output.probability
        dropped = (probability >= 0.5) & ~largest_component(probability).bool()
        return Refined((probability, probability.masked_fill(dropped, 0)))


class FlipAverage(Method):
    """The mean of the base's probabilities for the scan and its mirror image; with `vertical`, for all four flips."""

    name = "flip-average"
    reads_features = False

    def __init__(self, base: "Base", vertical: bool = False) -> None:
        super().__init__(base)
        if base.needs_prediction:
            raise ValueError("flip averaging runs the base on mirrored scans, so it needs a model, not saved masks")
        if not isinstance(vertical, bool):
            raise TypeError(f"vertical must be true or false, got {vertical!r}")
        self.vertical = vertical

    def settings(self) -> dict[str, Any]:
        return {"vertical": self.vertical}

    def refine(self, images: Tensor, output: "BaseOutput") -> Refined:
        flips = [(3,), (2,), (2, 3)] if self.vertical else [(3,)]
        views = [self.base.mask_only(images.flip(axes)).probability.flip(axes) for axes in flips]
        return Refined((output.probability, torch.stack([output.probability, *views]).mean(0)))
