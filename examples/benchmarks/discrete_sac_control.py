"""DiscreteSAC's and SoftQ's defaults on tasks with dense and sparse rewards, beside SB3's DQN with RL Zoo's settings.

A run lasts its task's whole number of steps. On the way, ten deterministic episodes at intervals show when it first
reaches the goal. Fresh episodes then score the final policy. Arguments select the runs: name envs, algorithms or seeds.
Each seed of Lake has a map of its own: 5 by 5, not slippery, and about 30% holes.
DoorKey needs the ``minigrid`` package, and DQN runs only where RL Zoo has settings for it.
"""

import math
import sys
import time
from functools import partial
from importlib.resources import files
from typing import Any, NamedTuple

import gymnasium as gym
import yaml
from gymnasium.envs.toy_text.frozen_lake import generate_random_map
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

import sb3_trust
from examples.benchmarks.harness import cached, one_thread, print_table
from sb3_trust.common.evaluation import evaluate_constrained


class Task(NamedTuple):
    goal: float
    steps: int
    evaluate_every: int
    final_episodes: int = 20


TASKS = {
    "Lake": Task(1, 20_000, 20_000, 1),
    "FrozenLake-v1": Task(0.65, 50_000, 50_000, 500),
    "FrozenLake8x8-v1": Task(0.5, 100_000, 100_000, 200),
    "MiniGrid-DoorKey-5x5-v0": Task(0.8, 100_000, 10_000, 50),
    "CartPole-v1": Task(475, 50_000, 50_000),
    "Acrobot-v1": Task(-90, 50_000, 5_000),
    "LunarLander-v3": Task(200, 200_000, 20_000),
    "Taxi": Task(7, 50_000, 50_000, 200),
    "MountainCar-v0": Task(-110, 100_000, 100_000),
}


def make_env(name: str) -> gym.Env:
    if name.startswith("Lake"):
        holes = generate_random_map(5, 0.7, seed=100 + int(name.removeprefix("Lake")))
        return gym.make("FrozenLake-v1", desc=holes, is_slippery=False)
    if name.startswith("MiniGrid"):
        from minigrid.wrappers import ImgObsWrapper

        return ImgObsWrapper(gym.make(name))
    return gym.make(name)


def score(model: BaseAlgorithm, name: str, n_episodes: int, seed: int) -> float:
    env = make_vec_env(partial(make_env, name), min(n_episodes, 20), seed=seed)
    return evaluate_constrained(model, env, n_episodes, deterministic=True, cost_keys=()).rewards.mean()


class FirstArrival(BaseCallback):
    """Notes the first evaluation that reaches the goal, and the CPU time that the evaluations take."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.task, self.steps, self.seconds = name, TASKS[name], math.inf, 0.0

    def _on_step(self) -> bool:
        is_due = self.num_timesteps % self.task.evaluate_every == 0 and self.task.evaluate_every < self.task.steps
        if is_due and math.isinf(self.steps):
            start = time.process_time()
            if score(self.model, self.name, 10, seed=1000) >= self.task.goal:
                self.steps = self.num_timesteps
            self.seconds += time.process_time() - start
        return True


def dqn_settings(name: str) -> dict[str, Any] | None:
    settings = yaml.safe_load(files("rl_zoo3").joinpath("hyperparams/dqn.yml").read_text()).get(name)
    if settings is None:
        return None
    return settings | {
        "policy_kwargs": eval(settings["policy_kwargs"]),
        "learning_rate": float(settings["learning_rate"]),
    }


def run(algorithm: str, name: str, seed: int) -> dict[str, float]:
    task, arrival, name = TASKS[name], FirstArrival(name), f"Lake{seed}" if name == "Lake" else name
    env = make_env(name)
    if algorithm == "DQN":
        settings = dqn_settings(name)
        steps = int(float(settings.pop("n_timesteps")))
        model = DQN(env=env, seed=seed, device="cpu", **settings)
    else:
        options = {"use_masking": name == "Taxi", "seed": seed, "device": "cpu"}
        steps, model = task.steps, getattr(sb3_trust, algorithm)("MlpPolicy", env, **options)
    start = time.process_time()
    model.learn(steps, arrival if task.evaluate_every < task.steps else None)
    seconds = time.process_time() - start - arrival.seconds
    return {"return": score(model, name, task.final_episodes, seed=2000), "steps": arrival.steps, "seconds": seconds}


def row(algorithm: str, name: str, seeds: list[int]) -> list[str]:
    runs = [
        cached(f"discrete_sac_final/{algorithm}-{name}-{seed}", partial(run, algorithm, name, seed)) for seed in seeds
    ]
    formats = {"return": ".3g", "steps": ",.0f", "seconds": ".0f"}
    cells = ["; ".join(format(each[key], spec) for each in runs) for key, spec in formats.items()]
    return [name, f"{TASKS[name].goal:g}", algorithm, *cells]


if __name__ == "__main__":
    one_thread()
    algorithms = [each for each in ("DiscreteSAC", "SoftQ", "DQN") if each in sys.argv] or ["DiscreteSAC", "DQN"]
    seeds = [int(each) for each in sys.argv if each.isdigit()] or [0, 1, 2]
    print_table(
        ["Env", "Goal", "Algorithm", "Final return", "Steps to the goal", "CPU seconds"],
        (
            row(algorithm, name, seeds)
            for name in [each for each in sys.argv if each in TASKS] or TASKS
            for algorithm in algorithms
            if algorithm != "DQN" or dqn_settings(name)
        ),
    )
