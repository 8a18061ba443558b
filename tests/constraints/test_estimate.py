"""The cost estimate, on envs whose cost is known whatever the policy."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_trust.constraints.estimate import CostEstimator
from tests.constraints.test_trials import new_ledger


class Episodes:
    """Envs with episodes of `next_length()` steps, where a step costs `cost(age, length)`."""

    def __init__(self, n_envs, next_length, cost=lambda age, length: 1.0):
        self.next_length, self.cost = next_length, cost
        self.ledger, self.estimator = new_ledger(n_envs), CostEstimator(1)
        self.ages, self.lengths = [0] * n_envs, [next_length() for _ in range(n_envs)]

    def rollout(self, n_steps):
        for _ in range(n_steps):
            infos = [{"cost": self.cost(age, length)} for age, length in zip(self.ages, self.lengths, strict=True)]
            self.ages = [age + 1 for age in self.ages]
            dones = np.equal(self.ages, self.lengths)
            for env in dones.nonzero()[0]:
                self.ages[env], self.lengths[env] = 0, self.next_length()
            self.ledger.observe(infos, dones)
        return self.estimator.update(self.ledger.take())

    def estimates(self, n_steps, n_rollouts):
        return np.array([self.rollout(n_steps).per_episode[0] for _ in range(n_rollouts)])


@settings(max_examples=60, deadline=None)
@given(st.lists(st.floats(0, 9), min_size=1, max_size=40), st.integers(1, 70), st.integers(1, 3))
def test_fixed_episodes_are_estimated_exactly_wherever_the_cost_falls_and_the_rollouts_end(costs, n_steps, n_envs):
    envs = Episodes(n_envs, lambda: len(costs), lambda age, length: costs[age])
    estimates = [envs.rollout(n_steps) for _ in range(len(costs) // n_steps + 6)]
    assert [each.measured for each in estimates] == [n_steps * (n + 1) >= len(costs) for n in range(len(estimates))]
    assert all(each.per_episode[0] == pytest.approx(sum(costs)) for each in estimates if each.measured)


@pytest.mark.parametrize(("n_envs", "n_steps", "n_rollouts"), [(1, 2048, 30), (1, 128, 400), (64, 128, 20)])
@pytest.mark.parametrize(
    ("cost", "truth"),
    [(lambda age, length: 0.1, 10.9), (lambda age, length: float(age == 0), 1), (lambda a, n: float(a == n - 1), 1)],
    ids=["every_step", "first_step", "last_step"],
)
def test_a_few_very_long_episodes_do_not_bias_the_estimate(n_envs, n_steps, n_rollouts, cost, truth):
    rng = np.random.default_rng(0)
    envs = Episodes(n_envs, lambda: 1000 if rng.random() < 0.1 else 10, cost)
    estimates = envs.estimates(n_steps, n_rollouts)[n_rollouts // 2 :]
    assert np.median(estimates) == pytest.approx(truth, rel=0.2) and estimates.max() < 3 * truth


def test_a_steady_length_is_averaged_far_below_one_rollouts_noise():
    rng = np.random.default_rng(0)
    envs = Episodes(4, lambda: rng.geometric(0.05))
    assert np.abs(envs.estimates(500, 79)[40:] / 20 - 1).max() < 0.04  # one rollout's standard error is 0.1
    assert envs.rollout(500).length_error == pytest.approx(np.sqrt(0.95 / (80 * 100)), rel=0.3)


def test_the_estimate_does_not_lag_while_episodes_grow_twentyfold():
    rng, mean = np.random.default_rng(0), 20
    envs = Episodes(4, lambda: round(rng.normal(mean, mean / 5)))
    for mean in np.geomspace(20, 400, 15):
        assert envs.rollout(1000).per_episode[0] == pytest.approx(mean, rel=0.25)


@pytest.mark.parametrize("n_steps", [32, 512])
@pytest.mark.parametrize(("before", "after"), [(20, 200), (200, 20)])
def test_the_estimate_follows_a_jump_in_the_length_within_two_episodes(n_steps, before, after):
    envs = Episodes(2, lambda: before)
    envs.estimates(n_steps, 20)
    envs.next_length = lambda: after
    assert envs.estimates(n_steps, (before + after) // n_steps + 4)[-2:] == pytest.approx(after)


def test_episodes_that_stop_ending_raise_the_estimate():
    envs = Episodes(4, itertools.cycle([18, 20, 22]).__next__)
    envs.estimates(100, 30)
    envs.next_length = lambda: 10**9
    assert envs.estimates(100, 2)[-1] >= 180


def test_the_error_is_that_of_the_estimates():
    rng = np.random.default_rng(0)
    envs = Episodes(2, lambda: 25, lambda age, length: float(rng.random() < 0.1))
    estimates = [envs.rollout(250) for _ in range(40)]
    assert np.mean([each.error for each in estimates]) == pytest.approx(np.sqrt(25 * 0.09 / 20), rel=0.1)


def test_the_state_survives_json():
    envs = Episodes(3, itertools.cycle([5, 9, 30]).__next__, lambda age, length: 0.1 * age)
    envs.estimates(20, 5)
    restored = CostEstimator(1)
    restored.set_state(json.loads(json.dumps(envs.estimator.get_state())))
    envs.ledger.observe([{"cost": 1.0}] * 3, np.zeros(3, bool))
    period = envs.ledger.take()
    assert restored.update(period) == envs.estimator.update(period)
