"""Small envs for the soft Q-learners."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Bandit(gym.Env):
    """One state. Each action has a fixed reward, and the episode ends after `length` steps."""

    observation_space = spaces.Discrete(1)

    def __init__(self, rewards, length=1):
        self.rewards, self.length = rewards, length
        self.action_space = spaces.Discrete(len(rewards))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return 0, {}

    def step(self, action):
        self.age += 1
        return 0, self.rewards[action], self.age >= self.length, False, {}


class BrightCorner(gym.Env):
    """One step: name the corner of a noisy, channel-last image that holds a bright square."""

    observation_space = spaces.Box(0, 255, (36, 36, 1), np.uint8)
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.corner = self.np_random.integers(4)
        self.image = self.np_random.integers(80, size=(36, 36, 1), dtype=np.uint8)
        top, left = 18 * np.array(divmod(self.corner, 2)) + self.np_random.integers(8, size=2)
        self.image[top : top + 10, left : left + 10] = 255
        return self.image, {}

    def step(self, action):
        return self.image, float(action == self.corner), True, False, {}
