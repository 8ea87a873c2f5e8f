"""What a method makes of a batch of scans."""

from contextlib import suppress
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor


def exportable[Kind: type](kind: Kind) -> Kind:
    """`torch.export.save` needs a name for a named tuple, and has no public way to take one."""
    with suppress(AttributeError):
        torch.utils._pytree._register_namedtuple(kind, serialized_type_name=f"fapr_fast.{kind.__name__}")
    return kind


class Flag(IntEnum):
    """Why a scan was left with the base's mask, whatever the repair made of it."""

    NONE = 0
    BLANK = 1
    UNFAMILIAR = 2

    @property
    def reason(self) -> str:
        return ("", "blank frame", "unlike the training data")[self]


class Refined(NamedTuple):
    """A method's work, at the working size. What it leaves out takes the value in the comment."""

    states: tuple[Tensor, ...]  # probability maps: the base's, then one for each step
    gates: tuple[Tensor, ...] | None = ()  # None presents the whole change as the paper's three stages
    missed: Tensor | None = None  # no scan
    rolled_back: Tensor | None = None  # no scan
    routed: Tensor | None = None  # every scan
    flag: Tensor | None = None  # Flag.NONE
    witness: Tensor | None = None  # a probability map of any size, with doubts that the last state hides

    def chosen(self) -> Tensor:
        """The last state, or the first for the scans that are rolled back."""
        if self.rolled_back is None or self.states[-1] is self.states[0]:
            return self.states[-1]
        return torch.where(self.rolled_back.view(-1, 1, 1, 1), self.states[0], self.states[-1])


@exportable
class Result(NamedTuple):
    mask: Tensor  # (N, 1, H, W) bool, at the input's size
    probability: Tensor  # likewise
    confidence: Tensor  # (N,) in [0, 1]: an estimate of the mask's Dice
    routed: Tensor  # (N,) bool: the repair worked on the scan; the others keep the base's map
    cleared: Tensor  # (N,) bool: the base drew something, and the mask is empty
    missed: Tensor  # (N,) bool: treated as a gross miss
    rolled_back: Tensor  # (N,) bool: the base's map was restored
    flag: Tensor  # (N,) uint8, values of `Flag`
    steps: tuple[Tensor, ...]  # at the working size: the base's map, then one for each of `Method.step_names`
    step_gates: tuple[Tensor, ...] | None  # None for a method that has no gates of its own

    @property
    def reasons(self) -> list[str]:
        """Each scan's flag in words; empty where it has none."""
        return [Flag(value).reason for value in self.flag.tolist()]

    @property
    def states(self) -> tuple[Tensor, ...]:
        """From the base's map to the last repaired one. For FAPR these are the paper's M0 to M3."""
        if self.step_gates is not None:
            return self.steps
        first, last = self.steps[0], self.steps[-1]
        completed = torch.maximum(first, last)
        return first, torch.where(self.missed.view(-1, 1, 1, 1), completed, first), completed, last

    @property
    def gates(self) -> tuple[Tensor, ...]:
        """How far each state moved towards its candidate."""
        if self.step_gates is not None:
            return self.step_gates
        return tuple((after != before).to(after.dtype) for before, after in pairwise(self.states))
