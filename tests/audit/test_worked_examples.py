import itertools
import math

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fapr_fast import audit
from fapr_fast.audit.scores import score_row
from fapr_fast.data import Case


def first(count, of):
    return np.arange(of) < count


def box(rows, columns=slice(0, 10)):
    mask = torch.zeros(1, 32, 32, dtype=torch.bool)
    mask[0, rows, columns] = True
    return mask


SUBGROUP = ["common"] * 90 + ["rare"] * 10
MISSED_BY_A = np.r_[first(0, 90), first(10, 10)]
MISSED_BY_B = np.r_[first(9, 90), first(1, 10)]


def test_failure_modes():
    lesion, nothing = box(slice(0, 10)), box(slice(0))
    examples = [
        ("correct", box(slice(0, 9)), lesion),
        ("correct", nothing, nothing),
        ("gross miss", nothing, lesion),
        ("gross miss", box(slice(20, 30)), lesion),
        ("under-segmentation", box(slice(0, 4)), lesion),
        ("over-segmentation", box(slice(0, 30)), lesion),
        ("boundary", box(slice(5, 15)), lesion),
        ("invented lesion", lesion, nothing),
        ("no prediction", None, nothing),
    ]
    scores = pd.DataFrame([score_row(mask, truth) for _, mask, truth in examples])
    assert audit.failure_modes(scores, audit.ErrorRule()).tolist() == [mode for mode, *_ in examples]
    assert audit.ErrorRule("hd95", 5.5).errors(scores).tolist() == [0, 0, 1, 1, 1, 1, 0, 1, 1]


def test_a_score_on_the_threshold_is_no_error():
    scores = pd.DataFrame([score_row(box(slice(3, 13)), box(slice(0, 10)))])
    assert scores.dice[0] == 0.7
    assert not audit.ErrorRule().errors(scores)[0]


@pytest.mark.parametrize("settings", [{"threshold": 70}, {"threshold": math.nan}, {"metric": "hd95"}, {"unit": "site"}])
def test_a_meaningless_rule_is_refused(settings):
    with pytest.raises(ValueError, match="not "):
        audit.ErrorRule(**settings)


def test_pathway():
    result = audit.pathway({"found": first(80, 100), "localised": first(70, 100), "outlined": first(63, 100)})
    assert [stage.rate for stage in result.stages] == [4 / 5, 7 / 8, 9 / 10]
    assert [stage.first_failures for stage in result.stages] == [20, 10, 7]
    assert result.success == 0.63


def test_a_case_fails_once_and_recovers_from_there():
    before, after = {"a": [0, 1, 1, 0], "b": [1, 0, 1, 0]}, {"a": [1, 1, 1, 1], "b": [1, 1, 0, 0]}
    assert [stage.first_failures for stage in audit.pathway(before).stages] == [2, 1]
    assert audit.recovery(before, after) == ({"a": 1, "b": 1}, {"a": 0, "b": 1})


def test_a_feature_in_most_errors_need_not_be_a_risk():
    result = audit.denominators(first(80, 100), np.r_[first(8, 80), first(2, 20)])
    assert (result.error_given_feature.estimate, result.feature_given_error) == (0.1, 0.8)
    assert result.rate_ratio.low < result.rate_ratio.estimate == 1 < result.rate_ratio.high


def test_a_rate_ratio_of_four():
    result = audit.denominators(first(20, 100), np.r_[first(10, 20), first(10, 80)])
    expected = scipy.stats.contingency.relative_risk(10, 20, 10, 80)
    assert result.rate_ratio == pytest.approx((4, *expected.confidence_interval()), rel=0.08)


def test_no_errors_is_not_certainty():
    assert audit.error_rate(first(0, 10)) == pytest.approx((0, 0, scipy.stats.beta.ppf(0.975, 0.5, 10.5)), abs=0.02)
    ratio = audit.denominators(first(10, 20), first(5, 20)).rate_ratio
    assert 1 < ratio.low < ratio.estimate == ratio.high == math.inf


@pytest.mark.parametrize(("missed", "sensitivities"), [(MISSED_BY_A, [0, 1]), (MISSED_BY_B, [0.9, 0.9])])
def test_hidden_strata(missed, sensitivities):
    strata = audit.hidden_strata(SUBGROUP, missed)
    assert 1 - audit.error_rate(missed).estimate == 0.9
    assert [1 - row.error_given_feature.estimate for row in strata.values()] == sensitivities


def test_the_worst_subgroup_comes_first():
    assert list(audit.hidden_strata(SUBGROUP, MISSED_BY_A)) == ["rare", "common"]


