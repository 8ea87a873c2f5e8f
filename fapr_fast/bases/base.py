"""What every base gives to a repair method."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fapr_fast.ops.checks import check_count

Size = tuple[int, int]
SizeOption = int | Sequence[int] | None
MAX_SIDE = 8192


class BaseOutput(NamedTuple):
    probability: Tensor  # (N, 1, H, W)
    logits: Tensor  # likewise
    features: tuple[Tensor, ...]  # finest first; each is half the size of the last, rounded up


class Base(nn.Module):
    """Images in [0, 1] at the working size, with 1 or 3 channels, to a `BaseOutput`."""

    needs_prediction = False

    def __init__(self, size: SizeOption, channels: Sequence[int]) -> None:
        super().__init__()
        self.size = working_size(size)
        self._channels = tuple(channels)

    @property
    def channels(self) -> tuple[int, ...]:
        """Of each feature. Only a method that reads the features asks."""
        if not self._channels:
            raise ValueError(
                "this method reads the base's features, but no feature maps were found inside the model: use the "
                "default preset, which needs none, or, in a PyTorch model, name some modules with taps= (--taps)"
            )
        return self._channels

    def forward(self, images: Tensor, prediction: Tensor | None = None) -> BaseOutput:
        raise NotImplementedError

    def mask_only(self, images: Tensor, prediction: Tensor | None = None) -> BaseOutput:
        """`forward` without the features, and without the work that they cost."""
        return self(images, prediction)._replace(features=())

    def describe(self) -> str:
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        """Everything but the weights that decides the output, ready for JSON."""
        raise NotImplementedError

    def frozen_tensors(self) -> Mapping[str, Tensor]:
        return {}

    def trainable_parameters(self) -> list[nn.Parameter]:
        return []

    def fingerprint(self) -> str:
        """SHA-256 of the settings and the frozen weights. Device and memory format do not count."""
        digest = hashlib.sha256(json.dumps(self.settings(), sort_keys=True).encode())
        for tensor in self.frozen_tensors().values():
            digest.update(str(tuple(tensor.shape)).encode())
            for part in tensor.detach().flatten().split(2**22):  # an ONNX file is one tensor
                digest.update(part.to("cpu", torch.float32).contiguous().numpy().tobytes())
        return digest.hexdigest()

    def __repr__(self) -> str:
        return self.describe()


def working_size(size: SizeOption) -> Size | None:
    if size is None:
        return None
    sides = tuple(size) if isinstance(size, Sequence) and not isinstance(size, str) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"size must be a number, a (height, width) pair or None, got {size!r}")
    for side in sides:
        check_count("size", side, 1)
    if max(sides) > MAX_SIDE:
        raise ValueError(f"size must be at most {MAX_SIDE} a side, got {size}")
    return sides


def size_text(size: Sequence[int] | None) -> str:
    return "native" if size is None else "x".join(map(str, size))


def level_size(size: Sequence[int], level: int) -> Size:
    """The size after `level` halvings, each rounded up."""
    stride = 2**level
    return (size[0] + stride - 1) // stride, (size[1] + stride - 1) // stride
