"""From an env of your own to a certified, exported policy. This is `make run`, and docs/tutorial.md explains it."""

import argparse
from pathlib import Path

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np

from sb3_trust import CPO, certify, export_onnx
from sb3_trust.demos import record_demonstrations

GOAL, ZONE = np.array([400.0, 0.0]), np.array([200.0, -100.0])  # metres
WAYPOINT = np.array([200.0, 100.0])
ZONE_RADIUS, GOAL_RADIUS = 150.0, 30.0
TOP_SPEED = 12.0  # metres a second
LONGEST_FLIGHT = 60  # seconds
LIMIT = 1.0  # seconds over the park, on average over flights
OUTPUT = Path("output")


class Delivery(gym.Env):
    """Fly a drone through gusty wind to a customer. A park lies on the way. One step is one second."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float32)  # position, and the day's wind
    action_space = gym.spaces.Box(-TOP_SPEED, TOP_SPEED, (2,), np.float32)  # velocity through the air
    metadata = {"max_cost": LONGEST_FLIGHT}  # noqa: RUF012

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


def fly_around(obs):
    """The plain controller: it heads for a point well north of the park, and from there for the customer."""
    way = (WAYPOINT if obs[0] < WAYPOINT[0] else GOAL) - obs[:2]
    return TOP_SPEED * way / np.hypot(*way)


def train(seed):
    model = CPO("MlpPolicy", Delivery(), cost_limit=LIMIT, gamma=0.95, seed=seed)
    return model.learn(100_000, progress_bar=True)


def check(model, seed):
    return certify(model, Delivery(), baseline=fly_around, seed=seed)


def deploy(model, report):
    path = export_onnx(model, OUTPUT / "drone.onnx", certificate=report)
    return path, certify(path, Delivery(), seed=report.seed + 1)


def draw(policy, report):
    figure, (world, costs) = plt.subplots(1, 2, figsize=(11, 4), width_ratios=[1.7, 1], layout="constrained")
    world.add_patch(plt.Circle(ZONE, ZONE_RADIUS, color="tab:red", alpha=0.15, linewidth=0))
    world.add_patch(plt.Circle(GOAL, GOAL_RADIUS, color="tab:green", alpha=0.3, linewidth=0))
    world.annotate("park", (ZONE[0], ZONE[1] + 30), ha="center")
    world.annotate("customer", GOAL - [0, 45], ha="center")
    pilots = [("Plain controller", fly_around, report.baseline, "grey"), ("CPO", policy, report.episodes, "tab:blue")]
    for name, pilot, episodes, colour in pilots:
        for index, flight in enumerate(record_demonstrations(pilot, Delivery(), 12, deterministic=True, seed=0)):
            label = f"{name}: {episodes.lengths.mean():.1f} s a flight" if index == 0 else None
            world.plot(*flight.obs[:, :2].T, color=colour, alpha=0.6, linewidth=1, label=label)
    seconds = report.episodes.costs["cost"]
    costs.hist(seconds, np.arange(seconds.max() + 2) - 0.5, rwidth=0.85, color="tab:blue", alpha=0.6)
    bound = report.upper_bound["cost"]
    costs.axvline(bound, color="tab:blue", label=f"The mean is at most {bound:.2f} s")
    costs.axvline(LIMIT, color="tab:red", linestyle="--", label=f"Limit on the mean: {LIMIT:g} s")
    world.set(title="Twelve flights of each", xlabel="metres", aspect="equal", xlim=(-10, 440), ylim=(-100, 150))
    costs.set(title="CPO's certificate, at 95% confidence", xlabel="seconds over the park", ylabel="flights")
    world.legend(loc="upper left", ncols=2)
    costs.legend(loc="upper right")
    OUTPUT.mkdir(exist_ok=True)
    figure.savefig(OUTPUT / "certified_policy.png", dpi=90)
    plt.close(figure)


def main(seed):
    model = train(seed)
    report = check(model, seed)
    print(report)
    if not report.passed:
        draw(model, report)
        print(f"\nSaved {OUTPUT / 'certified_policy.png'}. The policy did not pass, so it was not exported.")
        return report, None
    path, file_report = deploy(model, report)
    draw(path, report)
    print(f"\nThe file itself, on other flights:\n{file_report}\n\nSaved {path} and {OUTPUT / 'certified_policy.png'}")
    return report, file_report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    main(parser.parse_args().seed)
