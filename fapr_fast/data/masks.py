"""Masks: which pixels are lesion, and how they line up with the scan."""

from pathlib import Path

import numpy as np
import scipy
import torch
from PIL import Image

from fapr_fast.data.case import Case, listing, option
from fapr_fast.data.frames import Header, require_same_aspect
from fapr_fast.data.images import is_image, read_header
from fapr_fast.data.shades import MAX_LABEL, flattened, is_binary, label_text, values_on_scan

_TURN_OF = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def foreground(path: Path, values: np.ndarray, labels: tuple[int, ...]) -> np.ndarray:
    """Which pixels are lesion. Where the file could mean several things, refuse it."""
    if not labels and not values.min() >= 0:
        raise ValueError(f"{path} holds negative values or NaN, so it is not a mask")
    flat = flattened(values, labels)
    if flat is not None and labels:
        return np.isin(flat, labels)
    if flat is not None and is_binary(flat, flat.max()):
        return flat > 0
    levels = np.unique(values if flat is None else flat).tolist()
    if len(levels) > MAX_LABEL + 1:
        raise ValueError(f"{path} holds {len(levels)} shades, with whole regions in between, so it is not a mask")
    if labels:
        return np.isin(values, labels)
    raise ValueError(
        f"{path} holds the labels {listing(map(label_text, levels), limit=len(levels))}: "
        f"pick the lesion's with {option('label')}"
    )


def inside_of_outline(mask: np.ndarray) -> np.ndarray | None:
    """The filled shape, if the mask is a thin line around it. The picture's edge may cut the line."""
    area = np.count_nonzero(mask)
    if not 0 < 2 * area < np.count_nonzero(mask.any(0)) * np.count_nonzero(mask.any(1)):
        return None
    if 2 * np.count_nonzero(mask[4:, 4:] & mask[:-4, :-4] & mask[4:, :-4] & mask[:-4, 4:]) > area:  # solid pieces
        return None
    regions = scipy.ndimage.label(~mask)[0]
    outside = regions[[0, 0, -1, -1], [0, -1, 0, -1]]
    filled = mask | ~np.isin(regions, outside)
    cut_off = (filled & ~scipy.ndimage.binary_fill_holes(mask)).any()
    # A thick band across the picture encloses nothing.
    thin = not (cut_off and scipy.ndimage.minimum_filter(mask, 5).any())
    return filled if thin and np.count_nonzero(filled) > 2 * area else None


def upright(case: Case, path: Path, mask: np.ndarray, image: Header) -> np.ndarray:
    """Turn a mask or prediction that was made on the image's stored pixels as EXIF turns the image."""
    if image.orientation == 1:
        return mask
    if is_image(path) and ((own := read_header(path)).orientation != 1 or own.displayed):
        return mask
    drawn_on, (height, width) = case.mask_orientation, image.size
    if image.orientation >= 5 and height != width:
        drawn_on = "displayed" if (mask.shape[0] > mask.shape[1]) == (height > width) else "stored"
    if drawn_on is None:
        raise ValueError(
            f"{case.image} has an EXIF rotation and {path} has none, so the mask fits either way: say which "
            "with --mask-orientation displayed or stored (mask_orientation= in read_cases)"
        )
    return mask if drawn_on == "displayed" else np.array(Image.fromarray(mask).transpose(_TURN_OF[image.orientation]))


def load_truth(case: Case) -> torch.Tensor:
    """The union of the case's masks, as bool (1, H, W) at the image's size."""
    if not case.masks and not case.mends.unmasked_is_normal:
        raise ValueError(
            f"{case.image} has no mask: name it with --masks or --column mask=, or add --unmasked normal if it has no "
            "lesion, or --unmasked skip (masks=, column= and unmasked= in read_cases)"
        )
    image = read_header(case.image)
    truth = np.zeros(image.size, bool)
    for path in case.masks:
        mask = foreground(path, values_on_scan(path, case, case.labels), case.labels)
        if (filled := inside_of_outline(mask)) is not None:
            if not case.mends.fill_outlines:
                raise ValueError(f"{path} is an outline with nothing inside: add {option('fill_outlines', True)}")
            mask = filled
        mask = upright(case, path, mask.T if case.mends.transpose_masks else mask, image)
        if mask.shape != image.size:
            if not case.mends.stretch:
                require_same_aspect(path, mask.shape, image.size, "transpose_masks")
            mask = np.asarray(Image.fromarray(mask).resize(image.size[::-1], Image.Resampling.NEAREST))
        truth |= mask
    return torch.from_numpy(truth[None])
