"""From a plant with a PI controller to a certified file that beats it. docs/guides/plants.md explains it."""

import argparse
from collections import deque
from pathlib import Path

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import onnxruntime

from sb3_trust import CPO, certify, export_onnx
from sb3_trust.demos import record_demonstrations
from sb3_trust.envs import History, Residual, Shield

OUTPUT = Path("output")
LIMIT = 5.0


class Oven(gym.Env):
    """Follow a setpoint that changes twice, with 0 to 10 kW. Heat reaches the sensor three steps late.

    The reward is minus the error in kelvin. A step more than 3 K too hot costs 1.
    """

    observation_space = gym.spaces.Box(0, 400, (2,), np.float32)  # temperature and setpoint, in °C
    action_space = gym.spaces.Box(0, 10, (1,), np.float32)
    metadata = {"max_cost": 90}  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.setpoints = np.sort(self.np_random.uniform(160, 220, 3))
        self.temperature, self.loss = 150.0, self.np_random.uniform(0.05, 0.07)
        self.age, self.on_the_way = 0, deque([4.0] * 3)
        return np.float32([self.temperature, self.setpoints[0]]), {}

    def step(self, action):
        self.on_the_way.append(float(action[0]))
        self.temperature += 2 * self.on_the_way.popleft() - self.loss * (self.temperature - 20)
        self.temperature += self.np_random.normal(0, 0.2)
        error, self.age = self.temperature - self.setpoints[self.age // 30], self.age + 1
        obs = np.float32([self.temperature, self.setpoints[min(self.age // 30, 2)]])
        return obs, -abs(error), False, self.age == 90, {"cost": float(error > 3)}


class PI:
    """The controller that is in place."""

    def reset(self):
        self.integral = 4.0

    def __call__(self, obs):
        error = obs[1] - obs[0]
        self.integral = np.clip(self.integral + 0.005 * error, 0, 10)
        return np.clip(self.integral + 0.06 * error, 0, 10)


def safe_range(obs):
    return 0, 10 if obs[0] < 225 else 3


def make_env():
    env = Residual(Oven(), PI(), max_deviation=3)
    env = Shield(env, bounds=safe_range, max_change=4)
    return History(env, lags=4)


def train_and_certify(seed):
    model = CPO("MlpPolicy", make_env(), cost_limit=LIMIT, seed=seed).learn(200_000, progress_bar=True)
    report = certify(model, make_env(), baseline=PI(), seed=seed)
    print(report)
    return model, report


class Deployed:
    """What runs on the plant: the file, the PI controller and the rule."""

    def __init__(self, path):
        self.session, self.pi = onnxruntime.InferenceSession(path), PI()

    def reset(self):
        self.pi.reset()
        self.state = np.zeros((1, self.session.get_inputs()[1].shape[1]), np.float32)

    def __call__(self, obs):
        low, high = safe_range(obs)
        given = {"low": low, "high": high, "base_action": self.pi(obs)}
        inputs = {name: np.float32([[value]]) for name, value in given.items()}
        action, self.state = self.session.run(None, {"obs": obs[None], "state": self.state, **inputs})
        return action[0]


def draw(controllers):
    figure, (heat, power) = plt.subplots(2, figsize=(8, 4.6), sharex=True, height_ratios=[2, 1], layout="constrained")
    for (name, controller), colour in zip(controllers.items(), ("grey", "tab:blue"), strict=True):
        (episode,) = record_demonstrations(controller, Oven(), 1, seed=0)
        heat.plot(episode.obs[:, 0], color=colour, label=f"{name}: mean error {-episode.rews.mean():.1f} K")
        power.plot(episode.acts, color=colour, drawstyle="steps-post")
    heat.plot(episode.obs[:, 1], "k--", drawstyle="steps-post", linewidth=1, label="Setpoint")
    heat.set(ylabel="°C"), power.set(xlabel="Step", ylabel="kW"), heat.legend(loc="lower right")
    figure.savefig(OUTPUT / "oven.png", dpi=90)
    plt.close(figure)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    model, report = train_and_certify(parser.parse_args().seed)
    if report.passed:
        draw({"PI": PI(), "The exported file": Deployed(export_onnx(model, OUTPUT / "oven.onnx", certificate=report))})
