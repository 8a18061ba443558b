"""On an env with a controller of its own, a learner starts as that controller, and ends no worse."""

import gymnasium as gym
import numpy as np
import pytest

from sb3_trust import CPO, SAC, TRPO, PPOLagrangian, SACLagrangian
from tests.contract.toys import stop_after

OBSERVATIONS = np.linspace(-1, 1, 50, dtype=np.float32)[:, None]
ON_POLICY, OFF_POLICY = {"n_steps": 100}, {"learning_starts": 100, "batch_size": 32, "buffer_size": 3000}
SETTINGS = {TRPO: ON_POLICY, CPO: ON_POLICY, PPOLagrangian: ON_POLICY | {"batch_size": 100}}


class Trim(gym.Env):
    """The controller's own action is 0, and the best one is `best`. The cost is the action's excess over 0.7."""

    metadata = {"controller_action": np.zeros(1, np.float32), "cost_limit": 0.2}  # noqa: RUF012
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, best):
        self.best, self.actions = best, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), {}

    def step(self, action):
        self.actions.append(trim := float(action[0]))
        return self.reset()[0], -abs(trim - self.best), len(self.actions) % 5 == 0, False, {"cost": max(trim - 0.7, 0)}


def learner(algorithm, best):
    return algorithm("MlpPolicy", env := Trim(best), seed=0, device="cpu", **SETTINGS.get(algorithm, OFF_POLICY)), env


@pytest.mark.parametrize("algorithm", [TRPO, CPO, PPOLagrangian, SACLagrangian])
def test_it_starts_as_the_controller_explores_gently_and_improves_on_it(algorithm):
    model, env = learner(algorithm, best=0.4)
    assert not model.predict(OBSERVATIONS, deterministic=True)[0].any()
    model.learn(2000)
    assert not any(env.actions[:100]) and 0.1 < np.std(env.actions[200:300]) < 0.3
    assert np.abs(model.predict(OBSERVATIONS, deterministic=True)[0] - 0.4).mean() < 0.2


@pytest.mark.parametrize("algorithm", [CPO, SAC])
def test_where_nothing_beats_the_controller_the_model_acts_as_it_says_so_and_can_train_on(algorithm, tmp_path):
    model, _ = learner(algorithm, best=0.0)
    with pytest.warns(UserWarning, match="now acts as the controller"):
        model.learn(1600).save(tmp_path / "model")
    model = algorithm.load(tmp_path / "model", env := Trim(best=0.4))
    assert not model.predict(OBSERVATIONS, deterministic=True)[0].any()
    assert np.abs(model.predict(OBSERVATIONS)[0]).max() < 1e-4
    model.learn(1600, stop_after(400), reset_num_timesteps=False)
    assert np.std(env.actions[200:300]) > 0.1


def test_beside_a_controller_the_margin_is_whole_from_the_start():
    model, _ = learner(CPO, best=0.4)
    assert model.learn(100_000, stop_after(150)).constraints.aims < 0.95 * 0.2


def test_a_call_too_short_for_a_comparison_keeps_what_it_has_learnt_and_says_so():
    model, _ = learner(CPO, best=0.4)
    with pytest.warns(UserWarning, match="too few episodes to compare the learnt policy with the controller"):
        model.learn(300)
    assert model.predict(OBSERVATIONS, deterministic=True)[0].mean() > 0.02
