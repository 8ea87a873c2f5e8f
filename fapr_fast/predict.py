"""Masks for any number of scans: reading and writing overlap the model, and memory stays flat."""

import logging
import math
import statistics
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor
from tqdm import tqdm

from fapr_fast import metrics, runs
from fapr_fast.data import Case, load_image, load_prediction, load_truth, overlay, read_cases
from fapr_fast.data.case import SPLIT_SPELLINGS, require_distinct_names
from fapr_fast.data.drawing import PREDICTED_COLOUR, REFERENCE_COLOUR
from fapr_fast.data.frames import FILE_FAULTS
from fapr_fast.data.images import read_header
from fapr_fast.data.parallel import map_ahead
from fapr_fast.data.pictures import DISPLAYED_NOTE
from fapr_fast.data.predictions import OVERLAY_FOLDER, PROBABILITY_FOLDER
from fapr_fast.devices import choose_device
from fapr_fast.files import require_new_folder, staged_folder
from fapr_fast.ops.checks import check_count
from fapr_fast.repair.method import Method
from fapr_fast.repair.scans import resize

if TYPE_CHECKING:
    from fapr_fast.bases import Base

Stage = Literal["base", "repaired"]

# Pixels at the working size in one batch. Past a CPU's cache, a larger batch is slower.
CPU_BATCH_PIXELS, GPU_BATCH_PIXELS = 2 * 256**2, 16 * 256**2
_MAX_BATCH = 32
_MAX_WAITING_PIXELS = 16_000_000  # at native size, in scans that wait for their batch to fill

log = logging.getLogger(__name__)


@dataclass
class Summary:
    stage: Stage  # whose masks were written
    written: int = 0
    failed: dict[str, str] = field(default_factory=dict)  # case: why no mask was written
    unscored: dict[str, str] = field(default_factory=dict)  # case: why its reference mask could not be read
    dice: dict[str, float] = field(default_factory=dict)  # case: 0 to 1
    normal: set[str] = field(default_factory=set)  # scored cases whose reference is empty

    def __str__(self) -> str:
        lines = [f"Wrote {self.written} {self.stage} masks."]
        if lesions := [dice for name, dice in self.dice.items() if name not in self.normal]:
            lines.append(f"Dice {100 * statistics.fmean(lesions):.1f} on {len(lesions)} scans with a lesion.")
        if self.normal:
            empty = sum(self.dice[name] == 1 for name in self.normal)
            lines.append(f"{empty} of {len(self.normal)} normal scans were left empty.")
        return "\n".join(lines)


class _Scan(NamedTuple):
    case: Case
    image: Tensor
    prediction: Tensor | None
    truth: Tensor | None

    def pixels(self) -> int:
        return self.image[0].numel()


def predict(
    model: Method | str | Path,
    images: Iterable[Case] | str | Path,
    out: str | Path,
    *,
    base: "Base | str | Path | None" = None,
    split: str | None = None,
    stage: Stage | None = None,
    probabilities: bool = False,
    overlays: bool = False,
    device: torch.device | str = "auto",
    batch_size: int | None = None,
    progress: bool = False,
) -> Summary:
    """Write `<case>.png` for each scan into the new folder `out`, which appears once it is complete.

    `model` is a model or a run folder. `stage` overrides the verdict of `fit` on whose masks to write.
    A scan that cannot be read is logged and listed in the summary, and the rest are finished.
    """
    if stage not in (None, "base", "repaired"):
        raise ValueError(f"stage is 'base' or 'repaired', not {stage!r}")
    if batch_size is not None:
        check_count("batch_size", batch_size, 1)
    require_new_folder(out)
    cases = read_cases(images) if isinstance(images, str | Path) else list(images)
    require_distinct_names(cases)
    if split is not None:
        cases = in_split(cases, split, None if isinstance(model, Method) else Path(model))
    if not cases:
        raise ValueError("there are no cases")
    if isinstance(model, Method):
        if base is not None or device != "auto":
            raise ValueError("`base` and `device` are for a run folder: a model has its base, and runs where it is")
    else:
        model = runs.load(model, base=base).to(choose_device(device, torch.device("cpu")))

    summary = Summary(stage or ("repaired" if model.accepted else "base"))
    if stage is None and not model.accepted:
        log.warning("The repair did not beat its base in validation: writing the base's masks (see --stage repaired).")
    was_training, was_accepted = model.training, model.accepted
    with ExitStack() as stack, torch.no_grad():
        stack.callback(model.train, was_training)
        stack.callback(setattr, model, "accepted", was_accepted)
        model.eval().accepted = True
        folder = stack.enter_context(staged_folder(out))
        read = partial(_read, needs_prediction=model.base.needs_prediction, summary=summary)
        write = partial(_write, folder=folder, probabilities=probabilities, overlays=overlays)
        # Closed first, so that no thread is still writing when a failed folder is removed.
        scans = stack.enter_context(closing(map_ahead(read, cases, pixels=lambda scan: scan.pixels() if scan else 0)))
        shown = tqdm(scans, "predict", len(cases), unit="scan", disable=None if progress else True)
        results = _segment(model, _batches(filter(None, shown), model, batch_size), summary)
        summary.written = sum(1 for _ in stack.enter_context(closing(map_ahead(write, results, pixels=int))))
        if not summary.written:
            raise ValueError(f"no mask could be made: {summary.failed[cases[0].name]}")
    for name, reason in sorted(summary.failed.items()):
        log.warning("No mask for %s: %s", name, reason)
    for name, reason in sorted(summary.unscored.items()):
        log.warning("No Dice for %s: %s", name, reason)
    return summary


