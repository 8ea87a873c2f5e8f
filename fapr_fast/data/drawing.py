"""Masks drawn over scans."""

from collections.abc import Mapping

import numpy as np
import scipy
import torch
from PIL import Image, ImageColor

REFERENCE_COLOUR, PREDICTED_COLOUR = "lime", "magenta"

_PIXELS_PER_LINE_WIDTH = 256


def overlay(image: torch.Tensor, masks: Mapping[str, torch.Tensor]) -> Image.Image:
    """A (1 or 3, H, W) image with each mask outlined in its colour, such as "lime" or "#ff8000"."""
    planes = (image.float().numpy(force=True) * 255).round().astype(np.uint8)
    colours = np.dstack([*planes] * (3 // len(planes)))
    width = max(1, round(min(colours.shape[:2]) / _PIXELS_PER_LINE_WIDTH))
    for colour, mask in masks.items():
        inside = mask.numpy(force=True).reshape(colours.shape[:2]) >= 0.5
        outline = inside & ~scipy.ndimage.minimum_filter(inside, 2 * width + 1, mode="constant")
        colours[outline] = np.array(ImageColor.getrgb(colour)[:3])
    return Image.fromarray(colours)
