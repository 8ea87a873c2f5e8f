"""The integer formats in plain float64. Each function rounds the last axis, and returns what the integers stand for."""

import torch
import torch.nn.functional as F
from hypothesis import settings
from scipy.linalg import hadamard

quick = settings(max_examples=15, deadline=None, derandomize=True, database=None)


def on_grid(x, step):
    step = step.clamp(min=1e-40)
    return (x / step).round() * step


def int16(x, is_column):
    return on_grid(x, x.norm(dim=-1, keepdim=True) / 32000)


def int8(x, is_column):
    """Padded and mixed, which leaves dot products as they were. Each group's dot product then fits in 16 bits."""
    groups = F.pad(x, (0, -x.shape[-1] % 128)).unflatten(-1, (-1, 8, 16))
    groups = (torch.tensor(hadamard(8), dtype=x.dtype) @ groups).flatten(-3, -2) / 8**0.5
    steps = [groups.abs() / 127, groups.norm(dim=-1, keepdim=True) / (168 if is_column else 190)]
    steps += [(groups[..., :8] + groups[..., 8:]).abs() / 127] * is_column
    return on_grid(groups.flatten(-2), torch.cat(steps, -1).amax((-2, -1))[..., None])


def product(rounded, rows, columns):
    return rounded(rows, False) @ rounded(columns, True).mT


def assert_rounds_like(ours, rounded, exact, most):
    """`ours` has the errors of `rounded`, but for the few values that FP32 puts on the other side of a tie."""
    error = (rounded - exact).norm()
    assert error <= most * exact.norm()
    assert (ours - rounded).norm() <= 0.35 * error + 1e-6 * exact.norm()
