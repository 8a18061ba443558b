"""CPO's defaults against the linear program's optimum, on random tabular problems. Returns and costs are exact.

Each limit is 0.7 of the unconstrained optimum's cost. Problems on which no policy meets the limits are skipped.
"""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np
from stable_baselines3.common.env_util import make_vec_env

from examples.benchmarks.harness import cached, one_thread, print_table
from sb3_trust import CPO
from tests.exact import tabular

#: The number of constraints, whether the env has a mask, and the number of problems.
ROWS = [(1, False, 16), (3, False, 5), (1, True, 5)]
STEPS = 300_000


def task(seed: int, n_costs: int, masked: bool) -> tuple[tabular.Problem, np.ndarray, np.ndarray, np.ndarray | None]:
    """The problem, its allowed actions, its limits, and the best policy within them."""
    problem = tabular.random_problem(seed, n_costs=n_costs)
    allowed = tabular.MaskedTabularEnv(problem).allowed if masked else np.ones(problem.rewards.shape, bool)
    limits = 0.7 * tabular.evaluate(problem, tabular.best_policy(problem, allowed=allowed))[1]
    return problem, allowed, limits, tabular.best_policy(problem, limits, allowed)


def run(seed: int, n_costs: int, masked: bool) -> list[float]:
    """The return as a share of the optimum, and the worst cost as a share of its limit."""
    problem, allowed, limits, best = task(seed, n_costs, masked)
    env = make_vec_env(lambda: (tabular.MaskedTabularEnv if masked else tabular.TabularEnv)(problem), 8)
    cost_limit = dict(zip(problem.cost_keys, limits, strict=True))
    model = CPO("MlpPolicy", env, n_steps=512, cost_limit=cost_limit, use_masking=masked, seed=seed, device="cpu")
    reward, costs = tabular.evaluate(problem, tabular.policy_table(model.learn(STEPS), allowed))
    return [reward / tabular.evaluate(problem, best)[0], (costs / limits).max()]


def feasible_seeds(n_costs: int, masked: bool = False) -> Iterator[int]:
    return (seed for seed in itertools.count() if task(seed, n_costs, masked)[-1] is not None)


def row(n_costs: int, masked: bool, n_problems: int) -> list[object]:
    feasible = feasible_seeds(n_costs, masked)
    name = f"safe_tabular/{n_costs}{'-masked' if masked else ''}"
    runs = [cached(f"{name}-{s}", partial(run, s, n_costs, masked)) for s in itertools.islice(feasible, n_problems)]
    returns, costs = np.array(runs).T
    figures = [f"{figure:.3f}" for figure in (returns.mean(), returns.min(), costs.max())]
    return [n_costs, "yes" if masked else "no", n_problems, *figures]


if __name__ == "__main__":
    one_thread()
    header = ["Constraints", "Mask", "Problems", "Mean return / optimum", "Lowest", "Highest cost / limit"]
    print_table(header, itertools.starmap(row, ROWS))
