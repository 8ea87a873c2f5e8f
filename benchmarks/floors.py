"""The least time that this machine could take, from its measured rates."""

import functools
import timeit

import torch


def fastest(function, repeat=30):
    return min(timeit.repeat(function, number=1, repeat=repeat))


def memory_floor(*tensors):
    """Seconds to move these tensors' bytes once: a copy of half as many, into memory that already exists."""
    source = torch.rand(sum(tensor.nbytes for tensor in tensors) // 8)
    target = source.clone()
    return fastest(lambda: target.copy_(source))


@functools.cache
def peak_macs():
    """FP32 multiply-adds a second, in a large direct convolution by oneDNN on its own layout."""
    x, weight = torch.randn(1, 256, 64, 64).to_mkldnn(), torch.randn(256, 256, 3, 3).to_mkldnn()
    return weight.numel() * 64 * 64 / fastest(lambda: torch.conv2d(x, weight, padding=1), repeat=150)


def arithmetic_floor(direct_macs):
    """Seconds for the products of Winograd's F(4x4, 3x3) alone: a quarter of direct convolution's."""
    return direct_macs / 4 / peak_macs()
