"""The values that a person sees in a mask or prediction: its flat greys and colours, without their noise."""

import functools
from pathlib import Path

import numpy as np
import scipy
from PIL import Image

from fapr_fast.data import pictures, volumes
from fapr_fast.data.case import Case
from fapr_fast.data.images import frame_count, is_grey, read_header, reader_of
from fapr_fast.data.volumes import placing

MAX_LABEL = 15  # values up to here number classes; larger ones are shades of grey
COLOUR = 1 << 24  # marks a value as 0xRRGGBB

_NOISE = 0.2  # of the brightest value: how far JPEG moves a flat shade
_SOFT_EDGE = 7  # pixels: a wider band between two shades is a region, not a blurred outline
_VIRIDIS_ZERO = (68, 1, 84)


def parse_label(label: int | str) -> int:
    """A label as a number, or as a colour such as '#ff0000'."""
    try:
        if isinstance(label, str) and label.startswith("#"):
            return int(_packed(np.frombuffer(int(label[1:], 16).to_bytes(3), np.uint8)))
        return int(label)
    except (ValueError, OverflowError):
        raise ValueError(f"a label is a whole number or a colour such as '#ff0000', not {label!r}") from None


def label_text(value: int) -> str:
    return f"#{value - COLOUR:06x}" if value >= COLOUR else f"{value:g}"


def is_binary(values: np.ndarray, high: float) -> bool:
    return high == 0 or np.count_nonzero(values) == np.count_nonzero(values == high)


def border(values: np.ndarray) -> np.ndarray:
    return np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])


def values_on_scan(path: Path, case: Case, labels: tuple[int, ...]) -> np.ndarray:
    """`map_values` for the case's frame. The file holds the scan's frames, says where it lies, or names that frame."""
    image = read_header(case.image)
    if reader_of(path) is volumes:
        if not labels:
            placing.require_one_segment(path)
        if (to_mask := placing.placement(path, case.image, image)) is not None:
            return placing.placed(path, to_mask, image, case.frame, labels)
    if (frames := frame_count(path)) != frames_wanted(path, case, image.frames):
        raise ValueError(f"{path} has {frames} frame(s), and its scan {case.image} has {image.frames}")
    return map_values(path, case.frame if frames > 1 else None, labels)


def frames_wanted(path: Path, case: Case, frames: int) -> int:
    return 1 if case.frame is not None and f"frame{case.frame:04d}" in path.name else frames


def map_values(path: Path, frame: int | None = None, labels: tuple[int, ...] = ()) -> np.ndarray:
    """One value for each pixel: a grey, a palette index or a colour, whichever `labels` speak of."""
    if (reader := reader_of(path)) is not pictures:
        values = placing.label_values(path, frame, labels) if reader is volumes else reader.stored_values(path, frame)
        return values if values.ndim == 2 else _colour_values(values, labels)
    picture = pictures.decode(path, frame)
    if picture.mode in ("1", "L"):
        values = np.asarray(picture if picture.mode == "L" else picture.convert("L"))
        # Writers disagree on whether this tag inverts a mask, so the background is what holds the border.
        if 0 not in labels and pictures.white_is_zero(path) and np.median(border(values)) > 127:
            values = 255 - values
        return values // 255 if picture.mode == "1" and 1 in labels else values
    if picture.mode == "P" and _indices_are_labels(picture, labels):
        return np.asarray(picture)
    if (deep := pictures.deep_values(path, frame, picture)) is not None:
        if deep.ndim == 2:
            return deep
        if is_grey(deep):
            return deep[..., 0]
        if deep.max() <= 255:
            return _colour_values(deep, labels)
    picture = picture.convert("RGBA")
    colours = np.asarray(picture)
    if (alpha := colours[..., 3]).min() < alpha.max():
        colours = np.asarray(Image.alpha_composite(Image.new("RGBA", picture.size, "black"), picture))
        if not colours[..., :3].any():  # black ink on a clear sheet
            return alpha
    return _colour_values(colours[..., :3], labels)


def overview(path: Path, labels: tuple[int, ...] = ()) -> np.ndarray:
    """Each pixel's greatest value in any frame, since a loop's mask is often blank on the first."""
    frames = range(count) if (count := frame_count(path)) > 1 else [None]
    return functools.reduce(np.maximum, (map_values(path, frame, labels) for frame in frames))


def _indices_are_labels(picture: Image.Image, labels: tuple[int, ...]) -> bool:
    """False where an encoder built the palette to save space: it is long, or does not begin with black."""
    indices = np.unique(np.asarray(picture)).tolist()
    if any(label > MAX_LABEL and label not in indices for label in labels):
        return False
    palette = picture.getpalette() or []
    black = [index for index in indices if not any(palette[3 * index : 3 * index + 3])]
    return len(indices) <= MAX_LABEL + 1 and (not black or black[0] == 0)


def _colour_values(colours: np.ndarray, labels: tuple[int, ...]) -> np.ndarray:
    if is_grey(colours):
        return colours[..., 0]
    values = _packed(colours)
    if max(labels, default=0) < COLOUR and np.abs(np.median(border(colours), 0) - _VIRIDIS_ZERO).max() < 8:
        from matplotlib import colormaps  # `imsave` paints greys with this map unless told otherwise

        found, where, counts = np.unique(values, return_inverse=True, return_counts=True)
        distances = _apart(channels(found), colormaps["viridis"](np.arange(256), bytes=True)[:, :3])
        if np.average(distances.min(1), weights=counts) < 8:
            return distances.argmin(1).astype(np.uint8)[where].reshape(values.shape)
    return values


