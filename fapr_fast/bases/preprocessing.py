"""From images in [0, 1] to what a network was trained on."""

from collections.abc import Callable

import torch
from torch import Tensor

from fapr_fast.bases.networks.ukan import published_preprocess

Preprocess = Callable[[Tensor], Tensor]
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # means and deviations
# The named preprocessing for a mean and a deviation.
STATISTICS = {IMAGENET: "imagenet", ((0.5,) * 3, (0.5,) * 3): "symmetric", ((0,) * 3, (1,) * 3): "none"}
IMAGENET_AFFINES = [(1 / deviation, -mean / deviation) for mean, deviation in zip(*IMAGENET, strict=True)]


def with_channels(images: Tensor, count: int) -> Tensor:
    """Repeat grey to three channels, or take the luma of RGB."""
    if images.shape[1] == count:
        return images
    if count == 3:
        return images.repeat(1, 3, 1, 1)
    red, green, blue = images.split(1, 1)
    # BT.601, in a form that returns grey saved as RGB unchanged.
    return green + 0.299 * (red - green) + 0.114 * (blue - green)


def _unchanged(images: Tensor) -> Tensor:
    return images


def _imagenet(images: Tensor) -> Tensor:
    # Plain numbers need no copy to the device, which a CUDA graph could not capture.
    planes = zip(images.split(1, 1), *IMAGENET, strict=False)
    return torch.cat([(plane - mean) / deviation for plane, mean, deviation in planes], 1)


def _symmetric(images: Tensor) -> Tensor:
    return 2 * images - 1


def _eight_bit(images: Tensor) -> Tensor:
    return 255 * images


def _z_score(images: Tensor) -> Tensor:
    centred = images - images.mean((2, 3), keepdim=True)
    return centred / centred.square().mean((2, 3), keepdim=True).sqrt().clamp(min=1e-4)


PREPROCESSING: dict[str, Preprocess] = {
    "none": _unchanged,
    "imagenet": _imagenet,
    "symmetric": _symmetric,
    "255": _eight_bit,
    "zscore": _z_score,
    "ukan": published_preprocess,
}


def resolve_preprocess(preprocess: str | Preprocess | None) -> Preprocess:
    if callable(preprocess):
        return preprocess
    name = "none" if preprocess is None else preprocess
    if not isinstance(name, str) or name not in PREPROCESSING:
        raise ValueError(f"preprocess must be a function or one of {', '.join(PREPROCESSING)}, got {preprocess!r}")
    return PREPROCESSING[name]


def preprocessed(images: Tensor, preprocess: Preprocess) -> Tensor:
    inputs = preprocess(images)
    if inputs.shape[2:] != images.shape[2:]:
        raise ValueError("preprocess must keep the size of the images: set the working size with size=")
    return inputs


def preprocess_name(preprocess: Preprocess) -> str:
    return next((name for name, known in PREPROCESSING.items() if known is preprocess), "custom")
