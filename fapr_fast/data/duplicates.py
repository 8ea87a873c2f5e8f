"""Scans that are copies or near-copies of each other, found in n log n time."""

from collections.abc import Iterator, Sequence

import numpy as np
import scipy
import torch
from PIL import Image

# Cosine similarities of the thumbnails' texture. NEAR was chosen on BUSI's train and validation scans.
NEAR = 0.5  # another crop or frame of the same view
COPY = 0.85  # the same picture, renamed, re-encoded or resized...
COPY_TOLERANCE = 0.05  # ...if no pixel of the thumbnails differs by more than this

_SIDE, _BLUR, _GAIN = 24, 1.5, 128
_LEAF = 1024  # up to this many scans, every pair is compared
_TREES = 16
_FEW_SCANS = 10


def thumbnail(image: torch.Tensor) -> np.ndarray:
    """All that is kept of a scan for the search: about a kilobyte."""
    grey = Image.fromarray(image.numpy().mean(0))
    return np.asarray(grey.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR), np.float16)


def copies(thumbnails: Sequence[np.ndarray]) -> np.ndarray:
    """A number for each scan, shared by its copies."""
    greys = np.array(thumbnails, np.float32).reshape(-1, _SIDE**2)
    return _clusters(_texture(greys), COPY, greys)


def near_duplicates(thumbnails: Sequence[np.ndarray]) -> np.ndarray:
    """A number for each scan, shared by its copies and look-alikes."""
    greys = np.array(thumbnails, np.float32).reshape(-1, _SIDE**2)
    if len(greys) < _FEW_SCANS:
        return _clusters(_texture(greys), NEAR)
    # What is the same in nearly every scan is the scanner's screen, unless it is the whole picture.
    screen = np.ptp(np.quantile(greys, (0.05, 0.95), axis=0), axis=0) < 0.01
    textures = _texture(greys, screen if screen.mean() < 0.9 else False)
    for threshold in np.linspace(NEAR, COPY, 4):
        labels = _clusters(textures, threshold)
        # Two clusters that hold nearly everything share a style and not a view, and leave nothing to split.
        if np.sort(np.bincount(labels))[-2:].sum() <= 0.9 * len(labels):
            return labels
    return copies(thumbnails)


def _texture(greys: np.ndarray, ignored: np.ndarray | bool = False) -> np.ndarray:
    """Unit vectors of where each thumbnail is lighter or darker than its surroundings."""
    surroundings = scipy.ndimage.gaussian_filter(greys.reshape(-1, _SIDE, _SIDE), (0, _BLUR, _BLUR)).reshape(
        greys.shape
    )
    # Saturating lets faint texture count as much as a lesion's edge or burnt-in text.
    detail = np.where(ignored, 0, np.tanh(_GAIN * (greys - surroundings)))
    return detail / np.linalg.norm(detail, axis=1, keepdims=True).clip(min=1)


def _clusters(textures: np.ndarray, threshold: float, greys: np.ndarray | None = None) -> np.ndarray:
    """Connected components of "at least this similar", compared within the leaves of random projection trees."""
    count = len(textures)
    random = np.random.default_rng(0)
    links = []
    for _ in range(1 if count <= _LEAF else _TREES):
        for rows in _leaves(textures, np.arange(count), random):
            leaf = textures[rows]
            alike = leaf @ leaf.T >= threshold
            matched = np.flatnonzero(alike.sum(1) > 1)
            rows, alike = rows[matched], alike[np.ix_(matched, matched)]
            if greys is not None:
                alike &= scipy.spatial.distance.cdist(greys[rows], greys[rows], "chebyshev") <= COPY_TOLERANCE
            labels = scipy.sparse.csgraph.connected_components(scipy.sparse.csr_array(alike), directed=False)[1]
            # One link a scan, to the first of its component, however many pairs match.
            links.append((rows, rows[np.unique(labels, return_index=True)[1][labels]]))
    ends = np.concatenate(links, axis=1)
    return scipy.sparse.csgraph.connected_components(
        scipy.sparse.coo_array((np.ones(ends.shape[1]), ends), (count, count)), directed=False
    )[1]


def _leaves(textures: np.ndarray, rows: np.ndarray, random: np.random.Generator) -> Iterator[np.ndarray]:
    if len(rows) <= _LEAF:
        yield rows
        return
    order = np.argsort(textures[rows] @ random.standard_normal(textures.shape[1], np.float32))
    for half in np.array_split(rows[order], 2):
        yield from _leaves(textures, half, random)
