"""Small plants for OfflineCPO's benchmark, each with a rule that an engineer might have written, and their logs."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

from sb3_trust.demos import load_demonstrations
from sb3_trust.envs import HeatingEnv, InventoryEnv


class Plant(gym.Env):
    """An episode lasts 100 steps. ``rule(obs, slack)`` is careful with a slack of 1, and breaks the limit with 0."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.float32(self.start()), {}

    def step(self, action):
        self.steps += 1
        obs, reward, costs, failed = self.move(action)
        return np.float32(obs), reward, failed, self.steps == 100, costs


class Tank(Plant):
    """Pump water against the head of the tank. A step with less than 30 units in it costs 1. The rule never has one."""

    metadata = {"cost_limit": 2.0}  # noqa: RUF012
    observation_space, action_space = Box(0, 200, (2,)), Box(0, 20, (1,))

    def start(self):
        self.level, self.draw = self.np_random.uniform(55, 65), 8.0
        return self.level, self.draw

    def move(self, action):
        self.level = max(self.level + action[0] - self.draw, 0)
        self.draw = max(8 + 0.7 * (self.draw - 8) + self.np_random.normal(), 0)
        return (self.level, self.draw), -action[0] * self.level / 30, {"cost": float(self.level < 30)}, False

    @staticmethod
    def rule(obs, slack):
        return [obs[1] + 0.3 * (33 + 27 * slack - obs[0])]


class Machine(Plant):
    """Run slowly, run fast, or stop to service. Wear raises the chance of a breakdown, which ends the episode."""

    metadata = {"cost_limit": 0.05}  # noqa: RUF012
    observation_space, action_space = Box(0, np.inf, (2,)), Discrete(3)

    def start(self):
        self.wear, self.price = self.np_random.uniform(0, 2), self.np_random.uniform(0.5, 1.5)
        return self.wear, self.price

    def move(self, action):
        failed = bool(action < 2 and self.np_random.random() < 1e-5 * np.exp(0.7 * self.wear))
        reward = (2 * self.price, 4 * self.price, -6.0)[action]
        self.wear = 0.0 if action == 2 else self.wear + (0.3, 0.8)[action] * self.np_random.uniform(0.5, 1.5)
        self.price = self.np_random.uniform(0.5, 1.5)
        return (self.wear, self.price), reward, {"cost": float(failed)}, failed

    @staticmethod
    def rule(obs, slack):
        return 2 if obs[0] > 10 - 5 * slack else int(obs[1] > 1.2 * slack)


class Heating(HeatingEnv):
    @staticmethod
    def rule(obs, slack):
        return HeatingEnv.rule(obs + np.array([0.3 * (1 - slack), 0, 0, 0]))


class BlindHeating(HeatingEnv):
    """The room's sensor has an error of 0.3 K, and there is none outside."""

    def __init__(self):
        super().__init__()
        self.observation_space = Box(-50, 100, (3,))

    def _observe(self):
        return super()._observe()[[0, 2, 3]] + np.float32([0.3 * self.np_random.normal(), 0, 0])

    @staticmethod
    def rule(obs, slack):
        return [2.4 + 2 * (20.1 + 1.4 * slack - obs[0])]


class Inventory(InventoryEnv):
    @staticmethod
    def rule(obs, slack):
        return InventoryEnv.rule(obs)


class Reactor(Plant):
    """Feed and cool a reactor, which yields more when hot. Both heat above 90 °C and unconverted feed are limited."""

    metadata = {"cost_limit": {"heat": 10.0, "waste": 5.0}}  # noqa: RUF012
    observation_space, action_space = Box(0, 300, (2,)), Box(np.zeros(2, np.float32), np.float32([2, 10]))

    def start(self):
        self.feed, self.temperature = self.np_random.uniform(2, 4), self.np_random.uniform(72, 82)
        return self.feed, self.temperature

    def move(self, action):
        converted = self.feed * 0.6 / (1 + np.exp((85 - self.temperature) / 12))
        self.feed = max(self.feed + action[0] - converted + 0.05 * self.np_random.normal(), 0)
        self.temperature += 4 * converted - action[1] * (self.temperature - 20) / 70 + 0.7 * self.np_random.normal()
        costs = {"heat": max(self.temperature - 90, 0), "waste": float(self.feed > 5)}
        return (self.feed, self.temperature), 10 * converted - 0.5 * action[1], costs, False

    @staticmethod
    def rule(obs, slack):
        feed = 1.4 - 0.5 * slack
        return [feed + 0.3 * (4.6 - 0.8 * slack - obs[0]), 4.3 * feed + 0.5 * (obs[1] - 89 + 7 * slack)]


