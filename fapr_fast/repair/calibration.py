"""What `fit` measures on the validation cases and keeps with the weights."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from fapr_fast.repair.confidence import WEIGHTS, evidence, monomials


class Calibrated(nn.Module):
    """A module whose own buffers stay in FP32 when it is cast lower: in BF16, a threshold of 0.9985 would be 1.

    `unmeasured` are buffers that a stored state may lack, with the values that they have until `fit` measures them.
    """

    def __init__(self, **unmeasured: Any) -> None:
        super().__init__()
        self.unmeasured = unmeasured
        for name, value in self.unmeasured.items():
            self.register_buffer(name, torch.tensor(value))

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        state, prefix = args[:2]
        for name, value in self.unmeasured.items():
            state.setdefault(prefix + name, torch.tensor(value))
        super()._load_from_state_dict(*args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        exact = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, before in exact.items():
            after = self.get_buffer(name)
            if after.is_floating_point() and after.itemsize < torch.float32.itemsize:
                setattr(self, name, before.to(after.device, torch.float32))
        return self


class Calibration(Calibrated):
    """The findings that every method has."""

    faithful: Tensor  # low precision gave the masks of FP32
    bf16: Tensor  # OpenVINO's bf16 was there to take part in that trial
    weights: Tensor  # of the evidence of a mask's Dice
    detail_lasts: Tensor  # for `carry_over`; not measured, but kept so that a stored run's results stay the same
    basis: Tensor

    def __init__(self) -> None:
        super().__init__(
            faithful=False,
            bf16=False,
            weights=[usual for usual, _ in WEIGHTS.values()],
            detail_lasts=1 / 3,  # if a saved mask's outline lasted longer, it would cut specks off the new one
        )
        self.register_buffer("basis", monomials(), persistent=False)

    def confidence(self, probability: Tensor, witness: Tensor | None = None) -> Tensor:
        return (evidence(probability, self.basis, witness) * self.weights).sum(1).sigmoid().float()
