"""From the model's maps to a scan's files and measurements, at the scan's own size."""

import errno
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from fapr_fast.data import Case, overlay, spacing_of
from fapr_fast.data.drawing import PREDICTED_COLOUR, REFERENCE_COLOUR
from fapr_fast.data.pictures import DISPLAYED_NOTE
from fapr_fast.data.predictions import OVERLAY_FOLDER, PROBABILITY_FOLDER
from fapr_fast.metrics import MASK_THRESHOLD
from fapr_fast.predict.lesions import Lesions, bounding_box
from fapr_fast.predict.review import Card, Review
from fapr_fast.predict.scans import Failure, Scan, Segmented
from fapr_fast.predict.stacks import Maps, file_name, picture_values
from fapr_fast.predict.summary import Finding
from fapr_fast.repair.method import Method
from fapr_fast.repair.scans import resize

# A name that the file system will not take costs one mask. Any other error, such as a full disk, ends the job.
_NAME_ERRORS = (errno.ENAMETOOLONG, errno.EILSEQ, errno.EINVAL)


class Written(NamedTuple):
    case: Case
    finding: Finding | Failure
    card: Card | None = None
    maps: Maps | None = None  # still to be added to their stack


class Writer:
    def __init__(
        self, model: Method, folder: Path, probabilities: bool, review: Review | None, stacked: Collection[str]
    ) -> None:
        self.model, self.folder = model, folder
        self.probabilities, self.review, self.stacked = probabilities, review, stacked

    def __call__(self, segmented: Segmented | Failure) -> Written:
        if isinstance(segmented, Failure):
            return Written(segmented.case, segmented)
        scan = segmented.scan
        base_probability, probability = _at_full_size(segmented, self.model, whole=self.probabilities)
        mask = probability >= MASK_THRESHOLD
        maps = {"": mask, PROBABILITY_FOLDER: probability} if self.probabilities else {"": mask}
        try:
            left = self._save(scan, maps)
        except (OSError, UnicodeError) as error:
            if isinstance(error, OSError) and error.errno not in _NAME_ERRORS:
                raise
            cause = error.strerror if isinstance(error, OSError) else "its letters cannot be encoded"
            reason = f"no file can bear its name ({cause}): give it another in a `case` column"
            return Written(scan.case, Failure(scan.case, reason))
        change = 0.0 if base_probability is probability else 1 - _dice(base := base_probability >= MASK_THRESHOLD, mask)
        lesions, spacing, area = Lesions(mask), spacing_of(scan.case), np.count_nonzero(mask)
        truth = scan.truth.numpy()[0] if isinstance(scan.truth, Tensor) else None
        finding = Finding(
            case=scan.case.name,
            confidence=segmented.confidence,
            change=change,
            routed=segmented.routed,
            cleared=change > 0 and not lesions.count,
            flag=segmented.flag,
            lesions=lesions.count,
            area_px=int(area),
            area_mm2=spacing and float(area * spacing[0] * spacing[1]),
            longest_mm=spacing and lesions.longest(spacing),
            dice=None if truth is None else _dice(mask, truth),
            normal=truth is not None and not truth.any(),
            unscored=scan.truth if isinstance(scan.truth, str) else "",
        )
        card = self.review.card(finding, scan.inputs[0][0], base if change else None, mask) if self.review else None
        return Written(scan.case, finding, card, left)

    def _save(self, scan: Scan, maps: Maps) -> Maps | None:
        """Returns the maps if they go into a stack, once it is sure that a file can bear its name."""
        if stacked := scan.case.name in self.stacked:
            (self.folder / file_name(scan.case)).touch()
        # Built from pixels alone, so that no tag of the scan's file can follow them.
        pictures = {} if stacked else {place: Image.fromarray(picture_values(own)) for place, own in maps.items()}
        if scan.image is not None:
            reference = {REFERENCE_COLOUR: scan.truth} if isinstance(scan.truth, Tensor) else {}
            drawn = overlay(scan.image, reference | {PREDICTED_COLOUR: torch.from_numpy(maps[""])})
            pictures[OVERLAY_FOLDER] = drawn
        notes = PngInfo()
        if scan.header.orientation != 1:  # so that, read back, it is not turned a second time
            notes.add_text(*DISPLAYED_NOTE)
        for place, picture in pictures.items():
            (self.folder / place).mkdir(exist_ok=True)
            with (self.folder / place / f"{scan.case.file_stem}.png").open("xb") as file:
                picture.save(file, "PNG", compress_type=zlib.Z_RLE, pnginfo=notes)
        return maps if stacked else None


def _at_full_size(segmented: Segmented, model: Method, whole: bool) -> tuple[np.ndarray, np.ndarray]:
    """The base's probability and the final one, (H, W). They are one array where the repair changed nothing.

    Unless `whole`, the final one need only be right where it could reach the threshold.
    """
    size, prediction = segmented.scan.header.size, segmented.scan.prediction
    base = (resize(segmented.before, size)[0, 0] if prediction is None else prediction[0]).numpy()
    if torch.equal(segmented.before, segmented.after):
        return base, base
    final = resize(segmented.after, size)[0, 0].numpy()
    if prediction is not None and size != segmented.before.shape[2:]:
        # What is carried over is at most the sum of the two.
        box = np.s_[:, :] if whole else bounding_box(base + final >= MASK_THRESHOLD)
        before, after = resize(segmented.before, size)[0, 0][box], torch.from_numpy(final[box])
        final[box] = model.with_detail(prediction[0][box], before, after).numpy()
    return base, final


def _dice(first: np.ndarray, second: np.ndarray) -> float:
    # NumPy counts bools many times faster than torch sums them.
    total = np.count_nonzero(first) + np.count_nonzero(second)
    return float(2 * np.count_nonzero(first & second) / total) if total else 1.0