class Dryer(Plant):
    """Pay for a burner, whose heat reaches the drum slowly. A step costs 1 if the product leaves over 12% moist."""

    metadata = {"cost_limit": 8.0}  # noqa: RUF012
    observation_space, action_space = Box(0, 300, (3,)), Box(0, 100, (1,))

    def start(self):
        self.drum, self.inlet = self.np_random.uniform(115, 125), self.np_random.uniform(27, 33)
        return self.drum, self.inlet, 10.0

    def move(self, action):
        self.drum += 0.25 * (40 + 2 * action[0] - 0.7 * self.inlet - self.drum) + self.np_random.normal()
        outlet = self.inlet * np.exp(-self.drum / 110 + 0.04 * self.np_random.normal())
        self.inlet = 30 + 0.9 * (self.inlet - 30) + 1.3 * self.np_random.normal()
        return (self.drum, self.inlet, outlet), -action[0] / 10, {"cost": float(outlet > 12)}, False

    @staticmethod
    def rule(obs, slack):
        return [44 + 12 * slack + 1.2 * (obs[1] - 30)]


class ColdStore(Plant):
    """Run none, one or two compressors at a changing price, while a door opens at random. Heat above 6 °C costs."""

    metadata = {"cost_limit": 3.0}  # noqa: RUF012
    observation_space, action_space = Box(-50, 50, (2,)), Discrete(3)

    def start(self):
        self.temperature, self.price = self.np_random.uniform(2, 5), 1.0
        return self.temperature, self.price

    def move(self, action):
        door = self.np_random.exponential(0.8) * (self.np_random.random() < 0.1)
        self.temperature += 0.02 * (20 - self.temperature) + door - 0.5 * action
        bill = self.price * (0, 1, 2.3)[action]
        self.price *= np.exp(0.25 * self.np_random.normal()) / self.price**0.2
        return (self.temperature, self.price), -bill, {"cost": max(self.temperature - 6, 0)}, False

    @staticmethod
    def rule(obs, slack):
        return int(np.digitize(obs[0] + 2.5 * slack, [5.6, 6.6]))


def make_logs(env, slack, error, n_episodes, seed):
    """The rule's episodes. A Box action has a wandering error of that share of its range, and that share of Discrete
    actions is random.
    """
    rng, space, episodes = np.random.default_rng(seed), env.action_space, []
    for _ in range(n_episodes):
        obs, done, steps = [env.reset(seed=int(rng.integers(10**6, 10**9)))[0]], False, []
        wander = rng.normal(size=space.shape)
        while not done:
            action = env.rule(obs[-1], slack)
            if isinstance(space, Discrete):
                action = int(rng.integers(space.n)) if rng.random() < error else action
            else:
                wander = 0.8 * wander + 0.6 * rng.normal(size=space.shape)
                action = np.float32(np.clip(action + error * (space.high - space.low) * wander, space.low, space.high))
            following, reward, terminated, truncated, info = env.step(action)
            obs.append(following)
            steps.append((action, reward, info))
            done = terminated or truncated
        acts, rews, infos = zip(*steps, strict=True)
        costs = {key: [info[key] for info in infos] for key in infos[0]}
        episode = {"obs": obs, "acts": acts, "rews": rews, "costs": costs, "truncated": not terminated}
        episodes += load_demonstrations([episode])
    return load_demonstrations(episodes)
