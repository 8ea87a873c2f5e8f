"""Faults that one file cannot prove and a set of files can: masks that are inverted, hollow or transposed."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import numpy as np
import scipy

from fapr_fast.data.case import Case, listing, option
from fapr_fast.data.frames import FILE_FAULTS
from fapr_fast.data.masks import inside_of_outline, load_truth
from fapr_fast.data.probability import load_prediction
from fapr_fast.data.sampling import spread
from fapr_fast.data.shades import border, label_text, map_values

_ASKED, _ENOUGH = 24, 6  # cases, and those of them that show a shape
_MOST_LESIONS = 8


def require_plausible_masks(cases: Sequence[Case]) -> None:
    masked = [case for case in cases if case.masks]
    shapes = _shapes(masked, _truth)
    if _most([_is_inverted(mask) for _, mask in shapes]):
        raise ValueError(
            f"masks such as {shapes[0][0].masks[0]} look inverted, with the lesion all around the edge: "
            f"name the lesion's value, such as 0, with {option('label')}"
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
        return cases
    first = shapes[0][0]
    if _most([_is_inverted(mask) for _, mask in shapes]):
        raise ValueError(
            f"predictions such as {first.prediction} look inverted, with the lesion all around the edge: "
            f"name the lesion's value, such as 0, with {option('prediction_label')}"
        )
    if _most([inside_of_outline(mask) is not None for _, mask in shapes]):
        raise ValueError(f"predictions such as {first.prediction} are outlines: add {option('fill_outlines', True)}")
    gains = []
    for case, mask in shapes:
        with suppress(*FILE_FAULTS):
            if case.masks and mask.shape == mask.T.shape and (truth := _truth(case)).any():
                as_is, turned = (2 * (own & truth).sum() / (own.sum() + truth.sum()) for own in (mask, mask.T))
                gains.append(turned - as_is if max(as_is, turned) > 0.5 else 0)
    # A round lesion on the diagonal fits either way, so it is the mean that tells.
    if not (np.mean(gains or 0) > 0.15 and sum(gain > 0.1 for gain in gains) > 1):
        return cases
    if first.mends.transpose_predictions:
        return [replace(case, mends=case.mends._replace(transpose_predictions=False)) for case in cases]
    raise ValueError(
        f"predictions such as {first.prediction} fit their reference masks far better when transposed: add "
        f"{option('transpose_predictions', True)}, or --transpose-masks if it is those that do not fit the scans"
    )


def _truth(case: Case) -> np.ndarray:
    return load_truth(case)[0].numpy()


def _shapes(cases: Sequence[Case], read: Callable[[Case], np.ndarray]) -> list[tuple[Case, np.ndarray]]:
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


def _most(verdicts: list[bool]) -> bool:
    return sum(verdicts) > max(1, len(verdicts) / 2)
