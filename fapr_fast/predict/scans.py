"""From cases to the model's maps, all at the working size, where scans of any size can share a batch."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from fapr_fast.data import Case, load_image, load_prediction, load_truth
from fapr_fast.data.frames import FILE_FAULTS, Header
from fapr_fast.data.images import read_header
from fapr_fast.repair.method import Method
from fapr_fast.repair.scans import resize

if TYPE_CHECKING:
    from fapr_fast.bases import Base

# Pixels at the working size in one batch. Past a CPU's cache, a larger batch is slower.
CPU_BATCH_PIXELS, GPU_BATCH_PIXELS = 2 * 256**2, 16 * 256**2
CHUNK_SCANS, CHUNK_PIXELS = 32, 16_000_000


class Failure(NamedTuple):
    case: Case
    reason: str  # why it has no mask


class Source(NamedTuple):
    case: Case
    header: Header


class Scan(NamedTuple):
    case: Case
    header: Header
    inputs: tuple[Tensor, ...]  # the model's, each a batch of one at the working size
    image: Tensor | None  # like the next two, at the scan's own size
    prediction: Tensor | None
    truth: Tensor | str | None  # or why it cannot be read


class Segmented(NamedTuple):
    scan: Scan
    before: Tensor  # the base's probability, (1, 1, h, w) at the working size
    after: Tensor
    confidence: float
    routed: bool
    flag: str


def chunks(cases: Iterable[Case], batch_size: int | None) -> Iterator[list[Source | Failure]]:
    """The cases in groups that fit in memory, as their headers tell."""
    scans = CHUNK_SCANS if batch_size is None else batch_size * math.ceil(CHUNK_SCANS / batch_size)
    chunk: list[Source | Failure] = []
    pixels = 0
    for case in cases:
        try:
            chunk.append(Source(case, header := read_header(case.image)))
            pixels += math.prod(header.size)
        except FILE_FAULTS as fault:
            chunk.append(Failure(case, str(fault)))
        if len(chunk) == scans or pixels >= CHUNK_PIXELS:
            yield chunk
            chunk, pixels = [], 0
    yield chunk


def read(source: Source | Failure, base: "Base", keeps_image: bool) -> Scan | Failure:
    if isinstance(source, Failure):
        return source
    case = source.case
    try:
        image, prediction = load_image(case), load_prediction(case) if base.needs_prediction else None
    except FILE_FAULTS as fault:
        return Failure(case, str(fault))
    try:
        truth: Tensor | str | None = load_truth(case) if case.masks else None
    except FILE_FAULTS as fault:
        truth = str(fault)
    inputs = tuple(resize(maps[None], base.size) for maps in (image, prediction) if maps is not None)
    header = source.header._replace(size=(image.shape[1], image.shape[2]))  # a TIFF's pages may differ
    return Scan(case, header, inputs, image if keeps_image else None, prediction, truth)


def segment(
    scans: list[Scan | Failure], model: Method, repaired: bool, batch_size: int | None
) -> list[Segmented | Failure]:
    done: dict[int, Segmented | Failure] = {}
    alike: dict[torch.Size, list[tuple[int, Scan]]] = defaultdict(list)
    for place, scan in enumerate(scans):
        if isinstance(scan, Failure):
            done[place] = scan
        else:
            alike[scan.inputs[0].shape].append((place, scan))
    batch_pixels = CPU_BATCH_PIXELS if model.like.is_cpu else GPU_BATCH_PIXELS
    for shape, members in alike.items():
        count = batch_size or max(1, batch_pixels // math.prod(shape[2:]))
        for start in range(0, len(members), count):
            places, batch = zip(*members[start : start + count], strict=True)
            done.update(zip(places, _segment_batch(batch, model, repaired), strict=True))
    return [done[place] for place in range(len(scans))]


def _segment_batch(batch: tuple[Scan, ...], model: Method, repaired: bool) -> Iterator[Segmented]:
    inputs = (torch.cat(maps).to(model.like.device) for maps in zip(*(scan.inputs for scan in batch), strict=True))
    result = (model if repaired else model.unrepaired)(*inputs)
    before, after = (maps.to("cpu", torch.float32).split(1) for maps in (result.steps[0], result.probability))
    facts = (values.tolist() for values in (result.confidence, result.routed))
    return map(Segmented, batch, before, after, *facts, result.reasons)
