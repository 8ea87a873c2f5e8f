"""A batch, a few scans at a time. Larger maps would leave the cache, and come as fresh pages from the system."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

THREAD_PIXELS = 256**2


def in_parts(forward: Callable[[Tensor], Sequence[Tensor]], images: Tensor, count: int = 0) -> Sequence[Tensor]:
    """`forward(images)`, for `count` scans at a time, or by default as many as keep every thread busy."""
    count = count or torch.get_num_threads() * max(1, THREAD_PIXELS // (images.shape[2] * images.shape[3]))
    if len(images) <= count:
        return forward(images)
    return [torch.cat(parts) for parts in zip(*map(forward, images.split(count)), strict=True)]
