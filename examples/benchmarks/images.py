"""Learn from pixels with the defaults: a game of catch on 36 by 36 images, beside SB3's PPO and DQN.

Name algorithms and seeds, as in `--algorithms CPO PPO --seeds 0`. ASAF imitates 50 episodes of a perfect player.
"""

import argparse
import time
from functools import partial

import gymnasium as gym
import numpy as np
import stable_baselines3

import sb3_trust
from examples.benchmarks.harness import cached, one_thread, print_table
from sb3_trust.common.evaluation import evaluate_constrained
from sb3_trust.demos import record_demonstrations

STEPS, CELLS, PIXELS = 30_000, 9, 4
ALGORITHMS = ["PPO", "DQN", "CPO", "ACERTrust", "DiscreteSAC", "DistralSoftQ", "ASAF"]


class Catch(gym.Env):
    """A ball falls for eight steps, and catching it earns 1. Each move costs 1, and a perfect player needs 2.2."""

    metadata = {"render_modes": [], "cost_limit": 4.0}  # noqa: RUF012
    observation_space = gym.spaces.Box(0, 255, (CELLS * PIXELS, CELLS * PIXELS, 1), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.ball, self.paddle = 0, int(self.np_random.integers(CELLS)), CELLS // 2
        return self._image(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, min(max(self.paddle + int(action) - 1, 0), CELLS - 1)
        lands = self.row == CELLS - 1
        return self._image(), float(lands and self.ball == self.paddle), lands, False, {"cost": float(action != 1)}

    def _image(self):
        grid = np.zeros((CELLS, CELLS, 1), np.uint8)
        grid[self.row, self.ball] = grid[-1, self.paddle] = 255
        return grid.repeat(PIXELS, axis=0).repeat(PIXELS, axis=1)


def run(name: str, seed: int, steps: int) -> list[float]:
    """The deterministic policy's share of catches and its cost, and the CPU seconds of training."""
    env, arguments = Catch(), {"seed": seed, "device": "cpu"}
    if name == "ASAF":
        arguments["demonstrations"] = record_demonstrations(
            lambda _: 1 + np.sign(env.ball - env.paddle), env, 50, seed=seed
        )
    elif name in ("DQN", "DiscreteSAC", "DistralSoftQ"):
        arguments["buffer_size"] = steps
    algorithm, start = getattr(sb3_trust, name, None) or getattr(stable_baselines3, name), time.process_time()
    model = algorithm("CnnPolicy", Catch(), **arguments).learn(steps)
    seconds = time.process_time() - start
    result = evaluate_constrained(model, Catch(), 200, deterministic=True, cost_keys=["cost"])
    return [result.rewards.mean(), result.costs["cost"].mean(), seconds]


def row(name: str, seeds: list[int], steps: int) -> list[str]:
    label = name if steps == STEPS else f"{name}-{steps}"
    results = [cached(f"images/{label}-{seed}", partial(run, name, seed, steps)) for seed in seeds]
    caught, costs, seconds = np.transpose(results)
    return [name, ", ".join(f"{share:.0%}" for share in caught), f"{costs.mean():.1f}", f"{seconds.mean():.0f}"]


if __name__ == "__main__":
    one_thread()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", default=ALGORITHMS, choices=ALGORITHMS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--steps", type=int, default=STEPS)
    args = parser.parse_args()
    print_table(
        ["Algorithm", "Caught, by seed", "Cost", "CPU seconds"],
        (row(name, args.seeds, args.steps) for name in args.algorithms),
    )
