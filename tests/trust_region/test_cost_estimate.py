import numpy as np
import pytest

from sb3_trust.trust_region.aim import Scatter
from sb3_trust.trust_region.cost_estimate import CostEstimate, CostEstimator

YOUNG = np.zeros(4, int)


def ones(n_steps=1000):
    return np.ones((n_steps, 4, 1))


def test_a_steady_length_is_averaged_far_below_one_rollouts_noise():
    rng, estimator = np.random.default_rng(0), CostEstimator()
    estimates = [estimator.update(ones(), rng.geometric(0.05, 200).tolist(), YOUNG) for _ in range(80)]
    errors = np.array([estimate.per_episode[0] / 20 - 1 for estimate in estimates[40:]])
    assert np.abs(errors).max() < 0.025  # one rollout's standard error is 0.07
    assert estimates[-1].length_error == pytest.approx(np.sqrt(0.95 / (80 * 200)), rel=0.1)


def test_the_length_does_not_lag_while_episodes_grow_twentyfold():
    rng, estimator = np.random.default_rng(0), CostEstimator()
    for length in np.geomspace(20, 400, 15):
        lengths = np.round(rng.normal(length, length / 5, int(4000 / length))).astype(int).tolist()
        assert estimator.update(ones(), lengths, YOUNG).episode_length == pytest.approx(length, rel=0.25)


def test_episodes_that_stop_ending_raise_the_estimate():
    estimator = CostEstimator()
    estimator.update(ones(100), [18, 20, 22] * 6, YOUNG)
    assert estimator.update(ones(100), [], np.full(4, 110)).per_episode[0] >= 110


def test_rollouts_that_see_half_an_episode_each_agree_on_its_cost():
    estimator, estimates = CostEstimator(), []
    for _ in range(3):
        estimates.append(estimator.update(0 * ones(500), [], YOUNG + 500))
        estimates.append(estimator.update(ones(500), [1000] * 4, YOUNG))
    assert [estimate.per_episode[0] for estimate in estimates[1:]] == [500] * 5
    assert [estimate.measured for estimate in estimates[:2]] == [False, True]


def final_margin(costs, progress=1.0):
    scatter = Scatter(1)
    return [
        scatter.margins(CostEstimate(np.array([c]), 20.0, 0.0, True), np.ones(1), progress, False)[0] for c in costs
    ][-1]


def test_the_margin_follows_the_scatter_but_not_one_stray_estimate():
    noise = np.random.default_rng(0).normal(size=60)
    assert final_margin(0.7 + 0.1 * noise) == pytest.approx(2.5 * 0.1, rel=0.35)
    precise = 0.97 + 0.01 * noise
    assert final_margin(precise) < 0.02
    precise[-5] = 2.3
    assert final_margin(precise) < 0.03


def test_the_margin_sees_a_cost_that_wanders_slowly():
    wave = 0.7 + 0.1 * np.sqrt(2) * np.sin(np.arange(100) * 2 * np.pi / 16)
    assert final_margin(wave) == pytest.approx(2.2 * 0.1, rel=0.2)


def test_a_run_that_a_callback_will_stop_early_still_gets_a_margin():
    costs = 0.7 + 0.1 * np.random.default_rng(0).normal(size=300)
    assert final_margin(costs, progress=0.0) == pytest.approx(1.0 * 0.1, rel=0.35)


def test_the_first_descent_to_the_limit_is_not_taken_for_scatter():
    assert final_margin([*np.linspace(6, 1.1, 10), *[0.95] * 10]) == 0
