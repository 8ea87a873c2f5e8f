"""For the error rates in docs/training.md: FAPR_TRIALS=1000 pytest -s on this file."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fapr_fast.training import Recipe
from fapr_fast.training.verdict import describe_base, judge, shows_gain

TRIALS = int(os.environ.get("FAPR_TRIALS", "0"))


def validation(lesion, group_size=1, **settings):
    rows = list(range(len(lesion)))
    return SimpleNamespace(
        train=[],
        val=rows,
        has_lesion=lesion,
        cases=[SimpleNamespace(group=row // group_size) for row in rows],
        session=SimpleNamespace(recipe=Recipe(**settings)),
    )


def verdict(gains, normal=0, **settings):
    """Perfect masks for every scan, from a base that was `gains` worse on lesions and drew on each normal scan."""
    dataset = validation([True] * len(gains) + [False] * normal, **settings)
    none = torch.zeros(len(dataset.val))
    trial = SimpleNamespace(dice=1 - none, missed=none, rolled_back=none, routed=1 - none, cleared=none)
    return judge(trial, dataset, torch.tensor([1 - gain for gain in gains] + [0.0] * normal), [])


@pytest.mark.parametrize(
    ("gains", "settings", "words"),
    [
        ([0.12, 0.0] * 20, {}, "repair beats"),
        ([0.14, -0.07] * 20, {}, "probably beats"),
        ([0.14, -0.07] * 20, {"confidence": 0.975}, "does not beat"),
        ([0.1, -0.1] * 20, {}, "does not beat"),
        ([0.0] * 40, {}, "does not beat"),
        ([0.005] * 12, {}, "does not beat"),  # one ruined scan in a hundred would undo it
        ([0.6] * 10, {}, "repair beats"),
    ],
)
def test_the_verdict_says_how_sure_it_is(gains, settings, words):
    report = verdict(gains, **settings)
    assert words in report.verdict and report.accepted == (words != "does not beat")


@pytest.mark.parametrize(
    ("lesions", "normal", "group_size", "reason"),
    [(2, 0, 1, "form 2"), (9, 0, 1, "form 9"), (90, 0, 10, "form 9"), (0, 30, 1, "no validation case has a lesion")],
)
def test_no_gain_is_accepted_on_too_little_and_that_is_said_before_training(lesions, normal, group_size, reason):
    report = verdict([0.9] * lesions, normal, group_size=group_size, confidence=0.51)
    assert not report.accepted and "beats" not in report.verdict and reason in report.verdict
    dataset = validation([True] * lesions + [False] * normal, group_size)
    assert reason in describe_base(dataset, torch.zeros(lesions + normal))


@pytest.mark.parametrize(("loss", "accepted"), [(0.005, True), (0.02, False)])
def test_clearing_normal_scans_does_not_excuse_harm_to_lesions(loss, accepted):
    report = verdict([-loss] * 30, normal=20)
    assert report.gain_low > 0.2 and report.accepted == accepted
    assert f"lesions alone {-100 * loss:+.2f}; drawn on 20 -> 0 of 20 normal scans" in report.verdict


def test_every_method_has_the_same_rule(toy):
    assert all("confidence" not in model.recipe() for model in (toy.model(), toy.reader_model()))


@pytest.mark.parametrize("repair", ["breast_compact on breast", "busi_reader on busi"])
def test_real_repairs_pass_on_their_own_validation_cases(real_changes, repair):
    assert shows_gain(*real_changes[repair].validation, Recipe.confidence)


def pass_rate(pool, groups, trials, made=lambda changes, members, generator: changes):
    generator = np.random.default_rng(0)
    samples = (pool.draw(generator, groups) for _ in range(trials))
    return sum(shows_gain(made(*sample, generator), sample[1], Recipe.confidence) for sample in samples) / trials


@pytest.mark.parametrize("groups", [10, 25, 60])
def test_at_most_one_useless_repair_in_ten_passes(real_changes, groups):
    """A real repair is made useless by taking its mean away, or by giving each group's change a random sign."""
    rates = {}
    for name, pool in real_changes.items():
        rates[name, "centred"] = pass_rate(pool, groups, TRIALS or 40, lambda x, *_, mean=pool.mean: x - mean)
        rates[name, "signs"] = pass_rate(pool, groups, TRIALS or 40, lambda x, of, r: x * r.choice([-1, 1], groups)[of])
    print(f"\n{groups} groups, useless: {np.mean([*rates.values()]):.3f} in all; {rates}")
    assert np.mean([*rates.values()]) <= 0.1
    assert not TRIALS or max(rates.values()) <= 0.1 + 2 * (0.09 / TRIALS) ** 0.5


@pytest.mark.parametrize(("groups", "least"), [(10, 0.05), (25, 0.5), (60, 0.85)])
def test_a_real_gain_passes_more_often_with_more_groups(real_changes, groups, least):
    names = "breast_compact on breast", "busi_reader on breast", "busi_reader on busi"
    rates = {name: pass_rate(real_changes[name], groups, TRIALS or 100) for name in names[: 3 if TRIALS else 1]}
    print(f"\n{groups} groups, real: {rates}; gains {[round(real_changes[name].mean, 3) for name in rates]}")
    assert rates[names[0]] >= least
