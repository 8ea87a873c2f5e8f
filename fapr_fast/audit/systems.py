"""The sets of masks that an audit compares: those in folders, and those that a run makes on the spot."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from fapr_fast.audit.scores import Scores, describe_cases, predicted_mask, score_saved
from fapr_fast.audit.sources import short_names
from fapr_fast.audit.steps import BASE, ROLLBACK, last_step, run_masks, score_steps
from fapr_fast.data import Case, with_predictions
from fapr_fast.predict import in_split
from fapr_fast.repair.method import Method


@dataclass(frozen=True)
class Systems:
    """Keyed by "before", "after", "after_2" and so on."""

    cases: Sequence[Case]  # with any predictions from before, which a run may repair
    labels: dict[str, str]
    saved: dict[str, Sequence[Case]]
    made: dict[str, str]  # the step of the run whose masks these are
    model: Method | None

    def score(self, development: Collection[str], progress: bool) -> Scores:
        tables = score_saved(self.saved, progress) if self.saved else {}
        steps = {} if self.model is None else score_steps(self.model, self.cases, progress)
        tables |= {name: steps[BASE] if step == BASE else last_step(steps) for name, step in self.made.items()}
        scores = describe_cases(self.cases, {name: tables[name] for name in self.labels}, development)
        return replace(scores, steps=steps, labels=self.labels)

    def masks(self, row: int, truth: Tensor) -> list[Tensor | None]:
        """One case's masks before and after. A run makes its own again, since none are kept."""
        own = run_masks(self.model, self.cases[row]).masks if self.model is not None and self.made else {}
        return [
            own.get(self.made[name]) if name in self.made else predicted_mask(self.saved[name][row], truth)
            for name in list(self.labels)[:2]
        ]


def gather(
    cases: Sequence[Case],
    before: str | Path | None,
    afters: Sequence[str | Path],
    model: Method | None,
    run: str | Path | None,
    split: str | None,
) -> Systems:
    """A run stands in for the folders that are not given, with the masks that `predict` would write."""
    given = {} if before is None else {"before": before}
    given |= {"after" if place == 1 else f"after_{place}": folder for place, folder in enumerate(afters, 1)}
    saved: dict[str, Sequence[Case]] = {name: with_predictions(cases, folder, split) for name, folder in given.items()}
    labels, made = {"before": "the cases' predictions"} | short_names(given), {}
    if before is None and any(case.prediction for case in cases):
        saved["before"] = cases
    elif before is None:
        if model is None or model.base.needs_prediction:
            raise ValueError("no case has a prediction: give their folder with --before, or a --run that has a model")
        labels["before"], made["before"] = "the run's base", BASE
    # Beside a run that has its own model, a lone --before is described by itself: it may hold the repaired masks.
    if model is not None and not afters and (before is None or model.base.needs_prediction):
        labels["after"], made["after"] = "the run", ROLLBACK if model.accepted else BASE
        if not model.accepted:
            labels["after_2"], made["after_2"] = "the repair that fit turned down", ROLLBACK

    def chosen(own: Sequence[Case]) -> Sequence[Case]:
        return own if split is None else in_split(list(own), split, Path(run) if run else None)

    in_use = {name: chosen(own) for name, own in saved.items()}
    return Systems(chosen(saved.get("before", cases)), labels, in_use, made, model)
