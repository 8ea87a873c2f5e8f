"""`train_base`: a segmentation model from scans and masks alone."""

import json
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fapr_fast import bases
from fapr_fast.bases.networks.folder import TRAINING_RECORD, WEIGHTS, load_weights
from fapr_fast.data import Case
from fapr_fast.devices import choose_device
from fapr_fast.ops.checks import check_count
from fapr_fast.ops.learning.convolution import FastConvolutions
from fapr_fast.repair.losses import bce_dice
from fapr_fast.training.checkpoint import Checkpoint
from fapr_fast.training.dataset import Batch, Dataset, repeated
from fapr_fast.training.history import kept_epoch, write_history
from fapr_fast.training.loop import Loop, Task
from fapr_fast.training.recipe import Recipe
from fapr_fast.training.session import open_session

RECIPE = {"epochs": 50, "batch_size": 8, "learning_rate": 1e-3, "final_learning_rate": 1e-5, "augment": True}
# U-KAN's authors train the KAN layers at 1e-2 and the rest at 1e-4.
UKAN_RATES = {"learning_rate": 1e-4, "rate_factor": 100.0}
LEAST_SIZE = 32


class NetworkTask(Task):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def loss(self, batch: Batch) -> Mapping[str, Tensor]:
        with FastConvolutions():
            logits = self.network(batch.images)
        return {"mask": bce_dice(logits, batch.truth, bce_weight=0.5)}

    def predict(self, batch: Batch) -> Tensor:
        return self.network(batch.images).sigmoid()

    def fast_weights(self) -> list[nn.Parameter]:
        ukans = [module for module in self.modules() if isinstance(module, bases.UKAN)]
        return [weight for ukan in ukans for weight in ukan.kan_parameters()]


def train_base(
    cases: Iterable[Case],
    arch: str = "ukan",
    out: str | Path | None = None,
    *,
    size: int = 256,
    options: Mapping[str, Any] | None = None,
    resume: bool = False,
    device: str | torch.device = "auto",
    progress: bool = True,
    **settings: Any,
) -> nn.Module:
    """Train `bases.build_network(arch, **options)` and save it as the new base folder `out`.

    `settings` are fields of `Recipe`. Returns the network, on the CPU and in eval mode.
    """
    check_count("size", size, LEAST_SIZE)
    checkpoint = None if out is None else Checkpoint(out, TRAINING_RECORD, resume)
    resumed = Recipe.stored(checkpoint.stored()) if checkpoint else {}
    recipe = Recipe.of({**RECIPE, **(UKAN_RATES if arch == "ukan" else {}), **resumed, **settings})
    chosen = choose_device(device, torch.device("cpu"))
    with open_session(recipe, chosen, progress) as session, closing(Dataset(session)) as dataset:
        recipe = session.recipe
        session.reseed()
        network = bases.build_network(arch, **(options or {}))
        _require_size_fits(network, size)
        dataset.read(cases, (size, size))
        shape = {"arch": arch, "size": size, "options": options or {}}
        identity = {**shape, **asdict(recipe), "processes": session.ranks, "cases": dataset.digest.hexdigest()}
        if checkpoint:
            checkpoint.begin(identity, recipe)
            if checkpoint.finished:
                load_weights(network.model, checkpoint.out / WEIGHTS)
                session.say(f"{out} is already finished.")
                return network.eval()

        session.say(
            f"Training {arch} on {len(dataset.train)} cases at {size}x{size}\nDevice: {chosen}, {recipe.precision}"
        )
        examples = repeated(dataset.train, recipe.epoch_scans)
        # BatchNorm cannot learn from a last batch of one scan, so that scan gets company.
        examples += examples[: len(examples) % recipe.batch_size == 1]
        task = NetworkTask(network).to(chosen, memory_format=torch.channels_last)  # type: ignore[call-overload]
        history = Loop(task, dataset, examples, checkpoint).run()
        network.to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        if checkpoint and session.rank == 0:
            with checkpoint.publishing() as folder:
                bases.save_network(network, folder, size=size)
                record = {"recipe": asdict(recipe), "identity": identity, "cases": dataset.splits}
                (folder / TRAINING_RECORD).write_text(json.dumps(record, indent=2), encoding="utf-8")
                write_history(history, folder)
        session.wait_for_all()
        best = kept_epoch(history, recipe.keep_best)
        session.say(f"Kept epoch {best['epoch']}, with validation Dice {100 * best['val_dice']:.1f}.")
        return network


@torch.no_grad()
def _require_size_fits(network: nn.Module, size: int) -> None:
    try:
        network.eval()(torch.zeros(1, 1, size, size))
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"this network cannot take size {size}: choose a multiple of 32") from error
