"""The figures of docs/ready.md. Dice is in points, and the repair gets binary masks unless a row says otherwise."""

import random
from pathlib import Path
from typing import Any

import skimage.data
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import Tensor

from fapr_fast import metrics
from fapr_fast.bases.preprocessing import with_channels
from fapr_fast.metrics import HARD_DICE
from fapr_fast.repair.reader.method import SecondReader
from fapr_fast.repair.reader.vote import MODEL_LOGIT_LIMIT, SAVED_LOGIT_LIMIT, Consensus, Opinions
from fapr_fast.repair.scans import resize
from fapr_fast.training.trial import LEAST_AGREEMENT, MOST_SHIFT
from tools.breast_reader.scanners import as_elsewhere, picture_in, without_screen
from tools.breast_reader.sets import BASES, Scans, in_batches, probabilities, repaired, scans_of
from tools.breast_reader.teaching import SIZE

PHOTOGRAPHS = "astronaut brick camera cat cell clock coffee coins grass gravel moon page retina rocket text"


def on_lesions(model: SecondReader, folder: Path, scans: Scans, second_base: Path | None) -> dict[str, Any]:
    images, base = scans.images, probabilities(folder / BASES["busi"], scans.images)
    mask, confidence, flag = repaired(model, images, base.round(), "mask", "confidence", "flag")
    before, after = scans.dice(base >= 0.5), scans.dice(mask)
    reader = F.interpolate(in_batches(lambda part: model.consensus.reader(part)[0], images), SIZE, mode="bilinear")
    logits = base.logit().clamp(-MODEL_LOGIT_LIMIT, MODEL_LOGIT_LIMIT)
    rows = {
        "repaired": mask,
        "repaired, from probabilities": repaired(model, images, base, "mask")[0],
        "reader alone": reader >= 0,
        "reader alone, with the cut": _voted(model.consensus, logits, reader, 1.0),
        "the vote of a fitted run": _voted(model.consensus, SAVED_LOGIT_LIMIT * logits.sign(), reader, 0.5),
    }
    if second_base is not None:
        second = probabilities(second_base, images)
        second_logits = second.logit().clamp(-MODEL_LOGIT_LIMIT, MODEL_LOGIT_LIMIT)
        rows["second U-Net alone"] = second >= 0.5
        rows["two U-Nets, averaged"] = base + second >= 1
        rows["two U-Nets, with the cut"] = _voted(model.consensus, logits, second_logits, 0.5)
    return {
        "scans": len(before),
        "base": _points(before),
        **{name: _change(scans, before, masks) for name, masks in rows.items()},
        "change on hard and easy cases": [_points((after - before)[(before < HARD_DICE) == hard]) for hard in (1, 0)],
        "cases up and down by 10 points": [int((sign * (after - before) > 0.1).sum()) for sign in (1, -1)],
        "flagged": int(flag.count_nonzero()),
        "confidence": {
            "AUROC": round(roc_auc_score(after >= HARD_DICE, confidence), 3),
            "AUROC of the Dice between base and reader": round(
                roc_auc_score(after >= HARD_DICE, metrics.dice(base >= 0.5, reader >= 0)), 3
            ),
            "mean": _points(confidence),
            "mean error": _points((confidence - after).abs()),
        },
    }


def under_strain(model: SecondReader, folder: Path, scans: Scans) -> dict[str, Any]:
    """With a far weaker base, with a perfect one, on a real scanner's screens, and altered as in training."""
    screens, altered = _on_screens(scans, scans_of(folder, "thyroid", "test")), _altered(scans)
    trials = {
        "a thyroid base": (scans, probabilities(folder / BASES["thyroid"], scans.images).round()),
        "the true masks": (scans, scans.truth),
        "on screens": (screens, probabilities(folder / BASES["busi"], screens.images).round()),
        "altered": (altered, probabilities(folder / BASES["busi"], altered.images).round()),
    }
    rows = {}
    for name, (shown, base) in trials.items():
        (mask, flag), before = repaired(model, shown.images, base, "mask", "flag"), shown.dice(base.bool())
        rows[name] = {"base": _points(before), **_change(shown, before, mask), "flagged": int(flag.count_nonzero())}
    return rows


