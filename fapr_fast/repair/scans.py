"""The scans that a method accepts, and their way to the working size and back."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fapr_fast.ops.checks import check_companion, check_maps
from fapr_fast.ops.frozen.resample import resample
from fapr_fast.ops.registry import define_check

# Resampling may overshoot [0, 1] by a rounding error.
ROUNDING = 1e-4
# A frame is blank if all but this share of it, which leaves room for text, lies this close to its mean.
BLANK_SHARE, BLANK_SPREAD = 0.02, 0.05
BLANK_GRID = 32


def check_scans(images: Tensor, prediction: Tensor | None, needs_prediction: bool, device: torch.device) -> None:
    check_maps("images", images)
    if images.shape[1] not in (1, 3):
        raise ValueError(f"images must have shape (N, 1 or 3, H, W), got {tuple(images.shape)}")
    if images.device != device:
        raise ValueError(f"images are on device {images.device}, but the model is on {device}")
    if prediction is None and needs_prediction:
        raise ValueError("this model repairs existing masks: pass them as `prediction`, with shape (N, 1, H, W)")
    if prediction is not None:
        if not needs_prediction:
            raise ValueError("this model's base makes its own masks, so it takes no `prediction`")
        check_companion("prediction", prediction, (images.shape[0], 1, *images.shape[2:]), images, mixed=True)


def _check_range(maps: Tensor, name: str) -> None:
    if maps.numel() == 0 or maps.is_meta:
        return
    low, high = torch.stack(maps.detach().aminmax()).tolist()
    if math.isnan(low):
        raise ValueError(f"there is NaN in {name}")
    if low < -ROUNDING or high > 1 + ROUNDING:
        advice = "divide 8-bit values by 255" if low >= 0 else "pass the values before any normalisation"
        raise ValueError(f"{name} must lie in [0, 1], got {low:.4g} to {high:.4g}: {advice}")


# Returns the maps once they are known to lie in [0, 1].
in_unit_range = define_check("in_unit_range(Tensor maps, str name) -> Tensor", _check_range)


def is_blank(images: Tensor) -> Tensor:
    """(N,) bool, judged from a grid of pixels."""
    grid = images[:, :, :: max(images.shape[2] // BLANK_GRID, 1), :: max(images.shape[3] // BLANK_GRID, 1)].float()
    return ((grid - grid.mean((2, 3), keepdim=True)).abs() > BLANK_SPREAD).float().mean((1, 2, 3)) < BLANK_SHARE


def resize(maps: Tensor, size: tuple[int, ...] | None) -> Tensor:
    """Resample maps in [0, 1] bilinearly, with antialiasing where they shrink. None keeps their size."""
    if size is not None and torch.compiler.is_exporting():
        return _resize_by_products(maps, size)
    if size is not None and torch.jit.is_tracing() and not torch.onnx.is_in_onnx_export():
        # A trace keeps no branch on sizes. Where maps grow, antialiasing changes nothing.
        return F.interpolate(maps.float(), size, mode="bilinear", antialias=True).clamp(0, 1).to(maps.dtype)
    if size is None or maps.shape[2:] == size:
        return maps
    return resample(maps.to(torch.promote_types(maps.dtype, torch.float32)), size, (0, 1)).to(maps.dtype)


def average_to(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Resample by taking means over areas. Apple's GPUs can only by whole factors, so they borrow the CPU."""
    if maps.is_mps:
        return average_to(maps.cpu(), size).to(maps.device)
    return F.adaptive_avg_pool2d(maps, (size[0], size[1]))


def _resize_by_products(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    """The same for any runtime, and with no branch on sizes: OpenVINO ignores the antialiasing of ONNX's Resize."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    (height, width), (new_height, new_width) = maps.shape[2:], size
    if statically_known_true(height == new_height) and statically_known_true(width == new_width):
        return maps
    return (_triangles(height, new_height, maps) @ maps @ _triangles(width, new_width, maps).T).clamp(0, 1)


def _triangles(old: int, new: int, like: Tensor) -> Tensor:
    """(new, old) weights. Positions are whole numbers, which a runtime that computes in BF16 leaves exact."""
    source, target = (torch.arange(1, 2 * count, 2, device=like.device) for count in (old, new))
    distance = (source * new - target[:, None] * old).abs()
    weights = (-distance + 2 * torch.sym_max(old, new)).clamp(min=0).to(like.dtype)
    return weights / weights.sum(1, keepdim=True)


def carry_over(prediction: Tensor, before: Tensor, after: Tensor, lasts: Tensor) -> Tensor:
    """`after`, with the detail that the working size took from `prediction`.

    The detail fades, and is gone where `before` has moved the share `lasts` of its way to 0 or 1.
    """
    moved = torch.maximum((after - before) / (1 - before).clamp(min=1e-4), (before - after) / before.clamp(min=1e-4))
    return prediction + (after - before) - (prediction - before) * (moved / lasts).clamp(max=1)
