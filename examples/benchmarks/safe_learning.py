"""The constrained learners with their defaults, on the suite, beside a controller, and on robots with a speed limit.

Name runs as ALGORITHM:TASK:SEEDS, such as `CPO:Inventory:11,12 SACLagrangian:Hopper:0`. `Tabular3` is the fourth of the
random tabular problems. `Heating+rule` starts from ten episodes of the task's rule, and `Heating+residual` stays near
that rule.
"""

import sys
import time
import warnings
from dataclasses import replace
from functools import partial
from itertools import islice

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env

import sb3_trust
from examples.benchmarks import safe_tabular
from examples.benchmarks.harness import cached, one_thread, print_table
from examples.benchmarks.safe_tasks import TASKS, Task, exact
from sb3_trust.demos import record_demonstrations
from sb3_trust.envs import Residual
from tests.exact import tabular

#: How far a policy may stray from each rule, in units and in kW.
DEVIATIONS = {"Inventory": 6, "Heating": 3}


def find_task(name: str) -> Task:
    if name in TASKS:
        return TASKS[name]
    if name.startswith("Tabular"):
        seed = next(islice(safe_tabular.feasible_seeds(1), int(name.removeprefix("Tabular")), None))
        return exact(tabular.random_problem(seed), safe_tabular.STEPS)
    return Task(partial(gym.make, f"sb3_trust/{name}Velocity-v0"), 25, 1_000_000, 20, few_steps=250_000)


def prepare(algorithm: str, label: str, seed: int) -> tuple[Task, int, dict]:
    """The task, its steps, and the arguments that are not the defaults."""
    name, _, start = label.partition("+")
    task, arguments = find_task(name), {}
    if start == "rule":
        env = task.make()
        arguments["demonstrations"] = record_demonstrations(env.unwrapped.rule, env, 10, seed=seed + 500)
    elif start == "residual":
        make, rule = task.make, task.make().unwrapped.rule
        task = replace(task, make=lambda: Residual(make(), rule, DEVIATIONS[name]), steps=200_000)
    return task, (task.few_steps or task.steps // 5) if algorithm == "SACLagrangian" else task.steps, arguments


def run(algorithm: str, label: str, seed: int) -> dict:
    task, steps, arguments = prepare(algorithm, label, seed)
    start = time.process_time()
    model = getattr(sb3_trust, algorithm)(
        "MlpPolicy", task.make(), cost_limit=task.limit, seed=seed, device="cpu", **arguments
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.learn(steps)
    training = np.array([episode.totals for episode in model.constraints.ledger.episodes])
    result = {"steps": steps, "limit": task.limit, "seconds": time.process_time() - start, "optimum": task.optimum}
    result |= {"first": training[:20, 0].mean(), "paid": training[:, 1].mean()}
    result |= {"warnings": [str(each.message) for each in caught], "stochastic": task.score(model, False)}
    if task.is_certified:
        report = sb3_trust.certify(model, make_vec_env(task.make, 50), seed=1000)
        scores = [report.episodes.rewards.mean(), report.mean["cost"]]
        return result | {"deterministic": scores, "passed": report.passed}
    return result | {"deterministic": task.score(model, True), "passed": None}


def row(algorithm: str, label: str, seed: int) -> list[object]:
    r = cached(f"safe_learning/{algorithm}-{label}-{seed}", partial(run, algorithm, label, seed))
    scores = [f"{reward:.4g} / {cost:.3g}" for reward, cost in (r["stochastic"], r["deterministic"])]
    optimum, warned = f"{r['optimum']:.4g}" if r["optimum"] else "", " ".join(text[:70] for text in r["warnings"])
    figures = [f"{r['limit']:.3g}", optimum, *scores, r["passed"], f"{r['first']:.4g}", f"{r['paid']:.3g}"]
    return [algorithm, label, seed, r["steps"], *figures, round(r["seconds"]), warned]


if __name__ == "__main__":
    one_thread()
    specs = [spec.split(":") for spec in sys.argv[1:]] or sys.exit(__doc__)
    header = ["Algorithm", "Task", "Seed", "Steps", "Limit", "Optimum", "Stochastic", "Deterministic", "Certified"]
    header += ["First 20 returns", "Cost in training", "CPU seconds", "Warnings"]
    print_table(header, (row(name, label, int(seed)) for name, label, seeds in specs for seed in seeds.split(",")))
