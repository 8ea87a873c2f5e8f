"""The fast way through a frozen network on a CPU: record it once, fuse it, check it, and then replay it."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from fapr_fast.bases.fusion.program import Program, Recording
from fapr_fast.bases.fusion.rewrite import fuse
from fapr_fast.ops.backends import warn_once
from fapr_fast.ops.checks import autocast_dtype
from fapr_fast.ops.conv_relu import has_kernel

Forward = Callable[[Tensor], Sequence[Tensor]]
# Rounding gives about 1e-6, and a wrong rewrite far more.
TOLERANCE = 1e-4


class FusedPass:
    """A cache, which copies and pickles leave out."""

    def __init__(self) -> None:
        self._built: tuple[Forward | None, list[Tensor], int] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return FusedPass, ()

    def clear(self) -> None:
        self._built = None

    @staticmethod
    def suits(inputs: Tensor) -> bool:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return False
        return has_kernel(inputs) and inputs.dtype == torch.float32 and autocast_dtype(inputs) is None

    def __call__(self, network: torch.nn.Module, plain: Forward, inputs: Tensor) -> Sequence[Tensor]:
        """`plain(inputs)`, where `plain` runs `network` and `inputs` always have one size."""
        built = self._built
        if built is None or built[2] != _edits(built[1]):
            weights = [*network.parameters(), *network.buffers()]
            built = self._built = _build(plain, inputs.shape[1:]), weights, _edits(weights)
        return (built[0] or plain)(inputs)


def _edits(weights: Sequence[Tensor]) -> int:
    return sum(tensor._version for tensor in weights if not tensor.is_inference())


def _build(plain: Forward, shape: Sequence[int]) -> Forward | None:
    """The fastest replay that gives what `plain` gives, on an image that the recording did not see."""
    noise = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    recording = Recording(plain, noise[:1].clone())
    expected = [torch.cat(pair) for pair in zip(recording.results, plain(noise[1:].clone()), strict=True)]
    program = Program(fuse(recording.calls))
    # A network may bake the batch size into a reshape.
    for replay in partial(_together, program), partial(_one_by_one, program):
        if not recording.reads_values and _agrees(replay, noise.clone(), expected):
            return replay
    warn_once("the base runs its slower plain layers, because a fused replay of them could give other results")
    return None


def _together(program: Program, inputs: Tensor) -> Sequence[Tensor]:
    return program(inputs.contiguous(memory_format=torch.channels_last))


def _one_by_one(program: Program, inputs: Tensor) -> Sequence[Tensor]:
    results = [_together(program, image) for image in inputs.split(1)]
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


def _agrees(replay: Forward, inputs: Tensor, expected: Sequence[Tensor]) -> bool:
    try:
        pairs = zip(replay(inputs), expected, strict=True)
        return all(got.shape == want.shape and (got - want).norm() <= TOLERANCE * want.norm() for got, want in pairs)
    except (RuntimeError, ValueError, TypeError):
        return False
