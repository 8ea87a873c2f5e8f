"""A valid call of each op, at any batch and size."""

from itertools import pairwise

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fapr_fast import ops
from fapr_fast.ops.decode import decode
from fapr_fast.ops.moments import moments
from fapr_fast.ops.stage import stage


class RegisteredCalls(TorchDispatchMode):
    """Records the calls of this library's registered ops."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op.namespace == "fapr":
            self.calls.append((op, arguments))
        return op(*arguments, **(options or {}))


def half(size):
    return tuple((side + 1) // 2 for side in size)


def weight(outputs, inputs, side=3):
    return torch.randn(outputs, inputs, side, side) / (side * inputs**0.5)


def context_call(batch, size, radius=2):
    return ops.context, (torch.rand(batch, 1, *size), radius)


def moments_call(batch, size):
    return moments, (torch.rand(batch, 1, *size),)


def gated_update_call(batch, size, channels=1):
    return ops.gated_update, (*torch.rand(3, batch, channels, *size), torch.rand(batch))


def group_norm_gelu_call(batch, size, channels=24, groups=4):
    x = torch.randn(batch, channels, *size) + torch.randn(channels, 1, 1)
    return ops.group_norm_gelu, (x, groups, torch.randn(channels), torch.randn(channels))


def upsample_conv_call(batch, size, channels=16, skips=8, outputs=16):
    skip = torch.randn(batch, skips, *size) if skips else None
    return ops.upsample_conv, (torch.randn(batch, channels, *half(size)), skip, weight(outputs, channels + skips))


def stage_call(batch, size, removes=False, radius=2, width=16):
    heads = [
        tensor
        for _ in range(2)
        for tensor in (2 * weight(width, 4), torch.randn(width), weight(1, width, 1), torch.randn(1))
    ]
    mask, decoded = torch.rand(batch, 1, *size), torch.randn(batch, 1, *size)
    return stage, (mask, torch.rand(batch), decoded, torch.rand(batch), heads, removes, radius)


def decode_call(batch, size, channels=(8, 16), widths=(16, 16), decoders=2, groups=2):
    features, level_size = [], size
    for count in channels:
        level_size = half(level_size)
        features.append(torch.randn(batch, count, *level_size))

    def parameters():
        for (below, width), skip in zip(pairwise((channels[-1], *widths)), (*channels[-2::-1], 0), strict=True):
            for inputs in (below + skip, width):
                yield from (weight(width, inputs), 1 + 0.3 * torch.randn(width), 0.3 * torch.randn(width))
        yield from (weight(1, widths[-1], 1), torch.randn(1))

    return decode, (features, [list(parameters()) for _ in range(decoders)], size, groups)


CALLS = {
    "context": context_call,
    "moments": moments_call,
    "gated_update": gated_update_call,
    "group_norm_gelu": group_norm_gelu_call,
    "upsample_conv": upsample_conv_call,
    "stage": stage_call,
    "decode": decode_call,
}
