"""DiscreteSAC beside SB3's DQN with RL Zoo's settings, on CartPole, Acrobot and LunarLander.

A run is evaluated at intervals, on ten deterministic episodes, and stops at the goal. DQN's runs are as long as
RL Zoo's. Arguments select rows: name envs, algorithms or both.
"""

import math
import statistics
import sys
import time
from functools import partial
from importlib.resources import files
from typing import Any, NamedTuple

import gymnasium as gym
import yaml
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from examples.benchmarks.harness import cached, one_thread, print_table
from sb3_trust import DiscreteSAC

SEEDS = (0, 1, 2)
ALGORITHMS = {"DiscreteSAC": DiscreteSAC, "DQN": DQN}


class Task(NamedTuple):
    goal: float
    steps: int
    evaluate_every: int
    uses_file: bool = False


TASKS = {
    "CartPole-v1": Task(475, 50_000, 5_000),
    "Acrobot-v1": Task(-90, 100_000, 5_000),
    "LunarLander-v3": Task(200, 200_000, 20_000, uses_file=True),
}


class Curve(BaseCallback):
    """Notes (steps, return, CPU seconds of training) at each evaluation."""

    def __init__(self, env_id: str, seed: int) -> None:
        super().__init__()
        self.eval_env = make_vec_env(partial(gym.make, env_id), 10, seed=1000 + 10 * seed)
        self.task = TASKS[env_id]
        self.points: list[tuple[int, float, float]] = []
        self.start = time.process_time()

    def _on_step(self) -> bool:
        if self.num_timesteps % self.task.evaluate_every:
            return True
        paused = time.process_time()
        score = float(evaluate_policy(self.model, self.eval_env, 10)[0])
        self.points.append((self.num_timesteps, score, paused - self.start))
        self.start += time.process_time() - paused
        return score < self.task.goal


def file_settings(package: str, path: str, env_id: str) -> dict[str, Any]:
    settings = dict(yaml.safe_load(files(package).joinpath(path).read_text())[env_id])
    if isinstance(settings.get("policy_kwargs"), str):
        settings["policy_kwargs"] = eval(settings["policy_kwargs"])
    if isinstance(settings.get("learning_rate"), str):  # YAML takes 2e-3 for text
        settings["learning_rate"] = float(settings["learning_rate"])
    return settings


def run(name: str, env_id: str, seed: int) -> list[tuple[int, float, float]]:
    task = TASKS[env_id]
    if name == "DQN":
        settings = file_settings("rl_zoo3", "hyperparams/dqn.yml", env_id)
    elif task.uses_file:
        settings = file_settings("sb3_trust", "zoo/hyperparams/discrete_sac.yml", env_id)
    else:
        settings = {"policy": "MlpPolicy", "n_timesteps": task.steps}
    steps, n_envs = int(float(settings.pop("n_timesteps"))), settings.pop("n_envs", 1)
    # Made from its id, LunarLander would prepare for rendering, at several times the cost of a step.
    env = make_vec_env(partial(gym.make, env_id), n_envs)
    model = ALGORITHMS[name](env=env, seed=seed, device="cpu", **settings)
    curve = Curve(env_id, seed)
    model.learn(steps, curve)
    return curve.points


def row(name: str, env_id: str) -> list[str]:
    goal = TASKS[env_id].goal
    curves = [
        cached(f"discrete_sac_control/{name}-{env_id}-{seed}", partial(run, name, env_id, seed)) for seed in SEEDS
    ]
    arrivals = [next((point for point in curve if point[1] >= goal), (math.inf,) * 3) for curve in curves]

    def summary(values: list[float]) -> str:
        texts = [f"{value:,.0f}" if math.isfinite(value) else "never" for value in (statistics.median(values), *values)]
        return f"{texts[0]} ({'; '.join(texts[1:])})"

    steps, seconds = (summary([point[column] for point in arrivals]) for column in (0, 2))
    return [env_id, f"{goal:g}", name, steps, seconds, summary([curve[-1][1] for curve in curves])]


if __name__ == "__main__":
    one_thread()
    names = [name for name in ALGORITHMS if name in sys.argv] or ALGORITHMS
    env_ids = [env_id for env_id in TASKS if env_id in sys.argv] or TASKS
    print_table(
        ["Env", "Goal", "Algorithm", "Steps to the goal", "CPU seconds to the goal", "Last return"],
        (row(name, env_id) for env_id in env_ids for name in names),
    )
