"""Reference masks: which pixels are lesion, and how they line up with the scan."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy import ndimage

from fapr_fast.data import dicom, pictures
from fapr_fast.data.case import Case, listing
from fapr_fast.data.frames import Header, require_same_aspect
from fapr_fast.data.images import frame_count, is_grey, is_image, read_header

MAX_LABEL = 15  # values up to here number classes; larger ones are shades of grey
COLOUR = 1 << 24  # marks a value as 0xRRGGBB

_SOFT_EDGE = 7  # pixels: a wider band of middle greys is a region, not a blurred outline
_TURN_OF = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def parse_label(label: int | str) -> int:
    """A label as a number, or as a colour such as '#ff0000'."""
    try:
        if isinstance(label, str) and label.startswith("#"):
            return COLOUR | int(label[1:], 16)
        return int(label)
    except ValueError:
        raise ValueError(f"a label is a whole number or a colour such as '#ff0000', not {label!r}") from None


def label_text(value: int) -> str:
    return f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)


def map_values(path: Path, frame: int | None = None) -> np.ndarray:
    """A mask's or prediction's one value for each pixel: a grey, a palette index or a colour."""
    if dicom.is_dicom(path):
        values = dicom.pixels(path, frame)[0]
        return values if values.ndim == 2 else _colour_values(Image.fromarray(values.astype(np.uint8)))
    picture = pictures.decode(path, frame)
    if picture.mode == "L" or picture.mode.startswith(pictures.DEEP_MODES):
        return np.asarray(picture)
    if picture.mode == "1":
        return np.asarray(picture.convert("L"))
    if picture.mode == "P" and _indices_are_labels(picture):
        return np.asarray(picture)
    return _colour_values(picture.convert("RGBA"))


def _indices_are_labels(picture: Image.Image) -> bool:
    """False where an encoder built the palette to save space: it is long, or does not begin with black."""
    indices = np.unique(np.asarray(picture))
    palette = picture.getpalette() or []
    black = [index for index in indices.tolist() if not any(palette[3 * index : 3 * index + 3])]
    return len(indices) <= MAX_LABEL + 1 and (not black or black[0] == 0)


def _colour_values(picture: Image.Image) -> np.ndarray:
    colours = np.asarray(picture)
    if picture.mode == "RGBA" and colours[..., 3].min() < colours[..., 3].max():
        alpha = colours[..., 3]
        colours = np.asarray(Image.alpha_composite(Image.new("RGBA", picture.size, "black"), picture))
        if not colours[..., :3].any():  # black ink on a clear sheet
            return alpha
    if is_grey(colours):
        return colours[..., 0]
    red, green, blue = colours[..., :3].astype(np.int32).transpose(2, 0, 1)
    if picture.getcolors(MAX_LABEL + 1) is None:  # too many to be labels: one colour, with soft edges
        return colours[..., :3].max(-1)
    return np.where((red == green) & (red == blue), red, COLOUR | red << 16 | green << 8 | blue)


def foreground(path: Path, values: np.ndarray, labels: tuple[int, ...]) -> np.ndarray:
    """Which pixels are lesion. Where the file could mean several things, refuse it."""
    if labels:
        return np.isin(values, labels)
    peak = values.max()
    if not values.min() >= 0:
        raise ValueError(f"{path} holds negative values or NaN, so it is not a mask")
    if np.count_nonzero(values) == np.count_nonzero(values == peak) or peak == 0:
        return values > 0
    levels = np.unique(values).tolist()
    if len(levels) > 4 and (peak < COLOUR if peak > MAX_LABEL else values.dtype.kind == "f" and peak <= 1):
        # JPEG noise and smooth resizing leave greys along the outline only.
        middle = (values > 0.2 * peak) & (values < 0.8 * peak)
        if not ndimage.minimum_filter(middle, _SOFT_EDGE, mode="constant").any():
            return values > peak / 2
    if len(levels) > MAX_LABEL + 1:
        raise ValueError(f"{path} holds {len(levels)} shades, with whole regions in between, so it is not a mask")
    raise ValueError(
        f"{path} holds the labels {listing(map(label_text, levels), limit=len(levels))}: "
        "pick the lesion's with --label (label= in read_cases)"
    )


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
    if not case.masks:
        raise ValueError(f"{case.image} has no mask (a normal scan needs an empty one)")
    image = read_header(case.image)
    truth = np.zeros(image.size, bool)
    for path in case.masks:
        if (frames := frame_count(path)) != image.frames:
            raise ValueError(f"{case.image} has {image.frames} frame(s) and its mask {path} has {frames}")
        mask = upright(case, path, foreground(path, map_values(path, case.frame), case.labels), image)
        if mask.shape != image.size:
            require_same_aspect(path, mask.shape, image.size)
            mask = np.asarray(Image.fromarray(mask).resize(image.size[::-1], Image.Resampling.NEAREST))
        truth[mask] = True
    return torch.from_numpy(truth[None])
