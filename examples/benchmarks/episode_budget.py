"""How often single episodes overrun under EpisodeBudget, with the defaults, and the return that this costs.

Each run is scored on 1,000 fresh episodes of its final stochastic policy. A "mean" run has no wrapper, and limits the
mean cost to the same number. Name rows, such as CPO-Heating-budget or CPO-Heating-budget:2, to run only those.
"""

import sys
from functools import partial

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env

import sb3_trust
from examples.benchmarks.harness import cached, one_thread, print_table
from sb3_trust.common.evaluation import evaluate_constrained
from sb3_trust.envs import EpisodeBudget

BUDGETS = {"Heating": 1, "PointCircle": 5}
STEPS = {"CPO": 300_000, "SACLagrangian": 30_000}
ROWS = [
    f"{pair}-{limit}"
    for pair in ("CPO-Heating", "SACLagrangian-Heating", "CPO-PointCircle")
    for limit in ("budget", "mean")
]


def make_env(task: str, limit: str) -> gym.Env:
    env = gym.make(f"sb3_trust/{task}-v0")
    return EpisodeBudget(env, BUDGETS[task]) if limit == "budget" else env


def run(algorithm: str, task: str, limit: str, seed: int) -> list[float]:
    make = partial(make_env, task, limit)
    model = getattr(sb3_trust, algorithm)("MlpPolicy", make(), seed=seed, device="cpu").learn(STEPS[algorithm])
    result = evaluate_constrained(model, make_vec_env(make, 50, seed=1000), 1000, False, ["cost"])
    costs = result.costs["cost"]
    return [result.rewards.mean(), costs.mean(), np.mean(costs > BUDGETS[task])]


def row(argument: str) -> list[object]:
    name, _, seeds = argument.partition(":")
    results = [
        cached(f"episode_budget/{name}-{seed}", partial(run, *name.split("-"), int(seed)))
        for seed in (seeds or "1,2,3").split(",")
    ]
    columns = zip(("{:.0f}", "{:.2f}", "{:.1%}"), zip(*results, strict=True), strict=True)
    return [*name.split("-"), *(", ".join(map(style.format, column)) for style, column in columns)]


if __name__ == "__main__":
    one_thread()
    print_table(["Algorithm", "Task", "Limit", "Return", "Mean cost", "Episodes over"], map(row, sys.argv[1:] or ROWS))
