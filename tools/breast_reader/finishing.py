"""From a trained reader to the file that `fapr.ready` opens, with its flag, its confidence and its clearing."""

import random
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from fapr_fast import readers, runs
from fapr_fast.bases import PredictionsBase
from fapr_fast.repair.confidence import evidence
from fapr_fast.repair.reader.method import SecondReader
from fapr_fast.repair.reader.packing import pack
from fapr_fast.training.dataset import dice_of
from fapr_fast.training.reader.task import affordable_presence
from fapr_fast.training.trial import fitted_weights
from tools.breast_reader.pictures import no_scan, poor_copy
from tools.breast_reader.scanners import as_elsewhere
from tools.breast_reader.sets import BASES, BATCH, in_batches, probabilities, scans_of
from tools.breast_reader.teaching import SIZE, WEIGHTS

RANK = 112
# A breast scan that is flagged loses its repair, so a flag needs more than even odds: these logits.
THYROID_MARGIN, NO_SCAN_MARGIN = 2.0, 0.5
SCANS_OF_EACH_SET, OTHER_PICTURES = 130, 300


def finish(data: Path, trained: Path, sources: Sequence[str], file: Path, confidence: Tensor | None) -> Tensor:
    """Returns the confidence's weights, which are fitted unless they are given."""
    model, weights = SecondReader(PredictionsBase(), stranger=True).eval(), load_file(trained / WEIGHTS)
    start = {name: value.clone() for name, value in readers.first_state(model).items()}
    model.consensus.load_state_dict(weights, strict=False)
    model.consensus.share.fill_(readers.EQUAL_SHARE)
    head = model.consensus.unfamiliar
    head.weight[0, -weights["organ.weight"].shape[1] :] = weights["organ.weight"][0]
    head.bias[0] = weights["organ.bias"][0] - THYROID_MARGIN
    head.weight[1], head.bias[1] = _no_scan_head(model, data, sources)
    model.calibration.weights.copy_(_confidence(model, data) if confidence is None else confidence)
    model.consensus.least_presence.fill_(_least_presence(model, data, sources))
    model.calibration.faithful.fill_(True)  # which the scores check
    runs.write_tensors(pack(model.own_state(), start, RANK), file)
    return model.calibration.weights


def _no_scan_head(model: SecondReader, data: Path, sources: Sequence[str]) -> tuple[Tensor, float]:
    torch.manual_seed(0)
    draw, pictures = random.Random(0), []
    for source in sources:
        images, truth, _ = scans_of(data, source, "train")
        pictures += [
            as_elsewhere(images[i], truth[i], draw)[0] for i in draw.sample(range(len(truth)), SCANS_OF_EACH_SET)
        ]
    labels = [False] * len(pictures) + [True] * OTHER_PICTURES
    pictures += [no_scan(SIZE[0], draw) for _ in range(OTHER_PICTURES)]
    copies = torch.stack([poor_copy(picture, draw) for picture in pictures])
    summaries = in_batches(lambda part: model.consensus.reader.read(part)[1], copies)
    deviation, mean = torch.std_mean(summaries, 0)
    fitted = LogisticRegression(C=0.02, max_iter=1000).fit((summaries - mean) / deviation, labels)
    weight = torch.from_numpy(fitted.coef_[0]).float() / deviation
    return weight, float(fitted.intercept_[0] - weight @ mean) - NO_SCAN_MARGIN


def _confidence(model: SecondReader, data: Path) -> Tensor:
    """From scans that the reader has not learned from, most of them from a hospital that it has not seen."""
    found, dice = [], []
    for scans in (scans_of(data, "breast", "train", "val"), scans_of(data, "busi", "val")):
        probability = probabilities(data / BASES["busi"], scans.images)
        for prediction in (probability, probability.round()):
            for images, given, truth in zip(
                *(m.split(BATCH) for m in (scans.images, prediction, scans.truth)), strict=True
            ):
                refined = model.refine(images, model.base_output(images, given))
                final, familiar = refined.states[-1], refined.flag == 0
                found.append(evidence(final, model.calibration.basis, refined.witness)[familiar])
                dice.append(dice_of(final, truth)[familiar])
    return fitted_weights(torch.cat(found), torch.cat(dice))


def _least_presence(model: SecondReader, data: Path, sources: Sequence[str]) -> float:
    images = torch.cat([scans_of(data, source, "val").images for source in sources if source != "thyroid"])
    masks, consensus = probabilities(data / BASES["busi"], images).round(), model.consensus

    def presence(images: Tensor, masks: Tensor) -> Tensor:
        opinions = consensus.opinions(images, model.base_output(images, masks))
        return consensus.candidate(opinions, consensus.share)[1]

    drawn = torch.ones(len(images), dtype=torch.bool)
    return affordable_presence(in_batches(presence, images, masks), drawn, drawn)
