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


def allowed_actions(problem, masked=True):
    """(state, action). State s forbids action s, counted round."""
    n_states, n_actions = problem.rewards.shape
    return (np.arange(n_actions) != np.arange(n_states)[:, None] % n_actions) | (not masked)


class MaskedTabularEnv(TabularEnv):
    """Fails on an action that its mask forbids."""

    def __init__(self, problem):
        super().__init__(problem)
        self._allowed = allowed_actions(problem)

    def action_masks(self):
        return self._allowed[self.state]

    def step(self, action):
        assert self.action_masks()[action], f"action {action} is masked in state {self.state}"
        return super().step(action)


def make_env(problem, masked):
    return TimeLimit((MaskedTabularEnv if masked else TabularEnv)(problem), 25)


def _distances(learnt, solve):
    exact = solve(GAMMA, TEMPERATURE)
    others = learnt, solve(0, TEMPERATURE), solve(GAMMA, 2 * TEMPERATURE)
    return Distances(*(total_variation(exact, other) for other in others))


def single_task_distances(algorithm, seed, steps, masked=False, **kwargs):
    problem = problem_for(seed)
    allowed, env = allowed_actions(problem, masked), DummyVecEnv([partial(make_env, problem, masked)] * 8)
    settings = SETTINGS | kwargs | {"use_masking": masked}
    model = algorithm("MlpPolicy", env, ent_coef=TEMPERATURE, train_freq=1, seed=seed, **settings).learn(steps)
    return _distances(
        model.policy.action_probabilities(STATES, allowed), partial(soft_policy, problem, allowed=allowed)
    )


def distral_problems(alpha, seed, masked):
    """Two tasks with the same moves and different rewards.

    The distilled policy amplifies a near tie between actions; at alpha = 1 it makes it a hard choice, which no finite
    sample decides. So problems are drawn until the exact solution withstands noise of 0.02 in the rewards.
    """
    rng = np.random.default_rng(seed)
    while True:
        first, other = (problem_for(draw) for draw in rng.integers(10**6, size=2))
        problems = [first, replace(first, rewards=other.rewards)]
        solve = partial(
            distral_policies, gamma=GAMMA, alpha=alpha, beta=1 / TEMPERATURE, allowed=allowed_actions(first, masked)
        )
        exact = solve(problems)
        noises = (sign * noise for noise in rng.normal(0, 0.02, (2, *first.rewards.shape)) for sign in (1, -1))
        shaken = ([replace(problem, rewards=problem.rewards + noise) for problem in problems] for noise in noises)
        if all(total_variation(exact, solve(each)) < 0.1 for each in shaken):
            return problems


def distral_distances(alpha, seed, steps, masked=False):
    problems = distral_problems(alpha, seed, masked)
    allowed, tasks = allowed_actions(problems[0], masked), [make_env(problem, masked) for problem in problems]
    # The task policies all but drop some actions, whose values the warm-up has to measure.
    settings = SETTINGS | {"learning_starts": steps // 2, "train_freq": 8, "learning_rate": lambda left: 0.03 * left}
    # The visit counts of the default window, 40 episodes a task, are too noisy for this tolerance.
    settings |= {"distillation_window": steps // 8, "use_masking": masked}
    model = DistralSoftQ("MlpPolicy", tasks, alpha=alpha, beta=1 / TEMPERATURE, seed=seed, **settings).learn(steps)
    views = model.task_policy(0), model.task_policy(1), model.distilled_policy
    learnt = np.array([view.action_probabilities(STATES, allowed) for view in views])
    return _distances(
        learnt, lambda gamma, temperature: distral_policies(problems, gamma, alpha, 1 / temperature, allowed)
    )
