"""A study's stored scores, as gains over the base."""

import numpy as np

from benchmarks.methods.contenders import BASE
from benchmarks.methods.score import read
from fapr_fast import metrics


class Pool:
    """The test lesions of some tables together, for the contenders that all of them have.

    `scores` is the field that holds a contender's Dice.
    """

    def __init__(self, tables: list[str], having: str = "lesion", scores: str = "dice") -> None:
        self.tables, self.scores = [read(name) for name in tables], scores
        self.chosen = self.joined(BASE, having).astype(bool)
        self.groups, self.base = (self.joined(BASE, field)[self.chosen] for field in ("group", "dice"))

    def __contains__(self, name: str) -> bool:
        return all(name in lines for lines in self.tables)

    def joined(self, name: str, field: str) -> np.ndarray:
        return np.hstack([lines[name].get(field, np.nan) for lines in self.tables])

    def dice(self, name: str) -> np.ndarray:
        return self.base if name == BASE else self.joined(name, self.scores)[self.chosen]

    def lead(self, name: str, over: str = BASE) -> list[float]:
        """The mean and the ends of its interval, in points."""
        return [100 * end for end in metrics.paired_interval(self.dice(name) - self.dice(over), self.groups)]

    def change(self, name: str) -> str:
        return f"Dice {100 * self.base.mean():.1f}" if name == BASE else interval(self.lead(name))

    def strata(self, name: str, *shown: str) -> dict[str, str]:
        members = {key: rows for key, rows in metrics.strata(self.base).items() if key in shown or not shown}
        if name == BASE:
            return {key: f"{100 * self.base[rows].mean():.1f} ({rows.sum()})" for key, rows in members.items()}
        change = 100 * (self.dice(name) - self.base)
        moved = f"{(change > 10).sum()}, {(change < -10).sum()}"
        return {key: f"{change[rows].mean():+.1f}" for key, rows in members.items()} | {"up, down": moved}


def interval(ends: list[float]) -> str:
    return "{:+.1f} ({:+.1f} to {:+.1f})".format(*ends)
