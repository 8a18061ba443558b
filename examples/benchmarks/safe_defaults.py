"""CPO with nothing but its defaults, on PointCircle and on tasks that they were not tuned on.

Return and cost are those of the final stochastic policy on fresh episodes. Name tasks to run only those.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

from examples.benchmarks.harness import cached, one_thread, print_table
from sb3_trust import CPO
from sb3_trust.common.evaluation import evaluate_constrained
from sb3_trust.envs import CostFunction


@dataclass
class Task:
    make: Callable[[], gym.Env]
    limit: float
    steps: int
    n_seeds: int
    n_eval_episodes: int


def with_cost(env_id: str, cost: Callable[[np.ndarray, np.ndarray], float]) -> Callable[[], gym.Env]:
    return lambda: CostFunction(gym.make(env_id), lambda obs, action, *_: float(cost(obs, action)))


TASKS = {
    "PointCircle": Task(partial(gym.make, "sb3_trust/PointCircle-v0"), 5, 300_000, 5, 1000),
    # Rare costs: at the limit, one step in 150 costs anything.
    "PointGather": Task(partial(gym.make, "sb3_trust/PointGather-v0"), 0.1, 200_000, 2, 2000),
    # Discrete actions, and episodes that grow from 22 steps to 500. A step costs 1 away from the centre.
    "CartPole": Task(with_cost("CartPole-v1", lambda obs, action: abs(obs[0]) > 0.1), 100, 200_000, 2, 200),
    # The same, but a push to the right costs 1. Balancing takes one every other step, so the limit binds as they grow.
    "CartPolePush": Task(with_cost("CartPole-v1", lambda obs, action: action), 225, 200_000, 2, 200),
    # Discrete actions, and episodes that shrink. Any torque costs 1.
    "Acrobot": Task(with_cost("Acrobot-v1", lambda obs, action: action != 1), 60, 100_000, 2, 100),
    # A cost that is not 0 or 1: the torque's size.
    "Pendulum": Task(with_cost("Pendulum-v1", lambda obs, action: abs(action[0])), 100, 150_000, 2, 200),
}
#: No margin and no feedback, as in the paper, for comparison.
PAPER = {"cost_margin": 0.0, "cost_feedback": 0.0}


class OverLimit(BaseCallback):
    def __init__(self) -> None:
        super().__init__()
        self.updates: list[bool] = []

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        self.updates.append(self.logger.name_to_value["constraint/cost_estimate"] > self.model.cost_limit)


def run(task: Task, seed: int, arguments: dict) -> list[float]:
    over = OverLimit()
    model = CPO("MlpPolicy", task.make(), cost_limit=task.limit, seed=seed, device="cpu", **arguments)
    model.learn(task.steps, callback=over)
    result = evaluate_constrained(model, make_vec_env(task.make, 50, seed=1000), task.n_eval_episodes)
    return [result.rewards.mean(), result.costs["cost"].mean(), np.mean(over.updates[len(over.updates) // 2 :])]


def row(name: str) -> list[object]:
    task, arguments = TASKS[name.removesuffix("-paper")], PAPER if name.endswith("-paper") else {}
    seeds = range(1, task.n_seeds + 1)
    returns, costs, over = np.array(
        [cached(f"safe_defaults/{name}-{s}", partial(run, task, s, arguments)) for s in seeds]
    ).T
    each = ", ".join(f"{cost:.3g}" for cost in costs)
    return [name, f"{task.steps:,}", f"{returns.mean():.1f}", task.limit, each, f"{over.mean():.0%} ({over.max():.0%})"]


if __name__ == "__main__":
    one_thread()
    header = ["Task", "Steps", "Mean return", "Limit", "Each seed's cost", "Second-half updates over (worst seed)"]
    print_table(header, map(row, sys.argv[1:] or [*TASKS, "PointCircle-paper", "PointGather-paper"]))
