"""Errors weighed by their harm, and where the loss comes from."""

from typing import NamedTuple

from numpy.typing import ArrayLike

from fapr_fast.audit.columns import case_count, members, numbers


class ErrorRates(NamedTuple):
    """In a mask audit, minor is an invented lesion and severe is a missed one."""

    minor: float
    severe: float


class Priority(NamedTuple):
    category: str
    cases: int
    share: float
    mean_loss: float
    contribution: float
    gain: float | None


def expected_loss(rates: tuple[float, float], minor_harm: float = 1, severe_harm: float = 1) -> float:
    """P(minor) E[harm given minor] + P(severe) E[harm given severe]."""
    minor, severe = rates
    return minor * minor_harm + severe * severe_harm


def break_even(first: tuple[float, float], second: tuple[float, float]) -> float | None:
    """The ratio of severe to minor harm at which two systems tie; above it, the one with fewer severe errors wins.

    None when no positive ratio flips the ranking.
    """
    extra_minor, fewer_severe = second[0] - first[0], first[1] - second[1]
    return extra_minor / fewer_severe if extra_minor * fewer_severe > 0 else None


def priorities(categories: ArrayLike, loss: ArrayLike, new_loss: ArrayLike | None = None) -> list[Priority]:
    """Each category's part of the mean loss, and of the gain from a change, largest part first."""
    cases_of, loss = members(categories), numbers(loss, "loss")
    new = loss if new_loss is None else numbers(new_loss, "new_loss")
    total = case_count(*cases_of.values(), loss, new)
    rows = []
    for category, inside in cases_of.items():
        cases, mean_loss = int(inside.sum()), float(loss[inside].mean())
        gain = None if new_loss is None else float((loss - new)[inside].sum() / total)
        rows.append(Priority(category, cases, cases / total, mean_loss, cases / total * mean_loss, gain))
    return sorted(rows, key=lambda row: -row.contribution)
