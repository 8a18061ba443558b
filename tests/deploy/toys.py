"""Envs and tools that the tests of acting, certifying and exporting share."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.vec_env import VecEnv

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


class Draws(VecEnv):
    """Many one-step episodes at once, as another library's vectorised simulator would run them.

    Each `draw(rng, n)` gives a key's costs. Action 1 earns minus the first key's cost, and action 0 earns `-base`.
    """

    def __init__(self, base=0.0, **draws):
        self.draws, self.base, self.rng = draws, base, np.random.default_rng(0)
        super().__init__(100, gym.spaces.Discrete(1), gym.spaces.Discrete(2))

    def reset(self):
        return np.zeros(self.num_envs, int)

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        costs = np.array([draw(self.rng, self.num_envs) for draw in self.draws.values()], float)
        infos = [dict(zip(self.draws, row, strict=True)) for row in costs.T.tolist()]
        return self.reset(), -np.where(self.actions, costs[0], self.base), np.ones(self.num_envs, bool), infos

    def get_attr(self, name, indices=None):
        return [{"metadata": {}, "render_mode": None}[name]] * self.num_envs

    def env_is_wrapped(self, wrapper_class, indices=None):
        return [False] * self.num_envs

    close = set_attr = env_method = None


class Always:
    def __init__(self, action):
        self.action = action

    def predict(self, obs, **options):
        return np.full(len(obs), self.action), None


def idle(obs):
    return 0


class Records(gym.Wrapper):
    """Keeps each observation with the action that answered it."""

    def __init__(self, env):
        super().__init__(env)
        self.observations, self.actions, self.masks = [], [], []

    def step(self, action):
        self.observations.append(self.unwrapped.obs)
        self.actions.append(np.array(action))
        if hasattr(self.unwrapped, "action_masks"):
            self.masks.append(self.unwrapped.action_masks())
        return self.env.step(action)


class Masked(ToyEnv):
    """Allows one action at a time, and charges 1 for any other."""

    def action_masks(self):
        return np.arange(3) == self.age % 3

    def step(self, action):
        cost = float(not self.action_masks()[action])
        return *super().step(action)[:4], {"cost": cost}


def shaken(model):
    """A new policy does nearly the same everywhere, so a wrong copy of it could agree with it."""
    generator = th.Generator().manual_seed(0)
    for weight in model.policy.parameters():
        if weight.dim() > 1 and weight.shape[-2:-1] != (1,):
            inputs = weight[0].numel() if weight.dim() != 3 else weight.shape[1]
            weight.data += th.randn(weight.shape, generator=generator) * 2 / max(inputs, 8) ** 0.5
    return model


def session(path):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    onnxruntime.set_seed(0)
    return onnxruntime.InferenceSession(path, options)
