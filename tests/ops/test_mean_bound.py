import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from sb3_trust.ops.mean_bound import bound_exceeds, mean_upper_bound, samples_needed

SAMPLES = st.lists(st.integers(0, 10), min_size=1, max_size=12).map(lambda values: np.array(values, float))


@pytest.mark.parametrize(("failures", "n"), [(0, 20), (0, 59), (3, 200), (40, 41)])
def test_for_a_rate_it_is_the_clopper_pearson_bound(failures, n):
    samples = np.repeat([1.0, 0.0], [failures, n - failures])
    bound = mean_upper_bound(samples, 1, 0.95)
    assert stats.binom.cdf(failures, n, bound) == pytest.approx(0.05)
    # Samples that differ a little take the general route, which must agree.
    assert mean_upper_bound(samples - 1e-9 * np.arange(n), 1, 0.95) == pytest.approx(bound, abs=1e-6)


def test_it_is_the_quantile_of_the_randomly_weighted_average():
    rng = np.random.default_rng(0)
    samples = rng.exponential(size=15)
    averages = rng.dirichlet(np.ones(16), 100_000) @ np.append(samples, 9)
    assert np.mean(averages <= mean_upper_bound(samples, 9, 0.9)) == pytest.approx(0.9, abs=0.003)


def exact_chance_of_at_most(points, level):
    """The weighted average's distribution function, by its divided-difference formula in exact fractions."""
    points, level = [Fraction(point) for point in points], Fraction(level)
    terms = (max(x - level, 0) ** (len(points) - 1) / math.prod(x - y for y in points if y != x) for x in points)
    return float(1 - sum(terms))


@pytest.mark.parametrize(("n", "maximum"), [(2, 9), (5, 500), (40, 9), (40, 5000)])
@pytest.mark.parametrize("confidence", [0.5, 0.95, 0.999])
def test_it_agrees_with_the_exact_distribution(n, maximum, confidence):
    samples = np.random.default_rng(n).exponential(size=n)
    bound = mean_upper_bound(samples, maximum, confidence)
    assert exact_chance_of_at_most([*samples, maximum], bound) == pytest.approx(confidence, abs=1e-7)
    assert [bound_exceeds(samples, maximum, confidence, bound * share) for share in (0.9999, 1.0001)] == [True, False]


@given(SAMPLES, st.integers(0, 11), st.integers(1, 10))
def test_it_never_falls_when_a_sample_or_the_maximum_rises(samples, index, rise):
    raised = samples.copy()
    raised[index % len(samples)] += rise
    bounds = [mean_upper_bound(*each, 0.95) for each in [(samples, 20), (raised, 20), (raised, 25)]]
    assert bounds == sorted(bounds)


@pytest.mark.parametrize("middle", [0.1, 0.5, 0.9])
def test_it_covers_the_mean_of_every_distribution_on_three_values(middle):
    n, values = 10, np.array([0, middle, 1])
    counts = np.array([each for each in itertools.product(range(n + 1), repeat=3) if sum(each) == n])
    bounds = np.array([mean_upper_bound(np.repeat(values, each), 1, 0.9) for each in counts])
    shares = np.random.default_rng(0).dirichlet([0.5] * 3, 2000)
    chances = stats.multinomial.pmf(counts, n, [1 / 3] * 3) * np.prod((3 * shares[:, None]) ** counts, axis=-1)
    misses = (chances * (bounds < (shares @ values)[:, None])).sum(axis=1)
    assert 0.09 < misses.max() <= 0.1


@given(SAMPLES)
def test_it_lies_above_the_mean_below_hoeffdings_bound_and_follows_the_units(samples):
    bound = mean_upper_bound(samples, 10, 0.95)
    assert samples.mean() <= bound <= min(10, samples.mean() + 10 * math.sqrt(math.log(20) / (2 * len(samples))))
    assert mean_upper_bound(samples[::-1] * 1e-6 - 1, 1e-5 - 1, 0.95) == pytest.approx(bound * 1e-6 - 1, abs=1e-12)


@pytest.mark.parametrize(
    ("samples", "maximum", "limit"), [(np.zeros(20), 1, 0.05), (np.arange(20.0), 60, 11), (np.eye(50)[0], 1, 0.04)]
)
def test_the_samples_said_to_be_needed_bring_the_bound_to_the_limit(samples, maximum, limit):
    needed = int(samples_needed(samples, maximum, 0.95, limit))
    more = np.quantile(samples, (np.arange(needed) + 0.5) / needed, method="inverted_cdf")
    assert mean_upper_bound(more, maximum, 0.95) - more.mean() == pytest.approx(limit - samples.mean(), rel=0.1)


def test_no_number_of_samples_settles_a_mean_at_the_limit():
    assert samples_needed(np.zeros(5), 1, 0.95, 0) == math.inf
