"""Each differentiable op beside `torch.compile` of its definition, and `context` beside the image libraries."""

import cv2
import kornia
import numpy as np
import pytest
import torch
from scipy import ndimage

import fapr_fast as fapr
from benchmarks.floors import arithmetic_floor, memory_floor
from benchmarks.workloads import lesion_maps
from fapr_fast import ops

MASKS = [(1, 128, 128), (1, 256, 256), (16, 256, 256), (3, 471, 562), (16, 1024, 1024)]
LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}


def label(shape):
    return "x".join(map(str, shape))


def time_op(measure, op, workload, implementation, arguments, floor=None, libraries=None):
    with fapr.reference():
        expected = op(*arguments)
    tensors = [x for x in (*arguments, expected) if isinstance(x, torch.Tensor)]
    torch.compiler.reset()
    definition = op.__globals__["definition"]
    functions = {"fapr_fast": op, "torch.compile": torch.compile(definition, dynamic=False), **(libraries or {})}
    function, floor = functions[implementation], floor or memory_floor(*tensors)
    extra = {"floor_seconds": floor, "bytes": sum(x.nbytes for x in tensors)}
    result = measure(f"{op.__name__} | {workload}", implementation, lambda: lambda: function(*arguments), **extra)
    assert (result - expected).norm() <= 1e-4 * expected.norm()


def context_by_sample(band):
    def run(masks):
        maps = np.empty((len(masks), 4, *masks.shape[2:]), np.float32)
        for mask, out in zip(masks.numpy()[:, 0], maps, strict=True):
            out[0], out[3] = mask, cv2.mean(mask)[0]
            band(mask, out[1])
            cv2.absdiff(mask, 0.5, out[2])
            cv2.addWeighted(out[2], -2, out[2], 0, 1, out[2])
        return torch.from_numpy(maps)

    return run


def kornia_context(masks):
    band = kornia.morphology.gradient(masks, torch.ones(5, 5))
    return torch.cat([masks, band, 1 - 2 * (masks - 0.5).abs(), masks.mean((2, 3), keepdim=True).expand_as(masks)], 1)


WINDOW = np.ones((5, 5), np.uint8)
CONTEXT_LIBRARIES = {
    "OpenCV": context_by_sample(lambda mask, out: cv2.morphologyEx(mask, cv2.MORPH_GRADIENT, WINDOW, out)),
    "SciPy": context_by_sample(lambda mask, out: ndimage.morphological_gradient(mask, (5, 5), output=out)),
    "kornia": kornia_context,
}


@pytest.mark.parametrize("implementation", ["fapr_fast", "torch.compile", *CONTEXT_LIBRARIES])
@pytest.mark.parametrize("shape", MASKS, ids=label)
def test_context(measure, shape, implementation):
    if implementation == "kornia" and shape == MASKS[-1]:
        pytest.skip("kornia unfolds each window, which takes gigabytes here")
    arguments = [lesion_maps(shape[0], shape[1:])]
    time_op(measure, ops.context, label(shape), implementation, arguments, libraries=CONTEXT_LIBRARIES)


@pytest.mark.parametrize("implementation", ["fapr_fast", "torch.compile"])
@pytest.mark.parametrize("shape", MASKS, ids=label)
def test_gated_update(measure, shape, implementation):
    arguments = [*(lesion_maps(shape[0], shape[1:], seed) for seed in range(3)), torch.rand(shape[0])]
    time_op(measure, ops.gated_update, label(shape), implementation, arguments)


@pytest.mark.parametrize("implementation", ["fapr_fast", "torch.compile"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(1, 320, 16, 16), (1, 32, 256, 256), (16, 48, 118, 141)], ids=label)
def test_group_norm_gelu(measure, shape, layout, implementation):
    arguments = [torch.randn(shape).contiguous(memory_format=LAYOUTS[layout]), 8, *torch.randn(2, shape[1])]
    time_op(measure, ops.group_norm_gelu, f"{label(shape)}, {layout}", implementation, arguments)


@pytest.mark.parametrize("implementation", ["fapr_fast", "torch.compile"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("shape", "skip_channels", "outputs"),
    [((1, 256, 8, 8), 160, 320), ((1, 48, 128, 128), 0, 32), ((16, 32, 59, 71), 64, 16)],
    ids=["coarse", "fine", "batch"],
)
def test_upsample_conv(measure, shape, skip_channels, outputs, layout, implementation):
    batch, channels, height, width = shape
    x = torch.randn(shape).contiguous(memory_format=LAYOUTS[layout])
    skip = torch.randn(batch, skip_channels, 2 * height, 2 * width).contiguous(memory_format=LAYOUTS[layout])
    weight = torch.randn(outputs, channels + skip_channels, 3, 3)
    if implementation == "torch.compile":
        weight = weight.contiguous(memory_format=LAYOUTS[layout])
    workload = f"{label(shape)} + {skip_channels} to {outputs}, {layout}"
    floor = arithmetic_floor(weight.numel() * batch * 4 * height * width)
    time_op(measure, ops.upsample_conv, workload, implementation, [x, skip if skip_channels else None, weight], floor)
