"""Critics learn alike whatever the size of the returns."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_trust import CPO, TRPO
from tests.contract.toys import ToyEnv


class Paid(gym.Env):
    """One step, whose reward and cost are known functions of the observation."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, size):
        self.size = size

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.obs, {}

    def step(self, action):
        x = float(self.obs[0])
        return self.obs, self.size * (1 + x), True, False, {"cost": (1 - x) / self.size}


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("size", [1e-2, 1.0, 1e3])
def test_the_critics_predict_returns_of_any_size_in_their_own_unit(size, fast_path):
    model = CPO("MlpPolicy", Paid(size), n_steps=128, batch_size=32, cost_limit=1e9, fast_path=fast_path, seed=0)
    obs = th.tensor([[-0.5], [0.5]], device=model.learn(1024).device)
    assert model.policy.predict_values(obs).flatten().tolist() == pytest.approx(
        [0.5 * size, 1.5 * size], abs=0.15 * size
    )
    assert model.cost_critics(obs).flatten().tolist() == pytest.approx([1.5 / size, 0.5 / size], abs=0.15 / size)


def test_a_critic_that_is_not_trained_keeps_its_weights_exactly():
    model = TRPO("MlpPolicy", ToyEnv(), n_steps=32, n_critic_updates=0, seed=0)
    before = model.policy.value_net.weight.clone()
    assert model.learn(64).policy.value_net.weight.equal(before)


def test_a_policy_with_its_own_value_formula_is_fitted_as_it_is():
    class Shifted(ActorCriticPolicy):
        def predict_values(self, obs):
            return super().predict_values(obs) + 1000

    model = TRPO(Shifted, Paid(1000.0), n_steps=256, batch_size=32, seed=0).learn(512)
    assert model.policy.predict_values(th.zeros(1, 1, device=model.device)).item() == pytest.approx(1000, rel=0.02)
