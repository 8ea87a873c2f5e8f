"""The public scans and the two bases, in the folder that docs/ready.md describes."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fapr_fast import data, metrics
from fapr_fast.bases import open_base
from fapr_fast.repair.method import Method

TABLES = {"busi": "busi256/cases.csv", "breast": "breast256/lesions.csv", "thyroid": "ddti256/lesions.csv"}
BASES = {"busi": "unet_resnet18_busi", "thyroid": "unet_resnet18_ddti"}
BATCH = 4


class Scans(NamedTuple):
    images: Tensor
    truth: Tensor
    cases: list[data.Case]

    def dice(self, masks: Tensor) -> Tensor:
        return metrics.dice(masks, self.truth.bool())


def cases_of(folder: Path, source: str, splits: Sequence[str]) -> list[data.Case]:
    return [case for case in data.read_cases(folder / TABLES[source]) if case.split in splits]


@cache
def scans_of(folder: Path, source: str, *splits: str, lesions: bool = True) -> Scans:
    """Those with a lesion, or else the normal ones."""
    masked = ((case, data.load_truth(case)) for case in cases_of(folder, source, splits))
    cases, truth = zip(*((case, mask) for case, mask in masked if bool(mask.any()) == lesions), strict=True)
    return Scans(torch.stack([data.load_image(case) for case in cases]), torch.stack(truth).float(), list(cases))


def in_batches(work: Callable[..., Tensor], *maps: Tensor) -> Tensor:
    return torch.cat([work(*parts) for parts in zip(*(each.split(BATCH) for each in maps), strict=True)])


def probabilities(base: Path, images: Tensor) -> Tensor:
    network = open_base(base)
    return in_batches(lambda part: network.mask_only(part).probability, images)


def repaired(model: Method, images: Tensor, prediction: Tensor, *fields: str) -> list[Tensor]:
    """Those fields of the results."""
    results = map(model, images.split(BATCH), prediction.split(BATCH))
    rows = [[getattr(result, field) for field in fields] for result in results]
    return [torch.cat(column) for column in zip(*rows, strict=True)]
