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
_FEW_SCANS, _CROWD = 10, 30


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
    textures = _texture(greys)
    labels = _clusters(textures, NEAR)
    sizes = np.bincount(labels)
    # Many scans, or nearly all, that look alike share a scanner's screen or a style, and not a view.
    crowded = sizes > _CROWD
    if len(labels) >= _FEW_SCANS and np.sort(sizes)[-2:].sum() > 0.9 * len(labels):
        crowded |= sizes >= _FEW_SCANS / 2
    for label in np.flatnonzero(crowded):
        rows = np.flatnonzero(labels == label)
        labels[rows] = labels.max() + 1 + _clusters(textures[rows], NEAR, greys[rows], in_crowd=True)
    return labels


def _texture(greys: np.ndarray) -> np.ndarray:
    """Unit vectors of where each thumbnail is lighter or darker than its surroundings."""
    surroundings = scipy.ndimage.gaussian_filter(greys.reshape(-1, _SIDE, _SIDE), (0, _BLUR, _BLUR)).reshape(
        greys.shape
    )
    # Saturating lets faint texture count as much as a lesion's edge or burnt-in text.
    detail = np.tanh(_GAIN * (greys - surroundings))
    return detail / np.linalg.norm(detail, axis=1, keepdims=True).clip(min=1)


def _clusters(
    textures: np.ndarray, threshold: float, greys: np.ndarray | None = None, in_crowd: bool = False
) -> np.ndarray:
    """Connected components of "at least this similar", compared within the leaves of random projection trees.

    With `greys`, only copies count. In a crowd, so do pairs that are far more alike than either is to its neighbours.
    """
    count = len(textures)
    random = np.random.default_rng(0)
    links = []
    for _ in range(1 if count <= _LEAF else _TREES):
        for rows in _leaves(textures, np.arange(count), random):
            leaf = textures[rows]
            similar = leaf @ leaf.T
            matched = np.flatnonzero((similar >= threshold).sum(1) > 1)
            rows, similar = rows[matched], similar[np.ix_(matched, matched)]
            alike = similar >= threshold
            if greys is not None:
                alike = (similar >= COPY) & (
                    scipy.spatial.distance.cdist(greys[rows], greys[rows], "chebyshev") <= COPY_TOLERANCE
                )
            if in_crowd and len(rows):
                usual = np.sort(similar)[:, -1 - min(_FEW_SCANS, len(rows) // 2)]
                usual = np.maximum.outer(usual, usual)
                alike |= (similar >= threshold) & (similar - usual > NEAR * (1 - usual))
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
