"""Steadying a loop's masks: where two nearby frames show the same tissue, a difference between their masks is flicker.

Each frame's map becomes a weighted mean of its neighbours', after those are moved to follow the tissue. A neighbour
counts for less the more its picture differs, so real changes and unrelated frames are left alone.
"""

from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np
import scipy
import torch

from fapr_fast.metrics import MASK_THRESHOLD
from fapr_fast.predict.scans import Failure, Segmented

REACH = 8  # frames, to either side
GRID = 64  # pictures are compared on about this many points a side
FURTHEST = 8  # points that the tissue may move
MARGIN = 4  # points around the masks, which show how it moved
# The mean squared differences between standardised pictures that cut a weight to 1/e, chosen on BUSI's validation.
AROUND_MASKS, BETWEEN_MASKS = 0.25, 0.16
LEAST_AGREEMENT = 0.02
HOLD = 0.3  # the last frame's final mask has up to this share of the vote, so that a near tie does not keep flipping


class _Frame:
    """Its maps have a rim, so that a moved copy is a slice."""

    def __init__(self, segmented: Segmented) -> None:
        self.segmented, self.case = segmented, segmented.scan.case
        grey, after = segmented.scan.inputs[0][0].numpy().mean(0), segmented.after[0, 0].numpy()
        self.size, self.step = grey.shape, max(1, round(min(grey.shape) / GRID))
        self.rim = (FURTHEST + 1) * self.step
        smooth = scipy.ndimage.uniform_filter(grey, 2 * self.step - 1)  # speckle changes from frame to frame
        self.grey, self.after = (np.pad(values, self.rim, "edge") for values in (smooth, after))
        self.final = self.after
        coarse = smooth[:: self.step, :: self.step]
        self.texture = coarse - scipy.ndimage.uniform_filter(coarse, 7)
        self.spectrum = scipy.fft.rfft2(self.texture)
        self.drawn = after[:: self.step, :: self.step] >= MASK_THRESHOLD

    def offset(self, other: "_Frame") -> int:
        """How many frames later the other is. Those of another loop are out of reach."""
        alike = self.size == other.size and self.case.image == other.case.image
        return (other.case.frame or 0) - (self.case.frame or 0) if alike else REACH + 1

    def moved(self, values: np.ndarray, corner: np.ndarray) -> np.ndarray:
        return values[corner[0] : corner[0] + self.size[0], corner[1] : corner[1] + self.size[1]]


class Steadier:
    """Gives back the scans in their order, the frames of a loop only once their later neighbours have come."""

    def __init__(self) -> None:
        self.waiting: deque[_Frame | Segmented | Failure] = deque()
        self.earlier: deque[_Frame] = deque(maxlen=REACH)

    def __call__(self, scans: Sequence[Segmented | Failure]) -> list[Segmented | Failure]:
        """No scans means that no more will come."""
        finished: list[Segmented | Failure] = []
        for scan in scans:
            if isinstance(scan, Failure) or scan.scan.case.frame is None or scan.flag:
                self.waiting.append(scan)
            else:
                self.waiting.append(_Frame(scan))
            finished += self._finished(kept=REACH)
        return finished if scans else list(self._finished(kept=0))

    def _finished(self, kept: int) -> Iterator[Segmented | Failure]:
        while self.waiting and (len(self.waiting) > kept or not isinstance(self.waiting[0], _Frame)):
            if isinstance(frame := self.waiting.popleft(), _Frame):
                others = [own for own in (*self.earlier, *self.waiting) if isinstance(own, _Frame)]
                yield _steadied([frame, *(own for own in others if abs(frame.offset(own)) <= REACH)])
                self.earlier.append(frame)
            else:
                yield frame


def _steadied(frames: list[_Frame]) -> Segmented:
    """The first frame, after a vote among them all. It stays as it is if the repair worked on none that counts."""
    frame, own = frames[0], frames[0].segmented
    routed, drawn = np.array([one.segmented.routed for one in frames]), np.any([one.drawn for one in frames], 0)
    if not (routed.any() and drawn.any()):
        return own
    region = scipy.ndimage.maximum_filter(drawn, 2 * MARGIN + 1)
    corners = frame.rim + _movements(frames, region)
    agreement = _agreement(frames, corners, region)
    voters = np.flatnonzero(agreement >= LEAST_AGREEMENT)
    if len(voters) == 1 or not routed[voters].any():
        return own

    offsets = np.array([frame.offset(frames[row]) for row in voters])
    weights = agreement[voters] * (REACH + 1 - np.abs(offsets))
    weights /= weights.sum()
    after = torch.zeros_like(own.after)
    for row, weight in zip(voters, weights.tolist(), strict=True):
        after.add_(torch.from_numpy(frame.moved(frames[row].after, corners[row])), alpha=weight)
    for row in voters[offsets == -1]:
        held = frame.moved(frames[row].final, corners[row]) >= MASK_THRESHOLD
        after.lerp_(torch.from_numpy(held.astype(np.float32)), HOLD * float(agreement[row]) ** 3)
    frame.final = np.pad(after.clamp_(0, 1)[0, 0].numpy(), frame.rim, "edge")
    confidence = float(weights @ [frames[row].segmented.confidence for row in voters])
    return own._replace(after=after, confidence=confidence, routed=True)


def _movements(frames: list[_Frame], region: np.ndarray) -> np.ndarray:
    """(N, 2): the rows and columns by which the first frame's tissue in `region` has moved in each."""
    frame, each, moves = frames[0], np.arange(len(frames)), np.arange(-FURTHEST - 1, FURTHEST + 2)
    template = scipy.fft.rfft2(frame.texture * region).conj()
    correlations = scipy.fft.irfft2(np.stack([one.spectrum for one in frames]) * template, region.shape)
    scores = correlations.take(moves, 1, mode="wrap").take(moves, 2, mode="wrap")
    best = scores[:, 1:-1, 1:-1].reshape(len(frames), -1).argmax(1)
    row, column = np.add(np.divmod(best, 2 * FURTHEST + 1), 1)
    # The top of a parabola through the best point and its two neighbours places it more finely.
    low, high = (np.stack([scores[each, row + side, column], scores[each, row, column + side]], 1) for side in (-1, 1))
    between = 0.5 * (high - low) / np.maximum(2 * scores[each, row, column, None] - low - high, 1e-9)
    found = np.stack([moves[row], moves[column]], 1) + between.clip(-1, 1)
    return (frame.step * (found - found[0])).round().astype(int).clip(-frame.rim, frame.rim)


def _agreement(frames: list[_Frame], corners: np.ndarray, region: np.ndarray) -> np.ndarray:
    """(N,) in [0, 1]: how far each frame shows what the first does, around the masks and where they differ."""
    strides = np.array([frames[0].grey.shape[1], 1])
    places = (corners @ strides)[:, None] + frames[0].step * np.argwhere(region) @ strides
    greys = np.stack([one.grey.take(own) for one, own in zip(frames, places, strict=True)])
    masks = np.stack([one.after.take(own) for one, own in zip(frames, places, strict=True)]) >= MASK_THRESHOLD
    greys -= greys.mean(1, keepdims=True)
    greys /= greys.std(1, keepdims=True) + 1e-6
    squares, differ = np.square(greys - greys[0]), masks != masks[0]
    between = (squares * differ).sum(1) / differ.sum(1).clip(1)
    return np.exp(-np.square(squares.mean(1) / AROUND_MASKS) - between / BETWEEN_MASKS)
