"""Envs for the zoo's tests, which reach other processes through ``--gym-packages tests.zoo.envs``."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

CHOICE, MASKED, STAGED = "ZooChoice-v0", "ZooMasked-v0", "ZooStaged-v0"
MASKED_BY_INFO, ENDLESS, DOTTED = "ZooMaskedByInfo-v0", "ZooEndless-v0", "zoo/Choice0.5kg-v0"
LENGTH = 8


class Choice(gym.Env):
    """Action 1 pays ``payoff`` and, under the key ``cost_key``, costs 1. So return = payoff * cost in every episode."""

    observation_space = gym.spaces.Box(-10, 10, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, payoff=1.0, cost_key="cost", render_mode=None):
        self.payoff, self.cost_key = payoff, cost_key

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        info = {self.cost_key: float(action)} if self.cost_key else {}
        return self._observe(), self.payoff * float(action), False, False, info

    def _observe(self):
        return self.np_random.uniform(0, 1, 1).astype(np.float32)


class Masked(Choice):
    """Allows one action at a time, and raises on the other."""

    def action_masks(self):
        return np.arange(2) == self.allowed

    def step(self, action):
        assert action == self.allowed
        return super().step(action)

    def _observe(self):
        self.allowed = self.np_random.integers(2)
        return super()._observe()


class MaskedByInfo(Choice):
    """The same, with the mask in each ``info``."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], self._new_mask()

    def step(self, action):
        assert action == self.allowed
        *result, info = super().step(action)
        return *result, info | self._new_mask()

    def _new_mask(self):
        self.allowed = self.np_random.integers(2)
        return {"action_mask": (np.arange(2) == self.allowed).astype(np.int8)}


class Staged(Choice):
    """Notes each seeded start in a folder, whose files then make that seed's run wait, raise or crash."""

    def __init__(self, stage):
        super().__init__()
        self.stage = Path(stage)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            (self.stage / f"start-{seed}-{os.getpid()}-{time.time_ns()}").touch()
            while (self.stage / f"hold-{seed}").exists():
                time.sleep(0.05)
            if (self.stage / f"raise-{seed}").exists():
                raise RuntimeError("the simulator broke")
            if (crash := self.stage / f"crash-{seed}").exists():
                crash.unlink()
                os._exit(9)
        return super().reset(seed=seed)


class RewardAsHazard(gym.Wrapper):
    """Reports the reward as a cost too, but only from its third episode on, and only where it is not 0."""

    steps = 0

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.steps += 1
        if reward and self.steps > 2 * LENGTH:
            info["hazard"] = reward
        return observation, reward, terminated, truncated, info


gym.register(ENDLESS, Choice)
gym.register(DOTTED, Choice, max_episode_steps=LENGTH)


def action_taken(obs, action, next_obs, info):
    return float(action)


def always_one(_):
    return 1


gym.register(MASKED_BY_INFO, MaskedByInfo, max_episode_steps=LENGTH)
gym.register(CHOICE, Choice, max_episode_steps=LENGTH)
gym.register(STAGED, Staged, max_episode_steps=LENGTH)
gym.register(MASKED, Masked, max_episode_steps=LENGTH)
