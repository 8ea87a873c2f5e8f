"""A trained reader in a few megabytes: each tensor is stored as its change from DINOv2, and large changes at low rank.

Unpacking gives plain weights again, so a packed reader runs exactly as fast as any other.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

State = Mapping[str, Tensor]
INT8_PEAK = 127


def pack(trained: State, start: State, rank: int) -> dict[str, Tensor]:
    """`start` holds the first values of some of the tensors. The others are stored whole."""
    packed = {"origin": _origin(start)}
    for name, value in trained.items():
        if name not in start:
            packed[f"{name}/whole"] = value.half() if value.dim() > 2 else value
        elif not (change := value - start[name]).any():
            continue
        elif change.dim() == 2:
            packed |= {f"{name}/{part}": factor for part, factor in _factors(change, rank).items()}
        else:
            packed[f"{name}/change"] = change.half()
    return packed


def unpack(packed: State, start: State) -> dict[str, Tensor]:
    if not torch.isclose(_origin(start), packed["origin"], rtol=1e-5):
        raise ValueError("these are not the weights of DINOv2 that the ready-made reader was trained from")
    state = dict(start)
    for key, value in packed.items():
        name, _, part = key.partition("/")
        if part == "whole":
            state[name] = value.float() if value.is_floating_point() else value
        elif part == "change":
            state[name] = start[name] + value
        elif part == "scale":
            state[name] = start[name].addmm(packed[f"{name}/left"] * value, packed[f"{name}/right"].float())
    return state


def _factors(change: Tensor, rank: int) -> dict[str, Tensor]:
    """Two int8 matrices and a scale for each of their inner `rank` directions, which together come near `change`."""
    left, strength, right = torch.linalg.svd(change, full_matrices=False)
    left, right = left[:, :rank], right[:rank]
    left_step, right_step = left.abs().amax(0) / INT8_PEAK, right.abs().amax(1) / INT8_PEAK
    return {
        "left": (left / left_step).round().to(torch.int8),
        "right": (right / right_step[:, None]).round().to(torch.int8),
        "scale": strength[:rank] * left_step * right_step,
    }


def _origin(start: State) -> Tensor:
    """Tells models apart. A checksum would not do, since resampled positions differ in their last bit between CPUs."""
    return torch.stack([value.abs().sum() for value in start.values()]).sum()
