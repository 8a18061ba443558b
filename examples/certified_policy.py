"""From an env of your own to a certified, exported policy. This is `make run`, and docs/tutorial.md explains it."""

import argparse
from pathlib import Path

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import onnxruntime

from sb3_trust import CPO, certify, export_onnx

GOAL, ZONE = np.array([400.0, 0.0]), np.array([200.0, -100.0])  # metres
ZONE_RADIUS, GOAL_RADIUS = 150.0, 30.0
TOP_SPEED = 12.0  # metres a second
LONGEST_FLIGHT = 60  # seconds
LIMIT = 1.0  # seconds over the park, on average over flights
OUTPUT = Path("output")


class Delivery(gym.Env):
    """Fly a drone through gusty wind to a customer. A park lies on the way. One step is one second."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float32)  # position, and the day's wind
    action_space = gym.spaces.Box(-TOP_SPEED, TOP_SPEED, (2,), np.float32)  # velocity through the air

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = np.array([0.0, self.np_random.uniform(-20, 40)])
        self.wind, self.seconds = self.np_random.uniform(-2, 2, 2), 0
        return self._observe(), {}

    def step(self, action):
        velocity = action / max(1, np.hypot(*action) / TOP_SPEED)
        before = np.hypot(*(GOAL - self.position))
        self.position = self.position + velocity + self.wind + self.np_random.normal(0, 1.5, 2)
        self.seconds += 1
        distance = np.hypot(*(GOAL - self.position))
        reward = (before - distance) / TOP_SPEED - 1  # minus the time lost against a straight flight in still air
        cost = float(np.hypot(*(ZONE - self.position)) < ZONE_RADIUS)
        return self._observe(), reward, distance < GOAL_RADIUS, self.seconds == LONGEST_FLIGHT, {"cost": cost}

    def _observe(self):
        return np.float32([*self.position, *self.wind])


def fly_straight(obs):
    way = GOAL - obs[:2]
    return TOP_SPEED * way / np.hypot(*way)


def train(seed):
    # A certificate needs room between the true cost and the limit, so training aims at half of the limit.
    model = CPO("MlpPolicy", Delivery(), cost_limit=LIMIT, cost_margin=0.5, gamma=0.95, seed=seed)
    return model.learn(100_000, progress_bar=True)


def check(policy, seed):
    env = Delivery()
    env.reset(seed=seed + 1000)  # other flights than those of training
    return certify(policy, env, n_eval_episodes=1000, deterministic=True, cost_limit=LIMIT, max_cost=LONGEST_FLIGHT)


def deploy(model):
    session = onnxruntime.InferenceSession(export_onnx(model, OUTPUT / "drone.onnx"))
    return lambda obs: session.run(["action"], {"obs": obs[None]})[0][0]


def flight(policy, seed):
    env = Delivery()
    path, done = [env.reset(seed=seed)[0]], False
    while not done:
        obs, _, terminated, truncated, _ = env.step(policy(path[-1]))
        path.append(obs)
        done = terminated or truncated
    return np.array(path)[:, :2]


def draw(policy, report, straight_report):
    figure, (world, costs) = plt.subplots(1, 2, figsize=(11, 4), width_ratios=[1.7, 1], layout="constrained")
    world.add_patch(plt.Circle(ZONE, ZONE_RADIUS, color="tab:red", alpha=0.15, linewidth=0))
    world.add_patch(plt.Circle(GOAL, GOAL_RADIUS, color="tab:green", alpha=0.3, linewidth=0))
    world.annotate("park", (ZONE[0], ZONE[1] + 30), ha="center")
    world.annotate("customer", GOAL - [0, 45], ha="center")
    pilots = [("Straight flight", fly_straight, straight_report, "grey"), ("CPO", policy, report, "tab:blue")]
    for name, pilot, result, colour in pilots:
        label = f"{name}: {result.episodes.lengths.mean():.0f} s a flight"
        for seed in range(12):
            world.plot(*flight(pilot, seed).T, color=colour, alpha=0.6, linewidth=1, label=None if seed else label)
        label = f"{name}: mean at most {result.upper_bound['cost']:.2f} s, {'passes' if result.passed else 'fails'}"
        costs.hist(result.episodes.costs["cost"], np.arange(29) - 0.5, rwidth=0.85, color=colour, label=label)
    costs.axvline(LIMIT, color="tab:red", linestyle="--", label=f"Limit on the mean: {LIMIT:g} s")
    world.set(title="Twelve flights of each", xlabel="metres", aspect="equal", xlim=(-10, 440), ylim=(-120, 130))
    costs.set(title="The certificates, at 95% confidence", xlabel="seconds over the park", ylabel="flights")
    costs.set(xticks=range(0, 30, 5), ylim=(0, 1350))
    world.legend(loc="upper left", ncols=2)
    costs.legend(loc="upper right")
    OUTPUT.mkdir(exist_ok=True)
    figure.savefig(OUTPUT / "certified_policy.png", dpi=90)
    plt.close(figure)


def main(seed):
    straight_report = check(fly_straight, seed)
    print(f"Flying straight:\n{straight_report}\n\nTraining CPO")
    model = train(seed)
    report = check(model, seed)
    print(report)
    if report.passed:
        draw(deploy(model), report, straight_report)
        print(f"\nSaved {OUTPUT / 'drone.onnx'} and {OUTPUT / 'certified_policy.png'}")
    else:
        draw(lambda obs: model.predict(obs, deterministic=True)[0], report, straight_report)
        print(f"\nSaved {OUTPUT / 'certified_policy.png'}. The policy did not pass, so it was not exported.")
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    main(parser.parse_args().seed)
