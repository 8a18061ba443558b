import json
import re
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_trust import CPO, PPOLagrangian, certify
from sb3_trust.envs import CostFunction, EpisodeBudget, InventoryEnv
from tests.contract.toys import ToyEnv
from tests.core.test_last_step import Reuses, in_processes
from tests.deploy.toys import Pays, idle


def test_the_report_has_each_keys_figures_and_prints_them():
    report = certify(
        idle, Pays(cost=[0, 1, 2, 5], heat=[7]), 100, cost_limit={"cost": 3, "heat": 6}, max_cost={"cost": 9}
    )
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


def test_twenty_clean_episodes_do_not_certify_a_failure_rate_of_five_percent():
    assert not certify(idle, Pays(cost=[0]), 20, cost_limit=0.05).passed


@pytest.mark.parametrize("heat_limit", [1, np.inf])
def test_the_keys_share_the_confidence_even_one_without_a_limit(heat_limit):
    report = certify(idle, Pays(cost=[0], heat=[0]), 50, cost_limit={"cost": 1, "heat": heat_limit}, max_cost=1)
    assert report.upper_bound == pytest.approx(dict.fromkeys(["cost", "heat"], 1 - 0.025 ** (1 / 50)))


def test_an_even_spread_under_the_limit_passes_and_so_does_a_robot_that_pays_nothing():
    assert certify(idle, Pays(cost=np.random.default_rng(0).uniform(15, 25, 200)), cost_limit=25).passed
    report = certify(idle, Pays(20, cost=[0]), cost_limit=2.5)
    assert report.passed and "no episode costs more than 50" in str(report)


def test_it_stops_as_soon_as_the_answer_is_clear_or_cannot_become_so():
    def count(costs, limit, **options):
        report = certify(idle, env := Pays(cost=costs), cost_limit=limit, **options)
        assert env.n_episodes == report.n_episodes
        return report.passed, report.n_episodes

    assert count([0], 0.5, max_cost=1) == (True, 20) and count([0], 0.5) == (True, 625)
    assert count([0, 9], 1) == count([0], 1e-4, max_cost=1) == (False, 20)
    assert count([0, 1], 0.501, max_cost=1, max_episodes=300) == (False, 300)


