"""Exact soft-optimal policies of tabular problems: for one task, and Distral's for several."""

import numpy as np
from scipy.special import softmax

from tests.exact.tabular import visits


def soft_q(problem, gamma, temperature, log_prior=0.0, q=0.0):
    """Soft value iteration, from `q`. A log prior of -inf, (state, action), forbids an action."""
    q = q + np.zeros_like(problem.rewards)
    while True:
        values = temperature * np.logaddexp.reduce(log_prior + q / temperature, axis=1)
        q, before = problem.rewards + gamma * (1 - problem.stop) * problem.transitions @ values, q
        if np.abs(q - before).max() < 1e-5:
            return q


def soft_policy(problem, gamma, temperature, allowed=True):
    log_prior = np.where(allowed, 0, -np.inf)
    return softmax(log_prior + soft_q(problem, gamma, temperature, log_prior) / temperature, axis=1)


def distral_policies(problems, gamma, alpha, beta, allowed=True, rounds=200):
    """Alternate each task's soft value iteration with a distilled policy in proportion to the discounted visits.

    Returns (policy, state, action): the tasks' policies, and last the distilled one.
    """
    distilled = np.full_like(problems[0].rewards, 1 / problems[0].rewards.shape[1])
    values = [0.0] * len(problems)
    for _ in range(rounds):
        log_prior = np.where(allowed, alpha * np.log(np.maximum(distilled, 1e-300)), -np.inf)
        values = [soft_q(problem, gamma, 1 / beta, log_prior, q) for problem, q in zip(problems, values, strict=True)]
        policies = softmax(log_prior + beta * np.array(values), axis=2)
        counts = sum(visits(problem, policy, gamma) for problem, policy in zip(problems, policies, strict=True))
        distilled, before = counts / counts.sum(axis=1, keepdims=True), distilled
        if np.abs(distilled - before).max() < 1e-4:
            break
    return np.array([*policies, distilled])


def total_variation(first, second):
    """The distance between two policies in the state where they differ most."""
    return float(np.abs(first - second).sum(axis=-1).max() / 2)
