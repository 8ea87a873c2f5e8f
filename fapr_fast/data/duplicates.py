"""Scans that are copies or near-copies of each other, found in n log n time."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage, sparse
from scipy.sparse.csgraph import connected_components

COPY = 0.9
NEAR = 0.6

_SIDE = 32
_LEAF = 1024
_TREES = 16


def signature(image: torch.Tensor) -> np.ndarray:
    thumbnail = F.interpolate(image.mean(0)[None, None], (_SIDE, _SIDE), mode="bilinear", antialias=True)[0, 0].numpy()
    detail = np.tanh((thumbnail - ndimage.gaussian_filter(thumbnail, 1.0)) * 128).ravel()
    return (detail / max(np.linalg.norm(detail), 1e-2)).astype(np.float16)


def _leaves(signatures: np.ndarray, rows: np.ndarray, random: np.random.Generator) -> Iterator[np.ndarray]:
    if len(rows) <= _LEAF:
        yield rows
        return
    order = np.argsort(signatures[rows] @ random.standard_normal(signatures.shape[1], np.float32))
    for half in np.array_split(rows[order], 2):
        yield from _leaves(signatures, half, random)


def clusters(signatures: Sequence[np.ndarray], threshold: float) -> np.ndarray:
    stacked = np.array(signatures, np.float32)
    count = len(stacked)
    random = np.random.default_rng(0)
    links = []
    for _ in range(1 if count <= _LEAF else _TREES):
        for rows in _leaves(stacked, np.arange(count), random):
            leaf = stacked[rows]
            labels = connected_components(sparse.csr_array(leaf @ leaf.T >= threshold), directed=False)[1]
            links.append((rows, rows[np.unique(labels, return_index=True)[1][labels]]))
    ends = np.concatenate(links, axis=1)
    return connected_components(sparse.coo_array((np.ones(ends.shape[1]), ends), (count, count)), directed=False)[1]
