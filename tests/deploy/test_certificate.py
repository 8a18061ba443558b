import re

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_trust import CPO, certify
from sb3_trust.envs import EpisodeBudget
from tests.contract.toys import ToyEnv


class Pays(gym.Env):
    """Each episode pays, on its last step, the next of the costs that are given for each key."""

    observation_space = action_space = gym.spaces.Discrete(1)

    def __init__(self, length=1, **costs):
        self.length, self.costs, self.n_episodes = length, costs, 0

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return 0, {}

    def step(self, action):
        self.age += 1
        ends = self.age == self.length
        info = {key: ends * float(costs[self.n_episodes % len(costs)]) for key, costs in self.costs.items()}
        self.n_episodes += ends
        return 0, 1.0, ends, False, info


def idle(obs):
    return 0


def test_the_report_has_each_keys_figures_and_prints_them():
    report = certify(idle, Pays(cost=[0, 1, 2, 5], heat=[7]), 100, cost_limit={"cost": 3, "heat": 6})
    assert report.mean == {"cost": 2, "heat": 7} and report.violation_rate == {"cost": 0.25, "heat": 1}
    assert 2 < report.upper_bound["cost"] < 3 and not report.passed and not report
    assert list(report.reasons) == ["heat"]
    assert re.search(r"cost +3 +2 +2\.\d+ +25.0%.*FAILED.*'heat' is over its limit.*Assumed", str(report), re.DOTALL)


@pytest.mark.parametrize(("limit", "enough"), [(0.05, 59), (0.01, 299)])
def test_clean_episodes_show_a_failure_rate_as_clopper_and_pearson_say(limit, enough):
    def report(count):
        return certify(idle, Pays(3, cost=[0]), count, cost_limit=limit, max_cost=1)

    assert report(enough).passed and not report(enough - 1).passed
    assert "PASSED" in str(report(enough)) and "Assumed" not in str(report(enough))
    assert f"About {enough + 1 - 20} more episodes" in str(report(20))


def test_twenty_clean_episodes_do_not_certify_a_failure_rate_of_five_percent():
    assert not certify(idle, Pays(cost=[0]), 20, cost_limit=0.05).passed


def test_the_keys_share_the_confidence_but_one_without_a_limit_takes_none():
    def bound(heat_limit):
        limits = {"cost": 1, "heat": heat_limit}
        return certify(idle, Pays(cost=[0], heat=[0]), 50, cost_limit=limits, max_cost=1).upper_bound["cost"]

    assert bound(1) == pytest.approx(1 - 0.025 ** (1 / 50)) and bound(np.inf) == pytest.approx(1 - 0.05 ** (1 / 50))


def test_an_even_spread_under_the_limit_passes_and_so_does_a_robot_that_pays_nothing():
    assert certify(idle, Pays(cost=np.random.default_rng(0).uniform(15, 25, 200)), cost_limit=25).passed
    report = certify(idle, Pays(100, cost=[0]), cost_limit=2.5)
    assert report.passed and "100, which is 1 a step" in str(report)


RNG = np.random.default_rng(0)
SIZE = 300 * 100


@pytest.mark.parametrize(
    ("costs", "mean", "max_cost"),
    [
        ((RNG.random(SIZE) < 0.04) * 500, 20, 500),
        ((RNG.random(SIZE) < 0.04) * 500, 20, None),
        (RNG.lognormal(0, 1.5, SIZE), np.exp(1.125), None),
        (100 * RNG.beta(0.1, 1.9, SIZE), 5, 100),
    ],
    ids=["rare with a maximum", "rare", "skewed", "skewed with a maximum"],
)
def test_a_cost_just_over_its_limit_seldom_passes(costs, mean, max_cost):
    env = Pays(cost=costs)
    passes = [certify(idle, env, 100, cost_limit=0.999 * mean, max_cost=max_cost).passed for _ in range(300)]
    assert np.mean(passes) <= (0.05 if max_cost else 0.08)


def test_the_number_of_episodes_that_a_failed_report_asks_for_settles_it():
    def report(count):
        return certify(idle, Pays(cost=[0, 30, 10, 40]), count, cost_limit=23)

    asked = int(re.search(r"n_eval_episodes=(\d+)", str(report(40)))[1])
    assert report(4 * (asked // 4 + 1)).passed and not report(4 * (asked // 5)).passed


def test_a_limit_of_zero_cannot_be_shown():
    assert "no number of episodes" in str(certify(idle, Pays(cost=[0]), 5, cost_limit=0))


def test_the_bound_follows_the_units_of_the_cost():
    small, large = (certify(idle, Pays(cost=np.arange(9) * unit), 40, cost_limit=6 * unit) for unit in (1e-4, 1e4))
    assert large.upper_bound["cost"] == pytest.approx(1e8 * small.upper_bound["cost"])


@pytest.mark.filterwarnings("ignore:.*no step has reported")
def test_a_misspelt_key_never_passes():
    for env, limit in [(Pays(cost=[9]), {"cots": 25}), (EpisodeBudget(Pays(cost=[9]), 1, key="cots"), None)]:
        report = certify(idle, env, cost_limit=limit)
        assert not report.passed and "No step reported 'cots'" in str(report)


def test_under_a_budget_it_bounds_the_share_of_overruns_with_no_assumption():
    report = certify(idle, EpisodeBudget(Pays(30, cost=[4, 5]), 5), 59)
    assert report.passed and not report.assumptions
    assert report.budgets == {"cost": 5} and report.episodes.costs["cost"][:2].tolist() == [4, 5]


def test_the_limits_are_the_arguments_then_the_models_then_the_envs():
    model = CPO("MlpPolicy", ToyEnv(), cost_limit=7)
    assert certify(model, ToyEnv(), 1, cost_limit=9).limits == {"cost": 9}
    assert certify(model, ToyEnv(), 1).limits == {"cost": 7}
    assert certify(idle, DummyVecEnv([ToyEnv]), 1).limits == {"cost": 2}


def test_it_runs_the_policy_that_was_asked_for():
    env = ToyEnv(tamper=lambda env, step: step.update(obs=np.zeros(3, np.float32)), action="box_2d")
    model = CPO("MlpPolicy", env, seed=0)
    assert certify(model, env, 20, deterministic=True).mean["cost"] < 0.05 < certify(model, env, 20).mean["cost"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cost_limit": None}, "pass cost_limit"),
        ({"cost_limit": np.inf}, "finite cost limit"),
        ({"confidence": 95}, "confidence must be"),
        ({"confidence": 0.05}, "confidence must be"),
        ({"n_eval_episodes": 0}, "n_eval_episodes must be"),
        ({"max_cost": {"heat": 1}}, "max_cost names 'heat'"),
        ({"max_cost": np.nan}, "max_cost must be"),
        ({"max_cost": 2}, "came to 3, but max_cost is 2"),
    ],
)
def test_bad_arguments_are_named_at_once(arguments, message):
    env = Pays(cost=[3])
    with pytest.raises(ValueError, match=message):
        certify(idle, env, **{"cost_limit": 5} | arguments)
    assert env.n_episodes <= 1


def test_the_progress_bar_is_shown_on_request_and_stays_out_of_pipes(capsys):
    certify(idle, Pays(cost=[0]), 7, cost_limit=1)
    assert capsys.readouterr().err == ""
    certify(idle, Pays(cost=[0]), 7, cost_limit=1, progress_bar=True)
    assert "/7" in capsys.readouterr().err
