"""`fit`, from the cases to a judged and saved run."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from fapr_fast import runs
from fapr_fast.bases.storage import recorded_splits
from fapr_fast.data import Case
from fapr_fast.data.splits import seen_by_base
from fapr_fast.devices import choose_device
from fapr_fast.repair.method import Method
from fapr_fast.repair.reader.method import SecondReader
from fapr_fast.repair.specialists.method import Specialists
from fapr_fast.training.checkpoint import Checkpoint
from fapr_fast.training.dataset import Dataset, repeated
from fapr_fast.training.history import write_history
from fapr_fast.training.loop import Loop
from fapr_fast.training.reader.task import ReaderTask
from fapr_fast.training.session import open_session
from fapr_fast.training.specialists.task import SpecialistsTask
from fapr_fast.training.tasks import MethodTask
from fapr_fast.training.trial import calibrate_confidence, run_trial
from fapr_fast.training.verdict import Report, describe_base, judge

TASKS: dict[type, type[MethodTask]] = {SecondReader: ReaderTask, Specialists: SpecialistsTask, Method: MethodTask}


def fit(
    model: Method,
    cases: Iterable[Case],
    out: str | Path | None = None,
    *,
    resume: bool = False,
    device: str | torch.device = "auto",
    progress: bool = True,
    **settings: Any,
) -> Report:
    """Train `model` in place, judge it on the validation cases, and save it as the new run folder `out`.

    `settings` are fields of the method's `Recipe`, and override its preset. The model ends in eval mode, on the
    device where it began. Unless it beat its base, `model.accepted` is False and it returns the base's masks.
    """
    if not isinstance(model, Method):
        raise TypeError(f"fit takes FAPR(base) or a baseline, got {type(model).__name__}")
    if out is not None:
        runs.require_storable(model)
    elif resume:
        raise ValueError("resume needs `out`, the folder of the run to continue")
    checkpoint = None if out is None else Checkpoint(out, runs.RECORD, resume)
    stored = checkpoint.stored() if checkpoint else {}
    kind = task_for(model)
    # A run goes on with the recipe that it began with, even if its preset has changed since.
    resumed = kind.recipe_kind.stored(stored) if stored.get("preset") == model.settings().get("preset") else {}
    recipe = kind.recipe_kind.of({**model.recipe(), **resumed, **settings})
    task = kind(model, recipe)
    if any(weight.dtype != torch.float32 for weight in task.weights()):
        raise TypeError('fit needs float32 weights: for mixed precision, pass precision="bf16" or "fp16"')

    with (
        _visiting(model, device) as chosen,
        open_session(recipe, chosen, progress) as session,
        closing(Dataset(session)) as dataset,
        ExitStack() as unless_judged,
    ):
        base, recipe = model.base, session.recipe
        dataset.read(cases, base.size, base.needs_prediction, recorded_splits(base))
        if task.size_for(dataset):  # after a failure, the next fit may have other cases or settings
            unless_judged.callback(task.size_back)
        identity = {
            "method": model.name,
            **model.settings(),
            **asdict(recipe),
            "processes": session.ranks,
            "base": base.fingerprint(),
            "cases": dataset.digest.hexdigest(),
        }
        if checkpoint:
            checkpoint.begin(identity, recipe)
            if checkpoint.finished:
                report = _reopen(model, checkpoint.out)
                unless_judged.pop_all()
                session.say(f"{out} is already finished.\n{report.verdict}")
                return report

        session.say(f"{base.describe()}\nDevice: {chosen}, {recipe.precision}")
        # With augmentation only validation can reuse the base's outputs, which is worth its masks but not its features.
        reuses_outputs = bool(task.weights()) and not (task.base_weights() or (recipe.augment and model.reads_features))
        base_dice = session.averaged(dataset.survey(model, reuses_outputs))
        session.say(describe_base(dataset, base_dice, task.if_memorised))
        examples = repeated(task.examples(dataset.train, base_dice), recipe.epoch_scans)
        model.accepted = False  # so that a fit that is cut short leaves the base's masks, not half-trained ones
        history = Loop(task, dataset, examples, checkpoint).run() if task.weights() else []
        session.reseed(recipe.epochs + 1)
        with torch.no_grad():
            task.calibrate(dataset)
        trial, agreement = run_trial(model, dataset, task.tries_low_precision)
        report = judge(trial, dataset, base_dice, history)
        report = replace(report, faithful=bool(model.calibration.faithful), agreement=agreement)
        model.accepted = report.accepted
        calibrate_confidence(model, trial, base_dice[dataset.val])
        unless_judged.pop_all()

        if checkpoint and session.rank == 0:
            with checkpoint.publishing() as folder:
                runs.write(
                    model,
                    folder,
                    dataset.cases,
                    recipe=asdict(recipe),
                    report=asdict(report),
                    identity=identity,
                    base_cases=seen_by_base(recorded_splits(base), dataset.cases),
                )
                if history:
                    write_history(history, folder, report.base_dice)
        session.wait_for_all()
        session.say(f"{report.shortcuts}{report.verdict}")
        return report


def task_for(model: Method) -> type[MethodTask]:
    return next(TASKS[kind] for kind in type(model).__mro__ if kind in TASKS)


@contextmanager
def _visiting(model: Method, device: str | torch.device) -> Iterator[torch.device]:
    """Move the model to the training device, and back again in eval mode."""
    home = next((tensor.device for tensor in (*model.parameters(), *model.buffers())), torch.device("cpu"))
    chosen = choose_device(device, home)
    try:
        model.to(chosen).eval()
        yield chosen
    finally:
        model.to(home).eval()


def _reopen(model: Method, run: Path) -> Report:
    """Resume a run that was killed after its folder had appeared."""
    model.load_state_dict(runs.load(run, model.base).state_dict())
    return runs.read_report(run, Report)
