"""The training and validation scans: decoded once, at the working size, and served in batches."""

import hashlib
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from fapr_fast import data, metrics
from fapr_fast.bases import BaseOutput
from fapr_fast.bases.base import Size
from fapr_fast.bases.plausibility import require_plausible
from fapr_fast.data import Case
from fapr_fast.data.case import Split, listing
from fapr_fast.data.parallel import map_ahead
from fapr_fast.ops.backends import reference
from fapr_fast.repair.method import Example, Method
from fapr_fast.repair.scans import resize
from fapr_fast.training.session import Session
from fapr_fast.training.splits import describe_draw, require_unseen_by_base, with_splits
from fapr_fast.training.spool import Slot, Spool


class Batch(NamedTuple):
    """Scans of one size. The prediction, probability and output are None unless they are known."""

    indices: list[int]
    images: Tensor
    truth: Tensor
    prediction: Tensor | None = None
    probability: Tensor | None = None
    output: BaseOutput | None = None
    binary_sizes: Sequence[Size | None] = ()  # of each prediction that was saved as a binary mask

    def through(self, model: Method) -> Example:
        output = model.base_output(self.images, self.prediction) if self.output is None else self.output
        return Example(self.images, output, self.truth)


def binary_size(case: Case) -> Size | None:
    """The size that the case's prediction was saved at, if it is a binary mask."""
    assert case.prediction is not None
    # A case's prediction comes at the image's size, which softens a mask of another. A path keeps its own size.
    for source in (case, case.prediction):
        with suppress(ValueError):  # only the case can pick among classes or frames
            saved = data.load_prediction(source)
            if torch.equal(saved, saved.round()):
                return saved.shape[1], saved.shape[2]
    return None


def as_saved(maps: Tensor, binary_sizes: Sequence[Size | None]) -> Tensor:
    """Each map that has a size, as it would be read back from a binary mask of that size."""
    if not any(binary_sizes):
        return maps
    rows = [
        row if size is None else resize((resize(row, size) >= metrics.MASK_THRESHOLD).to(row.dtype), row.shape[2:])
        for row, size in zip(maps.split(1), binary_sizes, strict=True)
    ]
    return torch.cat(rows)


def development_cases(cases: Sequence[Case], needs_prediction: bool) -> list[Case]:
    """The training and validation cases. Test cases are read only to refuse leaks."""
    data.require_trainable(cases)
    kept = [case for case in cases if case.split != "test"]
    for split in ("train", "val"):
        if all(case.split != split for case in kept):
            raise ValueError(f"there are no {split} cases: training needs both a train and a val split")
    if needs_prediction and (lacking := [case.name for case in kept if case.prediction is None]):
        raise ValueError(f"no prediction for {listing(lacking)}: add a `prediction` column, or pass --predictions")
    return kept