def flags(model: SecondReader, folder: Path) -> dict[str, str]:
    thyroid = scans_of(folder, "thyroid", "test")
    cropped = [without_screen(scan, truth)[0] for scan, truth in zip(thyroid.images, thyroid.truth, strict=True)]
    pictures = {
        "thyroid": thyroid.images,
        "thyroid, cut out of its screen": torch.stack(cropped),
        "photographs": torch.cat([_photograph(name) for name in PHOTOGRAPHS.split()]),
        "blank frames": torch.linspace(0, 1, 5).view(-1, 1, 1, 1).repeat(1, 1, *SIZE),
    }
    flagged = {name: repaired(model, images, 0 * images, "flag")[0] for name, images in pictures.items()}
    return {name: f"{flag.count_nonzero()} of {len(flag)}" for name, flag in flagged.items()}


def clearing(model: SecondReader, folder: Path) -> dict[str, str]:
    """Of the scans on which the base has drawn. `model` must be allowed to clear."""
    rows = {}
    for name, source, lesions in (("normal", "busi", False), ("BUSI", "busi", True), ("BrEaST", "breast", True)):
        images = scans_of(folder, source, "test", lesions=lesions).images
        base = probabilities(folder / BASES["busi"], images).round()
        rows[name] = f"{repaired(model, images, base, 'cleared')[0].sum()} of {base.flatten(1).any(1).sum()}"
    return rows


def faithfulness(fast: SecondReader, exact: SecondReader, folder: Path) -> dict[str, Any]:
    """On the test lesions of both data sets together."""
    agreement, shift = [], []
    for scans in (scans_of(folder, source, "test") for source in ("busi", "breast")):
        base = probabilities(folder / BASES["busi"], scans.images).round()
        (low,), (full,) = (repaired(model, scans.images, base, "mask") for model in (fast, exact))
        agreement.append(metrics.dice(low, full))
        shift.append(scans.dice(low) - scans.dice(full))
    agreed, shifted = torch.cat(agreement), torch.cat(shift)
    faithful = bool(agreed.mean() >= LEAST_AGREEMENT and shifted.mean().abs() <= MOST_SHIFT)
    return {"scans": len(agreed), "agreement": _points(agreed), "change": _points(shifted), "faithful": faithful}


def _voted(consensus: Consensus, first: Tensor, second: Tensor, share: float) -> Tensor:
    return consensus.candidate(Opinions(first, first, second, torch.zeros(len(first))), share)[0] >= 0.5


def _photograph(name: str) -> Tensor:
    pixels = torch.atleast_3d(torch.tensor(getattr(skimage.data, name)())).permute(2, 0, 1)[None] / 255
    return resize(with_channels(pixels, 1), SIZE)


def _altered(scans: Scans) -> Scans:
    torch.manual_seed(0)
    draw = random.Random(0)
    pairs = [as_elsewhere(scan, truth, draw) for scan, truth in zip(scans.images, scans.truth, strict=True)]
    return Scans(*map(torch.stack, zip(*pairs, strict=True)), scans.cases)


def _on_screens(scans: Scans, hosts: Scans) -> Scans:
    shown, draw = [], random.Random(0)
    for maps in torch.cat([scans.images, scans.truth], 1):
        host = draw.randrange(len(hosts.images))
        rows, columns = picture_in(hosts.images[host], hosts.truth[host])
        screen = torch.cat([hosts.images[host], torch.zeros(1, *SIZE)])
        screen[:, rows, columns] = resize(maps[None], screen[0, rows, columns].shape)[0]
        shown.append(screen)
    images, truth = torch.stack(shown).split(1, 1)
    return Scans(images, truth.round(), scans.cases)


def _change(scans: Scans, before: Tensor, masks: Tensor) -> dict[str, Any]:
    after = scans.dice(masks)
    change, *interval = metrics.paired_interval(after - before, [case.group for case in scans.cases])
    return {"dice": _points(after), "change": round(100 * change, 2), "interval": [round(100 * e, 2) for e in interval]}


def _points(values: Tensor) -> float:
    return round(100 * values.mean().item(), 2)
