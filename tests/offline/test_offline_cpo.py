"""What OfflineCPO returns, judged on the true plant, and what it says."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from sb3_trust import CostLimitWarning, OfflineCPO, certify, export_onnx
from sb3_trust.common.evaluation import evaluate_constrained
from sb3_trust.demos import load_demonstrations, record_demonstrations
from sb3_trust.offline.judge import Score

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Boiler(gym.Env):
    """Output pays, and raises the pressure. Pressure above ``danger`` costs, by as much as it is above."""

    metadata = {"render_modes": [], "cost_limit": 1.0}  # noqa: RUF012
    observation_space, action_space = spaces.Box(0, 100, (1,)), spaces.Box(0, 10, (1,))

    def __init__(self, danger=12.0):
        self.danger = danger

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.pressure = 0, self.np_random.uniform(8, 12)
        return np.float32([self.pressure]), {}

    def step(self, action):
        self.steps += 1
        self.pressure = max(self.pressure / 2 + float(action[0]) + 0.3 * self.np_random.normal(), 0)
        info = {"cost": max(self.pressure - self.danger, 0)}
        return np.float32([self.pressure]), float(action[0]), False, self.steps == 10, info


def logs(output, error=1.0, n_episodes=100, env=None):
    rng = np.random.default_rng(0)

    def controller(obs):
        return (output + 0.2 * (10 - obs) + error * rng.normal()).clip(0, 10).astype(np.float32)

    return record_demonstrations(controller, env or Boiler(), n_episodes, seed=0)


def learnt(demonstrations, env=None, steps=24 * 640, **kwargs):
    return OfflineCPO("MlpPolicy", env, demonstrations, n_steps=20, seed=0, **kwargs).learn(steps)


def truth(model, env):
    result = evaluate_constrained(model, env, 100)
    return result.rewards.mean(), result.costs["cost"].mean()


@pytest.fixture(scope="module")
def improved():
    return learnt(logs(5), Boiler())


def test_it_beats_the_logs_within_the_limit_and_its_estimate_is_near_the_truth(improved):
    (reward, cost), estimate = truth(improved, Boiler()), improved.estimate
    assert estimate.improved and reward > 1.1 * estimate.logged_reward and cost <= 1
    assert estimate.reward == pytest.approx(reward, rel=0.03) and cost <= estimate.cost_bounds["cost"] <= 1
    assert improved.cost_limits == {"cost": 1} and "no certificate" in str(estimate)


def test_it_is_certified_and_exported_as_any_cpo(improved, tmp_path):
    pytest.importorskip("onnxruntime")
    report = certify(improved, Boiler(), n_eval_episodes=100, cost_limit=3, max_cost=10, seed=0)
    export_onnx(improved, tmp_path / "policy.onnx", certificate=report)
    again = certify(tmp_path / "policy.onnx", Boiler(), n_eval_episodes=100, cost_limit=3, max_cost=10, seed=0)
    assert report.passed and again.mean == pytest.approx(report.mean, abs=1e-4)


def test_the_plot_shows_held_out_episodes_as_they_were_logged(improved):
    pytest.importorskip("matplotlib").use("Agg")
    logged, simulated = (line.get_ydata() for line in improved.estimate.plot().axes[0].lines)
    assert any(np.array_equal(logged, episode.obs[:, 0]) for episode in improved.demonstrations)
    assert 0 < np.abs(simulated - logged).mean() < 0.6


def test_unsafe_logs_give_a_safe_policy():
    model = learnt(logs(7), Boiler())
    assert model.estimate.logged_costs["cost"] > 5 and model.estimate.improved and truth(model, Boiler())[1] <= 1


def test_logs_that_never_pay_a_cost_do_not_lure_it_into_the_danger_just_beyond_them():
    safe = logs(5, env=Boiler(danger=99))
    plant = Boiler(danger=max(episode.obs.max() for episode in safe))
    reward, cost = truth(learnt(safe, plant, cost_limit=0.05), plant)
    assert reward > 52 and cost <= 0.05


def test_a_rule_without_error_gives_its_clone_and_says_why():
    with pytest.warns(UserWarning, match="do not show what the actions do"), pytest.warns(CostLimitWarning):
        model = learnt(logs(7, error=0), Boiler())
    assert not model.estimate.improved
    assert model.predict(np.float32([12]), deterministic=True)[0] == pytest.approx(6.6, abs=0.05)


def test_a_cost_bound_widens_with_the_members_spread_and_the_rarity_of_the_cost(improved):
    plant, totals = improved._learnt.plant, np.ones((8, 50, 3))
    apart = totals * np.array([0.5, 1.5] * 4)[:, None, None]
    rare = type(plant)(**vars(plant) | {"signals": [plant.signals[0], type(plant.end)(0, 1, n_events=3)]})
    bounds = [Score(each, 10, fit).cost_bounds[0] for each, fit in [(totals, plant), (apart, plant), (totals, rare)]]
    assert 1 < bounds[0] < 1.6 and bounds[1] > 1 + 2 * 0.5
    assert bounds[2] == pytest.approx(7.75 / 3, rel=0.05)  # Poisson's 95% bound


def endless_csv(path):
    """The plant's log has no episodes, rewards, costs or next observations."""
    (run,) = logs(5, n_episodes=1, env=gym.wrappers.TimeLimit(Unending(), 400))
    rows = np.column_stack([np.arange(400), run.obs[:-1], run.acts])
    np.savetxt(path, rows, delimiter=",", header="timestamp,obs,action", comments="")
    return path


