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

#: Constraints, problems, and arguments other than the defaults. With gamma 0 the learner does not look ahead.
ROWS = [(1, 16, {}), (3, 5, {}), (3, 5, {"cost_gae_lambda": 0.6}), (1, 2, {"gamma": 0.0})]


def limits_of(problem: tabular.Problem) -> np.ndarray:
    return 0.7 * tabular.evaluate(problem, tabular.best_policy(problem))[1]


def feasible_seeds(n_costs: int) -> Iterator[int]:
    for seed in itertools.count():
        problem = tabular.random_problem(seed, n_costs=n_costs)
        if tabular.best_policy(problem, limits_of(problem)) is not None:
            yield seed


def run(seed: int, n_costs: int, arguments: dict) -> list[float]:
    """The return as a share of the optimum, and the worst cost as a share of its limit."""
    problem = tabular.random_problem(seed, n_costs=n_costs)
    limits = limits_of(problem)
    env = make_vec_env(lambda: tabular.TabularEnv(problem), 8)
    cost_limit = dict(zip(problem.cost_keys, limits, strict=True))
    model = CPO("MlpPolicy", env, n_steps=512, cost_limit=cost_limit, seed=seed, device="cpu", **arguments)
    reward, costs = tabular.evaluate(problem, tabular.policy_table(model.learn(300_000)))
    return [reward / tabular.evaluate(problem, tabular.best_policy(problem, limits))[0], (costs / limits).max()]


def row(n_costs: int, n_problems: int, arguments: dict) -> list[object]:
    label = ", ".join(f"{name}={value}" for name, value in arguments.items()) or "defaults"
    seeds = itertools.islice(feasible_seeds(n_costs), n_problems)
    runs = [cached(f"safe_tabular/{n_costs}-{label}-{s}", partial(run, s, n_costs, arguments)) for s in seeds]
    returns, costs = np.array(runs).T
    return [n_costs, label, n_problems, f"{returns.mean():.3f}", f"{returns.min():.3f}", f"{costs.max():.3f}"]


if __name__ == "__main__":
    one_thread()
    header = ["Constraints", "Settings", "Problems", "Mean return / optimum", "Lowest", "Highest cost / limit"]
    print_table(header, itertools.starmap(row, ROWS))
