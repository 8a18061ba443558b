"""How time and memory grow with ten times the work, over a long run, and with images. Linux only.

Each job runs in a fresh fork. Its memory is the rise of the peak resident size over that at its start.
"""

import multiprocessing
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import FakeImageEnv

from examples.benchmarks.harness import cached, one_thread, print_table
from sb3_trust import ASAF, CPO, ACERTrust, DiscreteSAC, DistralSoftQ
from sb3_trust.envs import CostFunction

CIRCLE = "sb3_trust/PointCircle-v0"


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(job: Callable[[], object]) -> tuple[float, float, float]:
    """CPU seconds, the rise in memory, and its peak."""
    start, resident = time.process_time(), megabytes("VmRSS")
    job()
    return time.process_time() - start, megabytes("VmHWM") - resident, megabytes("VmHWM")


def in_fork(function: Callable, *arguments: object):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


def rollout(size: int) -> None:
    CPO("MlpPolicy", CIRCLE, n_steps=2048 * size, seed=0).learn(2 * 2048 * size)


def envs(size: int) -> None:
    CPO("MlpPolicy", make_vec_env(CIRCLE, 4 * size), n_steps=512, seed=0).learn(2 * 2048 * size)


def tasks(size: int) -> None:
    DistralSoftQ("MlpPolicy", ["CartPole-v1"] * 2 * size, learning_starts=0, seed=0).learn(1000 * 2 * size)


class ManyCosts(gym.Wrapper):
    def __init__(self, n_costs: int) -> None:
        super().__init__(gym.make(CIRCLE))
        self.keys = [f"cost{index}" for index in range(n_costs)]
        self.directions = np.random.default_rng(0).normal(size=(n_costs, 4))

    def step(self, action):
        obs, *result, _ = self.env.step(action)
        return obs, *result, dict(zip(self.keys, (self.directions @ obs > 0.5).astype(float).tolist(), strict=True))


def constraints(size: int) -> None:
    env = ManyCosts(2 * size)
    CPO("MlpPolicy", env, cost_limit=dict.fromkeys(env.keys, 30), seed=0).learn(2 * 2048)


def demonstrations(size: int) -> None:
    rng = np.random.default_rng(0)
    episodes = [{"obs": rng.random((501, 4), np.float32), "acts": rng.integers(2, size=500)} for _ in range(100 * size)]
    ASAF("MlpPolicy", "CartPole-v1", demonstrations=episodes, seed=0).learn(4000)


def images() -> None:
    """The peak comes with the first Fisher product and the first epoch, so more of either are left out."""
    env = CostFunction(
        FakeImageEnv(screen_height=84, screen_width=84, n_channels=4), lambda obs, *_: obs[0, 0, 0] > 127
    )
    CPO("CnnPolicy", env, cost_limit=1, cg_max_steps=2, n_critic_updates=1, seed=0, device="cpu").learn(1)


#: Updates are sparse, to keep a million steps short. The buffers are full within the first 100,000.
LONG_RUNS = {
    "CPO": partial(CPO, "MlpPolicy", n_steps=256, n_critic_updates=1, sub_sampling_factor=8, cost_limit=50),
    "DiscreteSAC": partial(DiscreteSAC, "MlpPolicy", buffer_size=50_000, train_freq=16, gradient_steps=1),
    "ACERTrust": partial(ACERTrust, "MlpPolicy", buffer_size=50_000, replay_ratio=1),
}


def long_run(name: str) -> list[float]:
    env = make_vec_env(lambda: CostFunction(gym.make("CartPole-v1"), lambda obs, *_: obs[0] > 0), 16)
    model, sizes = LONG_RUNS[name](env, seed=0), []
    for steps in (100_000, 900_000):
        model.learn(steps, reset_num_timesteps=False)
        sizes.append(megabytes("VmRSS"))
    return sizes


def growth(job: Callable[[int], None]) -> list[str]:
    small, large = (cached(f"scale/{job.__name__}-{n}", partial(in_fork, measure, partial(job, n))) for n in (1, 10))
    return [job.__name__, *(f"{large[i] / small[i]:.1f}× ({small[i]:.1f} to {large[i]:.1f})" for i in (0, 1))]


if __name__ == "__main__":
    one_thread()
    jobs = [rollout, envs, tasks, constraints, demonstrations]
    CPO("MlpPolicy", CIRCLE, n_steps=128, cost_limit=0).learn(128)  # so that no fork pays for an import
    print_table(["Ten times the", "CPU seconds", "Megabytes"], map(growth, jobs))
    peak = cached("scale/images", partial(in_fork, measure, images))[2]
    print(f"\nCPO with CnnPolicy on 84×84×4 frames, 2,048 steps a rollout: peak {peak / 1024:.2f} GB\n")
    sizes = ((name, cached(f"scale/long-{name}", partial(in_fork, long_run, name))) for name in LONG_RUNS)
    print_table(["Run", "MB at 100,000 steps", "MB at 1,000,000"], ([name, *map(round, pair)] for name, pair in sizes))