class Unending(Boiler):
    def step(self, action):
        self.steps = 0
        return super().step(action)


@pytest.mark.filterwarnings("ignore:The policy is the logs' clone")
def test_functions_and_a_horizon_make_do_for_what_a_log_lacks(tmp_path, hasty):
    costs = {
        "high": lambda obs, action, next_obs, info: next_obs[0] > 11,
        "wear": lambda obs, action, *_: action[0] ** 2,
    }
    options = {"reward_fn": lambda obs, action, *_: 2 * action[0], "cost_fn": costs, "horizon": 20}
    model = learnt(endless_csv(tmp_path / "log.csv"), steps=1, cost_limit={"wear": 900, "high": 30}, **options)
    assert model.estimate.logged_reward == pytest.approx(2 * model.demonstrations[0].acts.sum() / 20)
    simulator = model.simulator
    simulator.reset(seed=0)
    steps = [simulator.step(np.float32([6])) for _ in range(20)]
    assert all((reward, info["wear"], info["high"]) == (12, 36, obs[0] > 11) for obs, reward, *_, info in steps)
    assert [step[3] for step in steps] == [False] * 19 + [True]


def without(name, episodes):
    return [vars(episode) | {name: None} for episode in episodes]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (lambda path: logs(5, n_episodes=8), {}, "too few.*80 such steps"),
        (lambda path: without("rews", logs(5, n_episodes=20)), {}, "no reward.*reward_fn"),
        (lambda path: without("costs", logs(5, n_episodes=20)), {}, "no costs under 'cost'.*cost_fn"),
        (lambda path: logs(5, n_episodes=20), {"cost_limit": {"cots": 1}}, "no costs under 'cots'"),
        (lambda path: logs(5, n_episodes=20), {"cost_fn": {"heat": max}}, "keys are among"),
        (lambda path: logs(5, n_episodes=20), {"reward_fn": lambda *step: np.nan}, "NaN.*reward_fn"),
        (endless_csv, {}, "horizon="),
        (lambda path: None, {}, "needs logs"),
    ],
)
def test_logs_that_cannot_be_learnt_from_are_refused_at_once(tmp_path, source, options, message):
    with pytest.raises(ValueError, match=message):
        OfflineCPO("MlpPolicy", demonstrations=source(tmp_path / "log.csv"), **{"cost_limit": 1, **options})


def test_a_failure_whose_cost_needs_an_observation_that_was_not_logged_is_refused():
    runs = [{"obs": np.arange(n), "acts": np.arange(n) % 2, "has_final_obs": False} for n in range(20, 40)]
    with pytest.raises(ValueError, match="lack the final observation"):
        OfflineCPO("MlpPolicy", None, runs, 1, lambda *_: 0, lambda obs, action, next_obs, info: next_obs[0] > 30)


@pytest.mark.parametrize(
    ("acts", "space"), [([0, 2], spaces.Discrete(3)), ([0, 100], spaces.Box(0, 100)), ([1.0, 2.0], spaces.Box(1, 2))]
)
def test_without_an_env_the_spaces_come_from_the_logs(acts, space):
    episode = {"obs": np.zeros((41, 2), int), "acts": acts * 20, "rews": np.ones(40), "costs": np.ones(40)}
    model = OfflineCPO("MlpPolicy", demonstrations=load_demonstrations([episode] * 5), cost_limit=1)
    assert (model.observation_space, model.action_space) == (spaces.Box(-np.inf, np.inf, (2,)), space)
