"""Training a reader on several data sets at once, together with a head that tells breast from thyroid."""

import random
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from fapr_fast.repair.reader.network import Reader, ReaderSize
from fapr_fast.runs import write_tensors
from fapr_fast.training.checkpoint import Checkpoint
from fapr_fast.training.dataset import Batch, Dataset
from fapr_fast.training.history import write_history
from fapr_fast.training.loop import Loop, Task
from fapr_fast.training.reader.recipe import ReaderRecipe
from fapr_fast.training.reader.task import mask_loss
from fapr_fast.training.session import open_session
from tools.breast_reader.scanners import as_elsewhere, without_screen
from tools.breast_reader.sets import cases_of

WEIGHTS = "weights.safetensors"
SIZE = (256, 256)
FROZEN_BLOCKS = 1
HEAD_WEIGHT = 0.2
RECIPE = ReaderRecipe(
    batch_size=8,
    learning_rate=5e-5,
    rate_factor=40.0,
    warmup=0.08,
    weight_decay=0.01,
    decoupled_decay=True,
    clip_norm=1.0,
    precision="auto",
    keep_best=False,
)


class Teaching(Task):
    def __init__(self, sides: tuple[int, ...]) -> None:
        super().__init__()
        self.sides, self.side = sides, sides[0]
        self.reader = Reader(ReaderSize())
        self.reader.encoder.blocks[:FROZEN_BLOCKS].requires_grad_(False)
        self.organ = nn.Linear(self.reader.presence.in_features, 1)
        self.is_thyroid: list[bool] = []

    def start_epoch(self, epoch: int) -> None:
        self.side = self.sides[epoch - 1]

    def loss(self, batch: Batch) -> Mapping[str, Tensor]:
        thyroid = [self.is_thyroid[index] for index in batch.indices]
        draw = random.Random(int(torch.randint(2**31, ())))
        with torch.autocast("cpu", enabled=False):
            pairs = [
                as_elsewhere(*(without_screen(scan, truth) if framed else (scan, truth)), draw)
                for scan, truth, framed in zip(batch.images, batch.truth, thyroid, strict=True)
            ]
        images, truth = map(torch.stack, zip(*pairs, strict=True))
        logits, summary = self.reader.read(images, self.side)
        has_lesion = truth.amax((1, 2, 3))
        organ = self.organ(summary[:, -self.organ.in_features :])[:, 0]
        heads = {"presence": (self.reader.presence_in(summary), has_lesion), "organ": (organ, torch.tensor(thyroid))}
        return {
            "mask": mask_loss(logits, F.interpolate(truth, logits.shape[2:], mode="area"), has_lesion),
            **{
                name: HEAD_WEIGHT * F.binary_cross_entropy_with_logits(logit.float(), label.float())
                for name, (logit, label) in heads.items()
            },
        }

    def predict(self, batch: Batch) -> Tensor:
        return F.interpolate(self.reader(batch.images)[0], SIZE, mode="bilinear").sigmoid()

    def fast_weights(self) -> list[nn.Parameter]:
        return [weight for name, weight in self.named_parameters() if not name.startswith("reader.encoder.")]


def teach(data: Path, out: Path, repeats: Mapping[str, float], sides: tuple[int, ...], start: Path | None) -> None:
    """An epoch for each of `sides`, in which each data set's training lesions come `repeats` times. It resumes."""
    checkpoint = Checkpoint(out, WEIGHTS, resume=True)
    if checkpoint.finished:
        return
    recipe = replace(RECIPE, epochs=len(sides))
    cases = [
        replace(case, group=f"{source}/{case.group}", metadata={"source": source})
        for source in repeats
        for case in cases_of(data, source, ("train",) if source == "thyroid" else ("train", "val"))
    ]
    with open_session(recipe, torch.device("cpu"), progress=True) as session, closing(Dataset(session)) as dataset:
        session.reseed()
        task = Teaching(sides)
        if start is None:
            task.reader.encoder.load_pretrained(recipe.pretrained)
        else:
            task.load_state_dict(load_file(start / WEIGHTS))
        dataset.read(cases, SIZE)
        dataset.val = [index for index in dataset.val if dataset.has_lesion[index]]
        sources = [case.metadata["source"] for case in dataset.cases]
        task.is_thyroid = [source == "thyroid" for source in sources]
        examples = [i for i in dataset.train for _ in range(_count(i, repeats[sources[i]], dataset.has_lesion[i]))]
        identity = {**asdict(session.recipe), "sides": sides, "cases": dataset.digest.hexdigest()}
        checkpoint.begin(identity, session.recipe)
        history = Loop(task, dataset, examples, checkpoint).run()
        with checkpoint.publishing() as folder:
            write_tensors(task.state_dict(), folder / WEIGHTS)
            write_history(history, folder)


def _count(index: int, repeats: float, has_lesion: bool) -> int:
    """How often a scan comes in an epoch. A fraction picks evenly spaced scans."""
    return int((index + 1) * repeats) - int(index * repeats) if has_lesion else 1
