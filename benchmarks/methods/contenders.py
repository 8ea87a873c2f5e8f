"""Every method and rival of a study, as a function from scans to maps. All run on our kernels, in low precision."""

import functools
from pathlib import Path

from torch import Tensor

import fapr_fast as fapr
from fapr_fast.ops.precision import low_precision
from fapr_fast.repair.reader.vote import MODEL_LOGIT_LIMIT, cut_vote
from fapr_fast.repair.scans import resize

BASE = "base"


@functools.lru_cache(4)
def network(folder: Path) -> fapr.bases.Base:
    return fapr.bases.open_base(folder)


@low_precision()
def logits(folder: Path, images: Tensor) -> Tensor:
    return network(folder).mask_only(images).logits


def alone(folder: Path, images: Tensor) -> Tensor:
    return resize(logits(folder, resize(images, network(folder).size)).sigmoid(), images.shape[2:])


def flip_averaged(folder: Path, images: Tensor) -> Tensor:
    return (alone(folder, images) + alone(folder, images.flip(3)).flip(3)) / 2


def averaged(first: Path, second: Path, images: Tensor) -> Tensor:
    return (alone(first, images) + alone(second, images)) / 2


def voted(first: Path, second: Path, images: Tensor) -> Tensor:
    """The default's vote and cut, with a second U-Net in the reader's place."""
    base = logits(first, images).clamp(-MODEL_LOGIT_LIMIT, MODEL_LOGIT_LIMIT)
    return cut_vote(base, logits(second, images), 0.5)[0].sigmoid()


@functools.lru_cache(8)
def fitted(run: Path) -> fapr.FAPR:
    """Before the verdict, and in low precision like the rest, whatever the validation cases said of either."""
    model = fapr.load(run)
    model.accepted = True
    model.calibration.faithful.fill_(True)
    return model


def repaired(run: Path, images: Tensor) -> Tensor:
    return fitted(run)(images).probability


def contenders(study: Path, table: str, base: str) -> dict[str, functools.partial]:
    """The base's rivals that exist, and the runs in STUDY/runs/TABLE. Call them without gradients."""
    first, second, tuned = study / base, study / f"{base}-second", study / "tuned" / table
    found = {
        BASE: (alone, first),
        "flip averaging": (flip_averaged, first),
        "second U-Net alone": (alone, second),
        "two U-Nets": (averaged, first, second),
        "two U-Nets with the cut": (voted, first, second),
        "fine-tuned": (alone, tuned),
        "fine-tuned, with flip averaging": (flip_averaged, tuned),
        **{run.name: (repaired, run) for run in runs_of(study, table)},
    }
    if table.startswith("breast"):
        found["reader fitted on BUSI"] = repaired, study / "runs/busi/reader"
    return {
        name: functools.partial(function, *folders)
        for name, (function, *folders) in found.items()
        if all(map(Path.exists, folders))
    }


def runs_of(study: Path, table: str) -> list[Path]:
    return sorted(record.parent for record in study.glob(f"runs/{table}/[!.]*/run.json"))
