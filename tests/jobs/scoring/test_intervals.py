import math

import numpy as np
import pytest
from scipy import optimize, stats

from jobs.scoring.statistics import Measure, Sums, describe, paired_difference, ratio


def counts_of(scores):
    return Measure.mean_of(np.array(scores, float)).counts


def interval_of(counts, combine=ratio):
    sums = Sums(combine)
    sums.add(counts)
    return sums.interval()


def paired(gained, lost, count):
    same = [1] * (count - gained - lost)
    found = paired_difference(
        counts_of([0] * gained + [1] * lost + same), counts_of([1] * gained + [0] * lost + same), ratio
    )
    return found["low"], found["high"]


def test_rows_that_all_agree_leave_room_for_a_difference():
    reach = stats.binomtest(0, 10).proportion_ci(method="wilson").high
    assert paired(0, 0, 10) == pytest.approx((-reach, reach))
    assert paired(10, 0, 10) == pytest.approx((1 - 2 * reach, 1))


def test_the_paired_interval_equals_a_published_one():
    """Fagerland, Lydersen and Laake (2014), on the 21 children of Bentur et al. (2009)."""
    assert paired(1, 7, 21) == pytest.approx((-0.5172, -0.0260), abs=5e-5)


@pytest.mark.parametrize("cells", [(1, 1, 8), (3, 2, 40), (150, 86, 1364)])
def test_at_its_ends_the_score_test_just_rejects(cells):
    for difference in paired(*cells[:2], sum(cells)):

        def shares(lost, difference=difference):
            return np.array([lost + difference, lost, 1 - 2 * lost - difference])

        fit = optimize.minimize_scalar(
            lambda lost: -np.dot(cells, np.log(shares(lost))),
            bounds=(max(-difference, 0), (1 - difference) / 2),
            options={"xatol": 1e-10},
        )
        assert stats.chisquare(cells, sum(cells) * shares(fit.x), ddof=1).pvalue == pytest.approx(0.05, abs=1e-4)


def test_equal_fractions_have_the_width_of_the_exact_binomial_interval():
    unseen = stats.binomtest(0, 20).proportion_ci(method="exact").high
    expected = {"value": 0.5, "low": 0.5 - unseen / 2, "high": 0.5 + unseen / 2}
    assert interval_of(counts_of([0.5] * 20)) == pytest.approx(expected, abs=0.015)
    same = paired_difference(counts_of([0.5] * 20), counts_of([0.5] * 20), ratio)
    assert same == pytest.approx({"value": 0, "low": -unseen, "high": unseen}, abs=0.03)


def test_a_rare_low_score_is_covered():
    samples = np.where(np.random.default_rng(0).random((200, 15)) < 0.1, 0.1, 0.9)
    found = [interval_of(counts_of(scores)) for scores in samples]
    assert np.mean([interval["low"] <= 0.82 <= interval["high"] for interval in found]) >= 0.95


@pytest.mark.parametrize("scores", [[7], [7] * 50, [7] * 49 + [9]])
def test_an_unbounded_score_has_no_interval_until_rows_differ(scores):
    found = interval_of(counts_of(scores), lambda sums: math.exp(ratio(sums)))
    assert (found["low"], found["high"]) == (None, None)
    assert "too few rows differ" in describe(found)