def test_a_second_try_is_told_to_be_stricter_and_is_given_enough_episodes():
    def report(count, confidence=0.95):
        return certify(idle, Pays(cost=[0, 30, 10, 40]), count, confidence, cost_limit=23)

    asked = re.search(r"adds to the chance.*n_eval_episodes=(\d+), confidence=0.99\.", str(report(40)))
    assert report(4 * (int(asked[1]) // 4 + 1), 0.99).passed and not report(3 * (int(asked[1]) // 4), 0.99).passed


@pytest.mark.parametrize(("costs", "limit"), [([-1], 0), ([-5], -2), ([-9, 3], 1e-3)])
def test_signed_costs_and_limits_need_max_cost(costs, limit):
    report = certify(idle, Pays(cost=costs), cost_limit=limit)
    assert not report.passed and "Pass max_cost" in report.reasons["cost"]
    assert certify(idle, Pays(cost=costs), cost_limit=limit, max_cost=20).passed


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


def test_the_envs_own_terms_are_heeded():
    model = CPO("MlpPolicy", EpisodeBudget(ToyEnv(), 9, risk=0.05))
    assert certify(model, EpisodeBudget(ToyEnv(), 9, risk=0.001), 1).limits == {"overrun": 0.001}
    assert "env declares a limit of 2" in str(certify(CPO("MlpPolicy", ToyEnv(), cost_limit=7), ToyEnv(), 1))
    assert not certify(InventoryEnv.rule, InventoryEnv(), 2).assumptions
    assert certify(InventoryEnv.rule, CostFunction(InventoryEnv(), lambda *step: 9), 2).assumptions


@pytest.mark.parametrize("env", ["sb3_trust/Heating-v0", "CartPole-v1", "sb3_trust/PointCircle-v0"])
def test_an_env_with_other_spaces_is_refused(env):
    with pytest.raises(ValueError, match="space is"):
        certify(CPO("MlpPolicy", InventoryEnv()), env)


def test_envs_that_never_report_the_cost_do_not_dilute_it_but_a_rare_cost_may_be_left_out():
    envs = [lambda: Pays(cost=[2]), *[lambda: Pays(Cost=[2])] * 3]
    report = certify(idle, DummyVecEnv(envs), cost_limit=1, max_cost=2)
    assert not report.passed and "No step of env 1 reported 'cost'" in str(report)

    def rarely(env, step):
        step["info"] = {"cost": 1} if env.np_random.random() < 0.02 else {}

    assert certify(idle, DummyVecEnv([lambda: ToyEnv(length=1, tamper=rarely)] * 30), cost_limit=0.2, seed=0).passed


def uneven():
    def tamper(env, step):
        step.update(terminated=env.np_random.random() < 0.3, info={"cost": step["obs"][0] ** 2})

    return ToyEnv(action="box", tamper=tamper)


@pytest.mark.parametrize("is_model", [False, True])
def test_the_report_does_not_depend_on_the_number_or_kind_of_envs(is_model):
    policy = CPO("MlpPolicy", uneven(), seed=0) if is_model else lambda obs: obs[:2]
    envs = [uneven(), DummyVecEnv([uneven] * 7), in_processes(uneven, 2)]
    first, *others = (certify(policy, env, 30, cost_limit=2, seed=4).episodes for env in envs)
    envs[-1].close()
    assert len(set(first.lengths)) > 2
    for other in others:
        assert np.array_equal(first.lengths, other.lengths) and np.array_equal(first.costs["cost"], other.costs["cost"])
        np.testing.assert_allclose(first.rewards, other.rewards, atol=1e-5)


def test_the_last_steps_cost_counts_in_another_process():
    env = in_processes(Reuses, 1)
    assert certify(idle, env, cost_limit=0.05, max_cost=1).mean == {"cost": 1}
    env.close()


def test_the_same_seed_gives_the_same_report_and_no_generator_moves():
    model = CPO("MlpPolicy", ToyEnv(action="box"), fast_path=False)

    def report(seed):
        return certify(model, ToyEnv(action="box"), 5, deterministic=False, seed=seed)

    unseeded = report(None)
    before = np.random.get_state()[1].copy(), np.random.get_state()[2], th.get_rng_state().numpy()
    assert report(unseeded.seed) == unseeded != report(1)
    np.testing.assert_equal((*np.random.get_state()[1:3], th.get_rng_state().numpy()), before)


class Drifts(gym.Env):
    """An episode of 10 to 29 steps costs its final distance from the start."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.left = 0.0, int(self.np_random.integers(10, 30))
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.x, self.left = self.x + float(action[0]), self.left - 1
        return np.ones(1, np.float32), 0.0, self.left == 0, False, {"cost": abs(self.x) * (self.left == 0)}


def test_gsde_holds_each_envs_noise_for_its_whole_episode():
    model = PPOLagrangian("MlpPolicy", Drifts(), use_sde=True, cost_limit=9, seed=0)
    one, many = (certify(model, DummyVecEnv([Drifts] * n), 64, deterministic=False, seed=0) for n in (1, 16))
    # Noise that is drawn anew whenever any episode ends would cancel out, to a mean of about 5.
    assert one.mean["cost"] > 7.5 and many.mean["cost"] == pytest.approx(one.mean["cost"], abs=3)


class OwnWeather(gym.Env):
    """It ignores the seed of `reset`."""

    observation_space = action_space = gym.spaces.Box(0, 1, (1,))

    def __init__(self, seed, reseeds=False):
        self.seed, self.reseeds, self.rng = seed, reseeds, np.random.default_rng(seed)

    def reset(self, *, seed=None, options=None):
        self.wind = (np.random.default_rng(self.seed) if self.reseeds else self.rng).random(1, np.float32)
        return self.wind, {}

    def step(self, action):
        return self.wind, float(action[0]), True, False, {"cost": float(self.wind[0] > 0.9)}


@pytest.mark.parametrize("deterministic", [False, True])
def test_envs_that_replay_each_other_count_once(deterministic):
    def report(*seeds):
        envs = DummyVecEnv([lambda seed=seed: OwnWeather(seed) for seed in seeds])
        return certify(model, envs, 200, deterministic=deterministic, max_cost=1)

    model = CPO("MlpPolicy", OwnWeather(0), cost_limit=0.09)
    assert np.array_equal(report(3, 3, 3, 3).episodes.costs["cost"], report(3).episodes.costs["cost"])
    assert "envs [2] ignore the seed" in str(report(1, 2, 1)) and "ignore" not in str(report(1, 2, 3))


def test_the_verdict_says_if_all_episodes_were_one_scenario():
    model = CPO("MlpPolicy", OwnWeather(0), cost_limit=0.5)
    assert re.search("^PASSED.*one scenario", str(certify(model, OwnWeather(0, reseeds=True), 99)), re.MULTILINE)
    assert "one scenario" in str(certify(model, OwnWeather(0, reseeds=True), 99, deterministic=False))
    assert "scenario" not in str(certify(model, OwnWeather(0), 99))


class Integrates:
    """It has no reset(), and its first action is the same whatever it remembers."""

    integral, calls = 0.0, 0

    def __call__(self, obs):
        self.integral, self.calls = self.integral + 1, self.calls + 1
        return int(self.calls % 3 != 1 and self.integral > 3)


def integrating_function():
    memory = {"sum": [0.0]}

    def act(obs):
        memory["sum"][0] += 1
        return int(memory["sum"][0] > 3)

    return act


@pytest.mark.parametrize(("make", "name"), [(Integrates, "integral"), (integrating_function, "memory")])
def test_a_controller_whose_memory_cannot_be_reset_neither_passes_nor_is_beaten(make, name):
    env, options = Pays(3, cost=[0]), {"cost_limit": 1, "max_cost": 2}
    env.action_space = gym.spaces.Discrete(2)
    report = certify(make(), env, 20, **options)
    assert not report.passed and f"no reset() method, so it carried its {name!r}" in str(report)
    with pytest.warns(UserWarning, match="The baseline has no reset"):
        report = certify(idle, env, 20, baseline=make(), **options)
    assert report.passed and report.gain_lower_bound == -np.inf


def test_a_controller_is_reset_through_a_partial_of_its_method():
    class Timer:
        def reset(self):
            self.time = 0

        def act(self, obs, dt):
            self.time += dt
            return 0

    timer = Timer()
    assert certify(partial(timer.act, dt=2), Pays(3, cost=[0]), 20, cost_limit=1, max_cost=2).passed
    assert timer.time == 6


def test_a_controller_that_only_keeps_a_record_passes():
    seen = []
    assert certify(lambda obs: seen.append(obs) or 0, Pays(3, cost=[0]), 20, cost_limit=1, max_cost=2).passed


def test_a_baseline_runs_on_the_same_seeds_and_on_raw_observations():
    def noisy(env, step):
        step.update(reward=100 * env.np_random.normal() + float(env.taken[0]), info={"cost": abs(env.taken[0])})

    class Earns(ToyEnv):
        def step(self, action):
            self.taken = action
            return super().step(action)

    def baseline(obs):
        seen.append(obs)
        return [-0.5, 0]

    seen, env = [], VecNormalize(DummyVecEnv([lambda: Earns(gym.spaces.Box(50, 60, (3,)), "box", 2, tamper=noisy)] * 3))
    env.reset()
    report = certify(lambda obs: [0.25, 0], env, 100, cost_limit=9, baseline=baseline)
    assert report.episodes.rewards.std() > 100 and report.gain == pytest.approx(1.5, abs=1e-3) and np.min(seen) >= 50
    assert 1.2 < report.gain_lower_bound < 1.5 and report.baseline.costs["cost"].tolist() == [1] * 100
    assert re.search(r"baseline\ncost +9 +0.5 .* 1\nPASSED.*beats it: the gain.* is 1.5", str(report), re.DOTALL)


def test_a_report_is_saved_as_strict_json(tmp_path):
    report = certify(idle, Pays(3, cost=[1, 2], heat=[0]), 4, cost_limit={"cost": 9, "heat": np.inf}, baseline=idle)
    report.save(tmp_path / "report")
    saved = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert (saved["passed"], saved["mean"]["cost"], float(saved["limits"]["heat"])) == (False, 1.5, np.inf)
    assert saved["episodes"]["lengths"] == [3] * 4 and saved["gain"] == 0 and "length 3" in saved["text"]


def test_it_runs_the_policy_that_was_asked_for():
    env = ToyEnv(tamper=lambda env, step: step.update(obs=np.zeros(3, np.float32)), action="box_2d")
    model = CPO("MlpPolicy", env, seed=0)
    assert certify(model, env, 20).mean["cost"] < 0.05 < certify(model, env, 20, deterministic=False).mean["cost"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cost_limit": None}, "pass cost_limit"),
        ({"cost_limit": np.inf}, "finite cost limit"),
        ({"confidence": 95}, "confidence must be"),
        ({"confidence": 0.05}, "confidence must be"),
        ({"n_eval_episodes": 0}, "n_eval_episodes must be"),
        ({"max_episodes": 0}, "max_episodes must be"),
        ({"seed": -1}, "seed must be"),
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
    assert "Certifying" in capsys.readouterr().err
