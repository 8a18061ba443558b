"""Train the soft Q-learners on tabular problems, and measure how far they end from the exact policies."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_trust.soft_q import DistralSoftQ
from tests.exact.soft import distral_policies, soft_policy, total_variation
from tests.exact.tabular import TabularEnv, random_problem

GAMMA, TEMPERATURE, STATES = 0.8, 0.25, np.arange(5)
SETTINGS = {
    "gamma": GAMMA,
    "learning_rate": lambda remaining: 0.02 * remaining**2,
    "tau": 0.1,
    "batch_size": 128,
    "policy_kwargs": {"net_arch": [32]},
}


class Distances(NamedTuple):
    """Total variation from the exact solution, in the worst state of the worst policy."""

    learnt: float
    #: Of the solution for gamma = 0
    myopic: float
    #: Of the solution for twice the temperature
    hotter: float


def problem_for(seed):
    """Its episodes end only at a time limit, and each state comes up often enough to be measured."""
    problem = random_problem(seed, n_states=len(STATES), n_actions=3, stop=0.0)
    return replace(problem, transitions=0.8 * problem.transitions + 0.2 / len(STATES))


def make_env(problem, env_class=TabularEnv):
    return TimeLimit(env_class(problem), 25)


def single_task_distances(algorithm, seed, steps, **kwargs):
    problem = problem_for(seed)
    env = DummyVecEnv([partial(make_env, problem)] * 8)
    model = algorithm("MlpPolicy", env, ent_coef=TEMPERATURE, train_freq=1, seed=seed, **SETTINGS | kwargs).learn(steps)
    exact = soft_policy(problem, GAMMA, TEMPERATURE)
    others = soft_policy(problem, 0, TEMPERATURE), soft_policy(problem, GAMMA, 2 * TEMPERATURE)
    return Distances(*(total_variation(exact, each) for each in (model.policy.action_probabilities(STATES), *others)))


def distral_distances(alpha, seed, steps):
    """Two tasks with the same moves and different rewards."""
    first = problem_for(seed)
    problems = [first, replace(first, rewards=problem_for(seed + 100).rewards)]
    beta, tasks = 1 / TEMPERATURE, [make_env(problem) for problem in problems]
    # The task policies all but drop some actions, whose values the warm-up has to measure.
    model = DistralSoftQ(
        "MlpPolicy", tasks, alpha=alpha, beta=beta, learning_starts=steps // 2, train_freq=4, seed=seed, **SETTINGS
    ).learn(steps)
    views = model.task_policy(0), model.task_policy(1), model.distilled_policy

    def solution(gamma, beta):
        policies, distilled = distral_policies(problems, gamma, alpha, beta)
        return np.array([*policies, distilled])

    exact, learnt = solution(GAMMA, beta), np.array([view.action_probabilities(STATES) for view in views])
    return Distances(*(total_variation(exact, each) for each in (learnt, solution(0, beta), solution(GAMMA, beta / 2))))
