"""Simulations with a known truth. For the figures in docs/audit.md: FAPR_TRIALS=1000 pytest -s on this file."""

import os

import numpy as np
import pytest
import scipy.stats

from fapr_fast import audit, metrics
from fapr_fast.audit import evidence, rates

TRIALS = int(os.environ.get("FAPR_TRIALS", "200"))


def rate_of(trial, label, trials=TRIALS):
    count = sum(bool(trial(np.random.default_rng(seed))) for seed in range(trials))
    print(f"\n{label}: {count} of {trials}")
    return scipy.stats.binomtest(count, trials).proportion_ci(0.99)


def patients(generator, count):
    """The group of each scan, with 1 to 6 scans in a group."""
    return np.repeat(np.arange(count), generator.integers(1, 7, count))


def correlated_errors(generator, groups, rate):
    """Most scans of a group share their luck."""
    luck = np.where(
        generator.random(len(groups)) < 0.8, generator.random(groups.max() + 1)[groups], generator.random(len(groups))
    )
    return luck < rate


def small_changes(generator, groups):
    return 0.02 + generator.normal(0, 0.05, groups.max() + 1)[groups] + generator.normal(0, 0.02, len(groups))


def rare_large_changes(generator, groups):
    """As a repair's: one group in 20 gains 50 points, and one in 100 loses as much."""
    jumps = generator.choice([0.5, -0.5, 0], groups.max() + 1, p=[0.05, 0.01, 0.94])
    return jumps[groups] + generator.normal(0, 0.02, len(groups))


def covered(draw, truth, label, trials=TRIALS):
    intervals = np.array([metrics.paired_interval(*draw(np.random.default_rng(seed))) for seed in range(trials)])
    share = np.mean((intervals[:, 1] <= truth) & (truth <= intervals[:, 2]))
    print(f"\n{label}: covered {share:.3f}, median width {np.median(intervals[:, 2] - intervals[:, 1]):.3f}")
    return share


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("count", [30, 50, 100])
def test_the_paired_interval_covers_rare_large_changes(count, sign):
    def draw(generator):
        groups = patients(generator, count)
        return sign * rare_large_changes(generator, groups), groups

    assert covered(draw, sign * 0.02, f"rare changes, {count} groups") >= 0.92


@pytest.mark.parametrize("count", [30, 100])
@pytest.mark.parametrize("repair", ["busi_reader on busi", "busi_reader on breast", "breast_compact on breast"])
def test_the_paired_interval_covers_a_real_repairs_changes(real_changes, repair, count):
    pool = real_changes[repair]
    assert covered(lambda generator: pool.draw(generator, count), pool.mean, f"{repair}, {count} groups") >= 0.92


@pytest.mark.parametrize(("count", "widest"), [(10, 0.4), (100, 0.04), (1000, 0.008)])
def test_the_paired_interval_covers_small_changes_and_narrows(count, widest):
    def draw(generator):
        groups = patients(generator, count)
        return small_changes(generator, groups), groups

    if count < 1000:
        assert covered(draw, 0.02, f"small changes, {count} groups") >= 0.94
    interval = metrics.paired_interval(*draw(np.random.default_rng(0)))
    assert interval.high - interval.low < widest


def test_ignoring_groups_would_not_cover():
    def covers(generator):
        interval = metrics.paired_interval(small_changes(generator, patients(generator, 300)))
        return interval.low <= 0.02 <= interval.high

    assert rate_of(covers, "covered without groups", TRIALS // 4).high < 0.9


@pytest.mark.parametrize("count", [30, 100])
def test_the_rate_ratio_interval_covers(count):
    def covers(generator):
        groups = patients(generator, count)
        feature = groups < count / 4
        error = correlated_errors(generator, groups, np.where(feature, 0.3, 0.15))
        interval = audit.denominators(feature, error, groups).rate_ratio
        return interval.low <= 2 <= interval.high

    measured = rate_of(covers, f"rate ratio covered, {count} groups")
    assert measured.high >= 0.94
    assert measured.low <= 0.98


def test_the_review_interval_covers():
    def covers(generator):
        error = generator.random(400) < 0.2
        harm = np.where(error, generator.choice([1, 10], 400, p=[0.8, 0.2]), generator.random(400) < 0.1)
        chances = audit.review_probabilities(error, 100)
        drawn = audit.draw_sample(chances, generator.integers(2**32))
        interval = audit.weighted_estimate(harm, drawn, chances)
        return interval.low <= 0.2 * 2.8 + 0.8 * 0.1 <= interval.high

    assert rate_of(covers, "mean harm covered").high >= 0.92


def metadata(generator, groups):
    """Six columns with 17 values in all: five recorded for each group, one for each scan."""
    columns = {f"column {index}": generator.integers(size, size=100)[groups] for index, size in enumerate([2, 2, 3, 6])}
    return columns | {"rare": generator.permutation(100)[groups] < 8, "by scan": generator.random(len(groups)) < 0.3}


@pytest.mark.parametrize("among", ["groups", "scans"])
def test_shuffled_metadata_gives_a_finding_about_once_in_twenty(among, monkeypatch):
    # A permutation test keeps its level with few shuffles, and only the rates' estimates matter here.
    monkeypatch.setattr(evidence, "RESAMPLES", 250)
    monkeypatch.setattr(rates, "RESAMPLES", 2)

    def finds(generator):
        groups = patients(generator, 100)
        columns, error = metadata(generator, groups), correlated_errors(generator, groups, 0.2)
        if among == "scans":
            columns = {name: generator.permutation(values) for name, values in columns.items()}
        return audit.findings(columns, error, groups, seed=generator.integers(2**32))

    measured = rate_of(finds, f"false findings, shuffled among {among}")
    assert measured.low <= 0.05 <= measured.high
    assert scipy.stats.binomtest(0, TRIALS).proportion_ci(0.99).high < 0.04, "too few trials to miss findings"


def test_a_real_effect_is_found_among_the_noise():
    def finds(generator):
        groups = patients(generator, 100)
        error = correlated_errors(generator, groups, np.where(groups < 25, 0.5, 0.125))
        found = audit.findings(metadata(generator, groups) | {"cause": groups < 25}, error, groups)
        return any(finding.column == "cause" for finding in found)

    assert rate_of(finds, "rate ratio of 4 found", TRIALS // 10).low > 0.5
