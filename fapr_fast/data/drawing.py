"""Masks drawn over scans."""

from collections.abc import Mapping

import numpy as np
import torch
from PIL import Image, ImageColor
from scipy import ndimage

_PIXELS_PER_LINE_WIDTH = 256


def overlay(image: torch.Tensor, masks: Mapping[str, torch.Tensor]) -> Image.Image:
    """A (1 or 3, H, W) image with each mask outlined in its colour, such as "lime" or "#ff8000"."""
    colours = image.detach().mul(255).round().byte().expand(3, -1, -1).permute(1, 2, 0).contiguous().cpu().numpy()
    width = max(1, round(min(colours.shape[:2]) / _PIXELS_PER_LINE_WIDTH))
    for colour, mask in masks.items():
        inside = (mask.detach().reshape(colours.shape[:2]) >= 0.5).cpu().numpy()
        outline = inside & ~ndimage.minimum_filter(inside, 2 * width + 1, mode="constant")
        colours[outline] = np.array(ImageColor.getrgb(colour)[:3])
    return Image.fromarray(colours)
