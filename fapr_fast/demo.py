"""The whole library on generated scans: train a base, repair it, draw the stages and time them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from fapr_fast import bases, data, metrics
from fapr_fast.cost.worker import time_calls
from fapr_fast.files import staged_folder
from fapr_fast.ops.backends import reference
from fapr_fast.ops.built import LACKS_EXTENSION
from fapr_fast.predict import predict
from fapr_fast.predict.review import PAGE
from fapr_fast.repair.specialists.method import Specialists
from fapr_fast.training import fit, train_base

PICTURE, MASKS = "stages.png", "repaired"
STAGES = ("M0: base", "M1: miss recovery", "M2: completion", "M3: suppression")


@dataclass(frozen=True)
class Scale:
    cases: int = 400
    size: int = 128
    base_widths: tuple[int, int, int] = (64, 64, 64)
    base_epochs: int = 4
    repair_epochs: int = 8
    timing_seconds: float = 1.0


@dataclass(frozen=True)
class Outcome:
    folder: Path
    cases: int
    stage_dice: tuple[float, ...]
    dice: float  # of the final masks, after rollback
    plain_ms: float
    fused_ms: float
    timed_on: str

    def __str__(self) -> str:
        rows = [*zip(STAGES, self.stage_dice, strict=True), ("after rollback", self.dice)]
        speed = f"{self.plain_ms / self.fused_ms:.1f}x ({self.plain_ms:.2f} -> {self.fused_ms:.2f} ms, {self.timed_on})"
        speed = "none without the C++ code" if LACKS_EXTENSION else speed
        return "\n".join(
            [
                f"\nDice on {self.cases} held-out synthetic phantoms (not real scans), from a briefly trained base:",
                *(f"  {name:20}{100 * dice:5.1f}" for name, dice in rows),
                f"Speed-up of the repair over plain eager PyTorch: {speed}",
                f"Picture: {self.folder / PICTURE}",
                f"Try next: fapr predict {self.folder / 'run'} {self.folder / 'phantoms/cases.csv'} --out repaired",
                f"Open this page, which shows the least trusted masks first: {self.folder / MASKS / PAGE}",
            ]
        )


def demo(out: str | Path | None = None, scale: Scale | None = None) -> Outcome:
    """Fill the new folder `out` with phantoms, a base, a run and its masks. By default it is the next of demo/N."""
    scale = scale or Scale()
    numbered = (Path("demo", str(number)) for number in itertools.count(1))
    folder = next(path for path in numbered if not path.exists()) if out is None else Path(out)
    with staged_folder(folder) as scratch:
        print(f"Generating {scale.cases} synthetic ultrasound phantoms")
        cases = data.read_cases(data.phantoms.write_phantoms(scratch / "phantoms", scale.cases, scale.size))
        model = _train(cases, scratch, scale)
        held_out = [case for case in cases if case.split == "test"]
        predict(model, held_out, scratch / MASKS)
        images, truth = (torch.stack([load(case) for case in held_out]) for load in (data.load_image, data.load_truth))
        with torch.no_grad():
            result = model(images)
            plain, fused, timed_on = _time(model, images[:1], scale.timing_seconds)
        dice = torch.stack([metrics.dice(state >= 0.5, truth) for state in result.states], 1)
        _draw(images, truth, torch.cat(result.states, 1), dice).savefig(scratch / PICTURE, dpi=110)
    final = metrics.dice(result.mask, truth).mean().item()
    return Outcome(folder, len(held_out), tuple(dice.mean(0).tolist()), final, plain, fused, timed_on)


def _train(cases: Sequence[data.Case], folder: Path, scale: Scale) -> Specialists:
    options = {"widths": scale.base_widths}
    recipe: dict[str, Any] = {"epochs": scale.base_epochs, "learning_rate": 3e-3, "rate_factor": 1.0}
    train_base(cases, "ukan", folder / "base", size=scale.size, options=options, **recipe)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = Specialists(bases.open_base(folder / "base"), preset="compact")
    fit(model, cases, folder / "run", epochs=scale.repair_epochs, augment=False)  # so the base runs only once
    return model


def _time(model: Specialists, image: Tensor, seconds: float) -> tuple[float, float, str]:
    """Median milliseconds of the repair's stages, on the plain definitions and on the kernels."""
    threads, gpu = torch.get_num_threads(), torch.cuda.is_available()
    device = torch.device("cuda" if gpu else "cpu")
    base = model.to(device).base(image.to(device))
    repair = partial(model.repair, base.probability, base.features)
    wait = torch.get_device_module(device).synchronize
    with reference():
        plain = time_calls(repair, wait, seconds).median
    hardware = torch.cuda.get_device_name() if gpu else f"CPU, {threads} thread(s)"
    setting = f"one {image.shape[2]}x{image.shape[3]} phantom, {hardware}"
    return plain, time_calls(repair, wait, seconds).median, setting


def _draw(images: Tensor, truth: Tensor, states: Tensor, dice: Tensor) -> Figure:
    """Four cases by their change in Dice, the worst among them, so that the picture does not flatter."""
    order = (dice[:, -1] - dice[:, 0]).argsort(descending=True)
    shown = {"best": 0, "top tenth": len(order) // 10, "median": len(order) // 2, "worst": -1}
    figure = Figure(figsize=(11, 9.6), layout="constrained")
    figure.suptitle("Synthetic phantoms: the probability after each stage, with the true outline in green")
    for row, (rank, place) in zip(figure.subplots(len(shown), 1 + len(STAGES)), shown.items(), strict=True):
        case = order[place]
        titles = [f"{name}\nDice {100 * score:.0f}" for name, score in zip(STAGES, dice[case], strict=True)]
        panels = zip(row, [images[case, 0], *states[case]], [f"scan\n{rank} change", *titles], strict=True)
        for axes, values, title in panels:
            axes.imshow(values.numpy(), cmap="gray" if axes is row[0] else "magma", vmin=0, vmax=1)
            axes.contour(truth[case, 0].numpy(), levels=[0.5], colors="lime", linewidths=1)
            axes.set_title(title, fontsize=10)
            axes.set_axis_off()
    return figure