class Dataset:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.cases: list[Case] = []
        self.splits: dict[str, Split | None] = {}  # of the test cases too
        self.train: list[int] = []
        self.val: list[int] = []
        self.has_lesion: list[bool] = []
        self.binary_sizes: list[Size | None] = []
        self.digest = hashlib.sha256()
        self.maps, self.outputs = Spool(session.device.type == "cuda"), Spool(session.device.type == "cuda")
        self.map_slots: list[dict[str, Slot]] = []
        self.output_slots: dict[int, list[Slot]] = {}

    def close(self) -> None:
        self.maps.close()
        self.outputs.close()

    def read(
        self,
        cases: Iterable[Case],
        size: tuple[int, int] | None,
        with_predictions: bool = False,
        recorded: Mapping[str, Split] | None = None,
    ) -> None:
        if isinstance(cases, str) or not isinstance(cases, Iterable):
            raise TypeError(f"cases must come from read_cases(...), got {type(cases).__name__}")
        given, recipe, recorded = list(cases), self.session.recipe, recorded or {}
        cases = with_splits(given, recipe.split_seed, recorded, recipe.validation_groups)
        require_unseen_by_base(cases, recorded)
        if draw := describe_draw(given, cases, recorded):
            self.session.say(draw)
        self.splits = {case.name: case.split for case in cases}
        cases = development_cases(cases, with_predictions)

        def decode(case: Case) -> tuple[dict[str, Tensor], Size | None]:
            maps = {"images": data.load_image(case), "truth": data.load_truth(case).float()}
            if with_predictions:
                maps["prediction"] = data.load_prediction(case)
            with reference():  # the digest of an unfinished run holds PyTorch's own rounding
                maps = {name: resize(value[None], size)[0].contiguous() for name, value in maps.items()}
            return maps | {"truth": maps["truth"] >= 0.5}, binary_size(case) if with_predictions else None

        decoded = self.session.bar(map_ahead(decode, cases), "reading", len(cases))
        for (maps, saved_size), case in zip(decoded, cases, strict=True):
            (self.train if case.split == "train" else self.val).append(len(self.cases))
            self.cases.append(case)
            self.binary_sizes.append(saved_size)
            self.has_lesion.append(bool(maps["truth"].any()))
            self.map_slots.append({name: self.maps.append(value) for name, value in maps.items()})
            self.digest.update(f"{case.split}".encode())
            for value in maps.values():
                self.digest.update(value.numpy().data)

    @torch.no_grad()
    def survey(self, model: Method, keep_outputs: bool) -> Tensor:
        """Run the base once and return each case's Dice.

        A frozen base gives the same features in every epoch, so they are kept if they fit the cache.
        """
        lesions = [index for index, has_lesion in enumerate(self.has_lesion) if has_lesion]
        require_plausible(model.base, lesions, lambda index: self._batch([index], outputs=False)[1:3])
        budget = min(self.session.recipe.cache_gb * 1e9, shutil.disk_usage(tempfile.gettempdir()).free / 2)
        dice = torch.empty(len(self.cases))
        for batch in self.batches(range(len(self.cases)), "base", outputs=False):
            output = batch.through(model).output
            if not output.probability.isfinite().all():
                raise ValueError(f"the base gives NaN on {listing(self.cases[index].name for index in batch.indices)}")
            dice[batch.indices] = dice_of(output.probability, batch.truth)
            for row, index in enumerate(batch.indices):
                self.map_slots[index]["probability"] = self.maps.append(output.probability[row])
                if keep_outputs:
                    maps = (output.logits, *output.features)
                    self.output_slots[index] = [self.outputs.append(value[row].permute(1, 2, 0)) for value in maps]
            if keep_outputs and self.outputs.size / len(self.output_slots) * len(self.cases) > budget:
                keep_outputs = False
                self.output_slots.clear()
                self.outputs.close()
        return dice

    def steps(self, plan: Sequence[Sequence[int]], outputs: bool = True) -> Iterator[list[Batch]]:
        """For each list of cases, one batch per size among them. Reading runs ahead of the consumer."""

        def read_step(indices: Sequence[int]) -> list[Batch]:
            by_size = defaultdict(list)
            for index in indices:
                by_size[self.map_slots[index]["truth"].shape].append(index)
            return [self._batch(alike, outputs and bool(self.output_slots)) for alike in by_size.values()]

        return map_ahead(read_step, plan, ahead=1)

    def batches(self, indices: Sequence[int], label: str, outputs: bool = True) -> Iterator[Batch]:
        plan = in_batches(indices, self.session.recipe.batch_size)
        for step in self.session.bar(self.steps(plan, outputs), label, len(plan)):
            yield from step

    def _batch(self, indices: list[int], outputs: bool) -> Batch:
        def fetch(spool: Spool, slots: Sequence[Slot]) -> Tensor:
            return spool.stack(slots).to(self.session.device, non_blocking=True)

        rows = [self.map_slots[index] for index in indices]
        maps = {name: fetch(self.maps, [row[name] for row in rows]) for name in rows[0]}
        output = None
        if outputs:
            levels = zip(*(self.output_slots[index] for index in indices), strict=True)
            logits, *features = (fetch(self.outputs, slots).permute(0, 3, 1, 2) for slots in levels)
            output = BaseOutput(maps["probability"], logits, tuple(features))
        priors, sizes = (maps.get("prediction"), maps.get("probability")), [self.binary_sizes[i] for i in indices]
        return Batch(indices, maps["images"], maps["truth"].float(), *priors, output, sizes)


def shuffled(indices: Sequence[int]) -> list[int]:
    return [indices[position] for position in torch.randperm(len(indices)).tolist()]


def repeated(indices: Sequence[int], scans: int) -> list[int]:
    """Whole copies of `indices`, at least one, that come nearest to this many scans."""
    return list(indices) * max(1, round(scans / len(indices)))


def in_batches(indices: Sequence[int], size: int) -> list[Sequence[int]]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def dice_of(probability: Tensor, truth: Tensor) -> Tensor:
    return metrics.dice(probability >= metrics.MASK_THRESHOLD, truth.bool()).cpu()