def _packed(colours: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(colours.astype(np.int32), -1, 0)
    return np.where((red == green) & (red == blue), red, COLOUR | red << 16 | green << 8 | blue)


def channels(values: np.ndarray) -> np.ndarray:
    """Values as points, (N, 3), whether they are greys or colours."""
    whole = values.astype(np.int64)[:, None]
    return np.where(whole >= COLOUR, whole >> [16, 8, 0] & 255, values[:, None]).astype(np.float64)


def flattened(values: np.ndarray, labels: tuple[int, ...] = ()) -> np.ndarray | None:
    """Move stray pixels, JPEG noise and blurred outlines to the nearest shade that fills an area.

    None if whole regions lie between those shades, as in a scan or a probability map.
    """
    peak = values.max()
    if is_binary(values, peak) or (peak <= MAX_LABEL and np.array_equal(values, values.round())):
        return values
    rows, columns = (np.flatnonzero(values.any(axis)) for axis in (1, 0))
    box = np.s_[max(rows[0] - 3, 0) : rows[-1] + 4, max(columns[0] - 3, 0) : columns[-1] + 4]
    found, index, counts = np.unique(values[box], return_inverse=True, return_counts=True)
    index, points = index.reshape(values[box].shape), channels(found)
    solid = np.bincount(index[_spread(index) == 0], minlength=len(found)) > 0
    few = len(found) <= MAX_LABEL + 1
    if solid.mean() > 0.8 and len(found) <= 4 * MAX_LABEL and peak > 1:
        return values
    noise = 0.0 if few and solid.mean() > 0.5 else _NOISE * points.max()
    wanted = channels(np.array([label for label in labels if label > noise]))
    levels, cores = _levels(points, index, noise, wanted)
    if not 2 <= len(levels) <= MAX_LABEL + 1:
        return values if few else None

    distances = np.linalg.norm(points[:, None] - points[levels], axis=2).astype(np.float32)
    nearest, gaps = distances.argmin(1)[index], _apart(points, points[levels]).min(1)
    drawn = distances.argmin(1) > 0

    def is_loose(weights: np.ndarray) -> bool:
        return bool(weights[drawn & (gaps > noise / 4)].sum() > 0.4 * weights[drawn].sum())

    # Speckle and slopes stray from their shades. So does a small blob, but only at its edge.
    slopes = len(levels) > 2 and is_loose(np.bincount(index[cores], minlength=len(found)))
    if slopes or (is_loose(counts) and scipy.ndimage.label(nearest == 1)[1] + scipy.ndimage.label(nearest == 0)[1] > 8):
        return None
    if scipy.ndimage.minimum_filter((gaps > noise)[index], _SOFT_EDGE, mode="constant").any():
        return None
    if len(levels) > 2:  # the blur between two shades passes through a third, which is not there
        near = np.stack(
            [scipy.ndimage.maximum_filter(cores & (nearest == k), 2 * _SOFT_EDGE) for k in range(len(levels))], -1
        )
        near[..., 0] = True
        nearest = np.where(near[..., 1:].any(-1), np.where(near, distances[index], np.inf).argmin(-1), nearest)
    shades = np.where(points[levels].max(1) > noise, found[levels], 0)
    for label in (label for label in labels if label > noise):  # JPEG turns 255 into 254
        gaps = _apart(channels(np.array([label])), points[levels])[0]
        shades = np.where((gaps == gaps.min()) & (gaps <= noise), np.int32(label), shades)
    flat = np.zeros(values.shape, shades.dtype)
    flat[box] = shades[nearest]
    return flat


def _levels(points: np.ndarray, index: np.ndarray, noise: float, wanted: np.ndarray) -> tuple[list[int], np.ndarray]:
    """The points that fill an area, black first and each beyond the others' noise, and the pixels that show it."""
    brightness = points.max(1)
    planes = points.T[: 1 if np.ptp(points, axis=1).max() == 0 else 3].astype(np.float32)
    cores = np.all([_spread(plane[index]) <= noise / 4 for plane in planes], 0)
    # A lesion may be too small or thin to have an inside. Then it is the brightest thing, or has a wanted shade.
    if not (drawn := cores & (brightness > noise)[index]).any():
        cores |= (brightness > (1 - _NOISE) * max(points.max(), 64 if points.max() > 1 else 0))[index]
    elif len(wanted):
        apart = ~scipy.ndimage.maximum_filter(drawn, 2 * _SOFT_EDGE)
        cores |= apart & scipy.ndimage.binary_erosion((_apart(points, wanted).min(1) <= noise)[index])
    areas = np.bincount(index[cores], minlength=len(points))
    levels = [0] if brightness[0] <= noise else []
    while len(levels) <= MAX_LABEL + 1:
        free = areas * (_apart(points, points[levels]) > noise).all(1)
        if not free.any():
            break
        levels.append(int(free.argmax()))
    return levels, cores


def _apart(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The largest difference in any channel, for each pair."""
    return scipy.spatial.distance.cdist(points, others, "chebyshev")


def _spread(values: np.ndarray) -> np.ndarray:
    return scipy.ndimage.maximum_filter(values, 3) - scipy.ndimage.minimum_filter(values, 3)
