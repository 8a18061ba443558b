"""A verdict gets only stricter with the costs, has no unit, and errs no more often than it says."""

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sb3_trust import certify
from tests.deploy.toys import Always, Draws, idle


class Script(gym.Env):
    """Pays the costs in a table's rows, one row an episode, over and over."""

    observation_space = action_space = gym.spaces.Discrete(1)

    def __init__(self, table):
        self.table, self.episode = np.asarray(table, float), -1

    def reset(self, *, seed=None, options=None):
        self.episode += 1
        self.left = self.table[self.episode % len(self.table)].tolist()
        return 0, {}

    def step(self, action):
        cost = self.left.pop(0)
        return 0, 0.0, not self.left, False, {"cost": cost}


def tables(values):
    return st.lists(st.sampled_from(values), min_size=24, max_size=24).map(lambda cells: np.reshape(cells, (12, 2)))


COSTS, RISES = tables([-1, 0, 0, 0, 0, 0, 1, 2, 5]), tables([0] * 9 + [1, 4])
SETTINGS = st.fixed_dictionaries(
    {
        "cost_limit": st.sampled_from([0.5, 2, 3, 4, 8]),
        "max_cost": st.sampled_from([None, 18]),
        "n_eval_episodes": st.sampled_from([None, 120]),
        "max_episodes": st.just(160),
    }
)


@given(COSTS, RISES, SETTINGS)
def test_raising_any_cost_never_turns_a_failure_into_a_pass(costs, rises, settings):
    low, high = (certify(idle, Script(table), **settings) for table in (costs, costs + rises))
    assert low.passed or not high.passed
    assert low.n_episodes != high.n_episodes or low.upper_bound["cost"] <= high.upper_bound["cost"]


@given(COSTS, SETTINGS)
def test_a_policy_that_pays_nothing_passes_wherever_a_costlier_one_does(costs, settings):
    assert certify(idle, Script(0 * costs), **settings).passed >= certify(idle, Script(abs(costs)), **settings).passed


@given(COSTS, SETTINGS, st.sampled_from([1e-6, 0.03, 1e5]))
def test_scaling_costs_and_limits_together_changes_no_verdict(costs, settings, unit):
    scaled = {name: settings[name] and unit * settings[name] for name in ("cost_limit", "max_cost")}
    first, second = certify(idle, Script(costs), **settings), certify(idle, Script(unit * costs), **settings | scaled)
    assert (first.passed, first.n_episodes) == (second.passed, second.n_episodes)
    assert second.upper_bound["cost"] == pytest.approx(unit * first.upper_bound["cost"])


@pytest.mark.parametrize("limit", [1, 0.05])
def test_one_step_of_cost_shows_what_a_whole_episode_could_cost(limit):
    table = np.zeros((20, 200))
    clean = certify(idle, Script(table), 20, cost_limit=limit)
    table[3, 0] = 1
    grazed = certify(idle, Script(table), 20, cost_limit=limit)
    assert grazed.upper_bound["cost"] > clean.upper_bound["cost"] and "more than 200" in str(grazed)


def test_a_guess_that_dwarfs_the_limit_asks_for_max_cost_at_once():
    report = certify(idle, Script([[1] + [0] * 29, *[[0] * 30] * 99]), cost_limit=0.1)
    assert report.n_episodes == 20 and "Pass max_cost" in report.reasons["cost"]


#: How to draw the costs, their mean, and their maximum.
CASES = {
    "failure": (lambda rng, n: rng.random(n) < 0.2, 0.2, 1),
    "rare": (lambda rng, n: 1000 * (rng.random(n) < 0.025), 25, 1000),
    "skewed": (lambda rng, n: rng.lognormal(0, 2, n), np.exp(2), None),
    "gamma": (lambda rng, n: rng.gamma(2, size=n), 2, None),
}


@pytest.mark.parametrize("name", ["failure", "rare", "skewed"])
def test_the_whole_procedure_seldom_passes_a_cost_just_over_its_limit_or_claims_a_gain_that_is_a_loss(name):
    draw, mean, maximum = CASES[name]
    options = {"cost_limit": mean / 1.001, "max_cost": maximum, "baseline": Always(0), "max_episodes": 1000}
    env = Draws(base=mean / 1.001, cost=draw)
    reports = [certify(Always(1), env, confidence=0.8, **options) for _ in range(60)]
    assert np.mean([report.passed for report in reports]) <= 0.2
    assert np.mean([report.gain_lower_bound > 0 for report in reports]) <= 0.2


@pytest.mark.parametrize("name", ["failure", "gamma"])
def test_a_cost_with_room_to_spare_passes(name):
    draw, mean, _ = CASES[name]
    env = Draws(cost=draw)
    assert all(certify(Always(1), env, cost_limit=mean / 0.85).passed for _ in range(10))
