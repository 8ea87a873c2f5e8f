"""Faults that one file cannot prove and a set of files can: masks that are inverted, hollow or transposed."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import numpy as np
import scipy

from fapr_fast.data.case import Case, listing, option
from fapr_fast.data.frames import FILE_FAULTS
from fapr_fast.data.images import load_image
from fapr_fast.data.masks import inside_of_outline, load_truth
from fapr_fast.data.probability import load_prediction
from fapr_fast.data.sampling import spread
from fapr_fast.data.shades import border, label_text, map_values

_ASKED, _ENOUGH = 24, 6  # cases, and those of them that show a shape
_MOST_LESIONS = 8
_CLEAR_EDGE = 0.15  # of a scan's deviation

_Shapes = list[tuple[Case, np.ndarray]]


def require_plausible_masks(cases: Sequence[Case]) -> None:
    masked = [case for case in cases if case.masks]
    shapes = _shapes(masked, _truth)
    if _most([_is_inverted(mask) for _, mask in shapes]):
        raise ValueError(
            f"masks such as {shapes[0][0].masks[0]} look inverted, with the lesion all around the edge: "
            f"name the lesion's value, such as 0, with {option('label')}"
        )
    if _outline_scans_transposed(shapes):
        raise ValueError(
            f"masks such as {shapes[0][0].masks[0]} fit their scans far better when transposed: "
            f"{'leave out' if masked[0].mends.transpose_masks else 'add'} {option('transpose_masks', True)}"
        )
    if masked and masked[0].labels and not shapes:
        held: list[list[int]] = []
        for case in masked:  # not a sample: a lesion can be rare
            with suppress(*FILE_FAULTS):
                if _truth(case).any():
                    return
                if (values := map_values(case.masks[0], case.frame)).any():
                    held.append(np.unique(values)[-4:].tolist())
        if held[1:]:
            raise ValueError(
                f"no mask holds the label {listing(map(label_text, masked[0].labels))}: they hold values such as "
                f"{listing(map(label_text, held[0]))}. Correct {option('label')}"
            )


def plausible_predictions(cases: list[Case]) -> list[Case]:
    """Refuse predictions that are plainly misread. Of an audit's two folders, only one may need transposing."""
    shapes = _shapes([case for case in cases if case.prediction], lambda case: load_prediction(case)[0].numpy() >= 0.5)
    if not shapes:
        _require_full_scale([case for case in cases if case.prediction])
        return cases
    first = shapes[0][0]
    if _most([_is_inverted(mask) for _, mask in shapes]):
        raise ValueError(
            f"predictions such as {first.prediction} look inverted, with the lesion all around the edge: "
            f"name the lesion's value, such as 0, with {option('prediction_label')}"
        )
    if _most([inside_of_outline(mask) is not None for _, mask in shapes]):
        raise ValueError(f"predictions such as {first.prediction} are outlines: add {option('fill_outlines', True)}")
    if not (_fit_references_transposed(shapes) or _outline_scans_transposed(shapes)):
        return cases
    if first.mends.transpose_predictions:
        return [replace(case, mends=case.mends._replace(transpose_predictions=False)) for case in cases]
    raise ValueError(
        f"predictions such as {first.prediction} fit far better when transposed: add "
        f"{option('transpose_predictions', True)}, or --transpose-masks if the reference masks miss the lesions"
    )


def _require_full_scale(cases: list[Case]) -> None:
    """Maps that draw nothing may be percentages, or 8-bit values in 16-bit files."""
    peaks = {}
    for case in spread(cases, _ENOUGH):
        with suppress(*FILE_FAULTS):
            peaks[case.prediction] = float(load_prediction(case).max())
    for top, white in (100, 255), (255, 65535):
        if _most([0.95 * top <= round(peak * white) <= top for peak in peaks.values() if peak]):
            raise ValueError(
                f"predictions such as {max(peaks, key=peaks.__getitem__)} stop at {top} where certainty is {white}, so "
                "they draw nothing: save them at full scale, or as .npy from 0 to 1"
            )


def _truth(case: Case) -> np.ndarray:
    return load_truth(case)[0].numpy()


def _shapes(cases: Sequence[Case], read: Callable[[Case], np.ndarray]) -> _Shapes:
    def shape(case: Case) -> tuple[Case, np.ndarray] | None:
        with suppress(*FILE_FAULTS):  # reported when the case is loaded, so that the others can go ahead
            if (mask := read(case)).any() and not mask.all():
                return case, mask
        return None

    sample = spread(cases, _ASKED)
    interleaved = (case for start in range(4) for case in sample[start::4])
    return list(islice(filter(None, map(shape, interleaved)), _ENOUGH))


def _is_inverted(mask: np.ndarray) -> bool:
    return bool(border(mask).mean() > 0.8 and scipy.ndimage.label(~mask)[1] <= _MOST_LESIONS)


def _fit_references_transposed(shapes: _Shapes) -> bool:
    gains = []
    for case, mask in shapes:
        with suppress(*FILE_FAULTS):
            if case.masks and mask.shape == mask.T.shape and (truth := _truth(case)).any():
                as_is, turned = (2 * (own & truth).sum() / (own.sum() + truth.sum()) for own in (mask, mask.T))
                gains.append(turned - as_is if max(as_is, turned) > 0.5 else 0)
    # A round lesion on the diagonal fits either way, so it is the mean that tells.
    return bool(np.mean(gains or 0) > 0.15 and sum(gain > 0.1 for gain in gains) > 1)


def _outline_scans_transposed(shapes: _Shapes) -> bool:
    """Whether several shapes enclose something dark only once they are transposed. Sizes tell for oblong scans."""

    def fits_transposed(case: Case, mask: np.ndarray) -> bool:
        with suppress(*FILE_FAULTS):
            if mask.shape == mask.T.shape:
                grey = load_image(case).numpy().mean(0)
                # Chance fits do as well when they are moved a little.
                moved = [np.roll(grey.T, len(grey) // step, axis) for step in (12, -12) for axis in (0, 1)]
                turned, *others = _edge_steps(mask, [grey.T, grey, *moved])
                return bool(turned - max(*others, 0) > _CLEAR_EDGE * grey.std())
        return False

    return sum(fits_transposed(*shape) for shape in shapes) >= _ENOUGH / 2


def _edge_steps(mask: np.ndarray, scans: list[np.ndarray]) -> list[float]:
    """How much brighter each scan is just outside the mask than just inside."""
    around = [np.roll(mask, step, axis) for step in (3, -3) for axis in (0, 1)]
    outer, inner = np.any(around, 0) & ~mask, mask & ~np.all(around, 0)
    return [scan[outer].mean() - scan[inner].mean() for scan in scans] if outer.any() else [0.0] * len(scans)


def _most(verdicts: list[bool]) -> bool:
    return sum(verdicts) > max(1, len(verdicts) / 2)