def test_paired_change():
    result = audit.paired_change([0.2, 0.3, 0.9, 0.1, 0.8], [0.8, 0.7, 0.6, 0.2, 0.9])
    assert (result.fixed, result.broken, result.still_wrong, result.still_right) == (2, 1, 1, 1)
    assert result.change.low < 0 < result.change.estimate == pytest.approx(0.18)


def test_severity():
    a, b, c = (0.08, 0.02), (0.09, 0.01), (0.2, 0)
    assert [audit.expected_loss(rates, 1, 10) for rates in (a, b, c)] == pytest.approx([0.28, 0.19, 0.20])
    assert [audit.break_even(a, b), audit.break_even(a, c), audit.break_even(c, a)] == pytest.approx([1, 6, 6])
    assert audit.break_even(a, (0.07, 0.01)) is audit.break_even(a, (0.09, 0.02)) is audit.break_even(a, a) is None


def test_priorities():
    gains = {row.category: row.gain for row in audit.priorities(SUBGROUP, MISSED_BY_A, MISSED_BY_B)}
    assert gains == pytest.approx({"rare": 0.09, "common": -0.09})


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.floats(0, 1), st.floats(0, 1)), min_size=1))
def test_contributions_and_gains_sum_to_their_totals(cases):
    categories, loss, new_loss = zip(*cases, strict=True)
    rows = audit.priorities(categories, loss, new_loss)
    assert sum(row.contribution for row in rows) == pytest.approx(np.mean(loss))
    assert sum(row.gain for row in rows) == pytest.approx(np.mean(loss) - np.mean(new_loss), abs=1e-12)


def test_the_review_estimate_is_unbiased_over_all_draws():
    harm, chances = [10, 1, 1, 0], np.array([1, 1 / 2, 1 / 2, 1 / 4])
    expectation = sum(
        np.where(drawn, chances, 1 - chances).prod() * audit.weighted_estimate(harm, drawn, chances).estimate
        for drawn in itertools.product([False, True], repeat=4)
    )
    assert expectation == pytest.approx(3)


def test_a_chance_of_zero_is_refused():
    with pytest.raises(ValueError, match="q = 0"):
        audit.weighted_estimate([1, 1], [True, False], [1, 0])
    with pytest.raises(ValueError, match="q = 0"):
        audit.draw_sample([1, 0])


@pytest.mark.parametrize("size", [1, 20, 60, 100, 500])
def test_review_chances_add_up_to_the_size(size):
    chances = audit.review_probabilities(first(10, 100), size)
    assert chances.sum() == pytest.approx(min(size, 100))
    assert 0 < chances[-1] <= chances[0] <= 1


def test_an_association_is_replicated_only_where_a_second_cohort_shows_it():
    marked, cohort = np.tile(first(20, 60), 2), np.repeat(["north", "south"], 60)

    def levels(error, **options):
        return [(row.value, row.evidence) for row in audit.findings({"marked": marked}, error, **options)]

    assert levels(marked) == [("True", "association")]
    assert levels(marked, cohorts=cohort) == [("True", "replicated association")]
    assert levels(marked & (cohort == "north"), cohorts=cohort) == [("True", "association")]
    assert levels(marked, cohorts=cohort, groups=np.tile(np.arange(60), 2)) == [("True", "association")]


def test_many_frames_of_two_patients_are_no_finding():
    patient = np.repeat(np.arange(20), 30)
    assert audit.findings({"probe": patient < 2}, patient < 2)
    assert not audit.findings({"probe": patient < 2}, patient < 2, groups=patient)


def test_a_feature_that_varies_only_within_groups_is_found():
    marked = np.tile([True, False], 30)
    assert [row.value for row in audit.findings({"marked": marked}, marked, np.arange(60) // 2)] == ["True"]


def test_one_subgroup_agrees_with_fishers_test():
    graded = audit.grade_subgroups({"a": first(50, 100)}, np.r_[first(18, 50), first(9, 50)])
    assert graded[0].adjusted_p == pytest.approx(scipy.stats.fisher_exact([[18, 32], [9, 41]]).pvalue, abs=0.02)


def test_development_spreads_through_a_group(tmp_path):
    rows = [("a", "train", "1"), ("b", "test", "1"), ("c", None, "2"), ("d", "test", "3")]
    cases = [Case(name, tmp_path, split=split, group=group) for name, split, group in rows]
    assert audit.development_groups(cases, {"c"}) == {"1", "2"}


def test_columns_of_unequal_length_are_refused():
    with pytest.raises(ValueError, match="one value for each case"):
        audit.denominators([True], [True, False])
    with pytest.raises(ValueError, match="true or false"):
        audit.pathway({"found": ["no", "yes"]})