def in_split(cases: list[Case], split: str, run: Path | None) -> list[Case]:
    wanted = SPLIT_SPELLINGS.get(split.lower())
    if wanted is None:
        raise ValueError(f"split is train, val or test, not {split!r}")
    # Where `fit` drew the splits of these very cases, the ones that it never saw are its test cases.
    drawn = runs.development_cases(run) if run else {}
    unseen = "test" if drawn and drawn.keys() <= {case.name for case in cases} else None

    def split_of(case: Case) -> str | None:
        return case.split or (unseen and drawn.get(case.name, unseen)) or ("train" if case.development else None)

    chosen = [case for case in cases if split_of(case) == wanted]
    if not chosen:
        raise ValueError(f"none of the {len(cases)} cases is in the {wanted} split")
    return chosen


def _read(case: Case, needs_prediction: bool, summary: Summary) -> _Scan | None:
    try:
        image = load_image(case)
        scan = _Scan(case, image, load_prediction(case) if needs_prediction else None, None)
    except FILE_FAULTS as fault:
        summary.failed[case.name] = str(fault)
        return None
    try:
        return scan._replace(truth=load_truth(case)) if case.masks else scan
    except FILE_FAULTS as fault:
        summary.unscored[case.name] = str(fault)
        return scan


def _shared_size(model: Method) -> tuple[int, int] | None:
    """The size at which scans of any size can share a batch. A prediction keeps its detail only at its own."""
    return None if model.base.needs_prediction else model.base.size


def _batches(scans: Iterable[_Scan], model: Method, batch_size: int | None) -> Iterator[list[_Scan]]:
    batch_pixels = CPU_BATCH_PIXELS if model.like.is_cpu else GPU_BATCH_PIXELS
    shared_size = _shared_size(model)
    waiting: dict[tuple[int, ...], list[_Scan]] = defaultdict(list)
    waiting_pixels = 0
    for scan in scans:
        shape = (len(scan.image), *(shared_size or scan.image.shape[1:]))
        waiting[shape].append(scan)
        waiting_pixels += scan.pixels()
        full = batch_size or min(_MAX_BATCH, batch_pixels // math.prod(model.base.size or shape[1:]))
        if len(waiting[shape]) >= full or waiting_pixels > _MAX_WAITING_PIXELS:
            batch = waiting.pop(shape)
            waiting_pixels -= sum(member.pixels() for member in batch)
            yield batch
    yield from waiting.values()


def _segment(model: Method, batches: Iterable[list[_Scan]], summary: Summary) -> Iterator[tuple[_Scan, np.ndarray]]:
    call = model if summary.stage == "repaired" else model.unrepaired
    device, size = model.like.device, _shared_size(model)
    for batch in batches:
        images = torch.cat([resize(scan.image[None].to(device), size) for scan in batch])
        predictions = [scan.prediction for scan in batch if scan.prediction is not None]
        result = call(images, torch.stack(predictions).to(device) if predictions else None)
        for scan, working in zip(batch, result.probability.split(1), strict=True):
            probability = resize(working, scan.image.shape[1:]).to("cpu", torch.float32)
            if scan.truth is not None:
                summary.dice[scan.case.name] = metrics.dice(probability >= metrics.MASK_THRESHOLD, scan.truth).item()
                if not scan.truth.any():
                    summary.normal.add(scan.case.name)
            yield scan, probability[0, 0].numpy()


def _write(result: tuple[_Scan, np.ndarray], folder: Path, probabilities: bool, overlays: bool) -> int:
    scan, probability = result
    mask = probability >= metrics.MASK_THRESHOLD
    # Built from pixels alone, so that no tag of the scan's file can follow them.
    pictures = {folder: Image.fromarray(mask * np.uint8(255))}
    if probabilities:
        pictures[folder / PROBABILITY_FOLDER] = Image.fromarray((probability * 65535).round().astype(np.uint16))
    if overlays:
        reference = {} if scan.truth is None else {REFERENCE_COLOUR: scan.truth}
        pictures[folder / OVERLAY_FOLDER] = overlay(scan.image, reference | {PREDICTED_COLOUR: torch.from_numpy(mask)})
    notes = PngInfo()
    if read_header(scan.case.image).orientation != 1:  # so that, read back, it is not turned a second time
        notes.add_text(*DISPLAYED_NOTE)
    for place, picture in pictures.items():
        place.mkdir(exist_ok=True)
        with (place / f"{scan.case.file_stem}.png").open("xb") as file:
            picture.save(file, "PNG", compress_type=zlib.Z_RLE, pnginfo=notes)
    return scan.pixels()
