"""Generalised advantage estimation (Schulman et al. 2016)."""

import numpy as np


def discounted_suffix_sums(terms: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """Solve y(t) = terms(t) + discounts(t) y(t + 1), with y = 0 after the end, in log₂(n_steps) passes.

    :param terms: (n_steps, ...)
    :param discounts: (n_steps, ...), broadcastable to ``terms``
    :return: (n_steps, ...) float64
    """
    sums, factors = terms.astype(np.float64), discounts.astype(np.float64)
    span = 1
    while span < len(sums):
        sums[:-span] += factors[:-span] * sums[span:]
        factors[:-span] = factors[:-span] * factors[span:]
        span *= 2
    return sums


def generalized_advantages(
    rewards: np.ndarray, values: np.ndarray, dones: np.ndarray, gamma: float, gae_lambda: float
) -> np.ndarray:
    """A(t) = δ(t) + γ λ A(t + 1) within an episode, where δ(t) = r(t) + γ V(t + 1) − V(t).

    :param rewards: (n_steps, ...); at a time limit it includes γ V(final observation)
    :param values: (n_steps + 1, ...), the last row for the observation after the last step
    :param dones: (n_steps, ...), broadcastable to ``rewards``
    :return: (n_steps, ...) float32
    """
    discounts = gamma * ~dones
    errors = rewards + discounts * values[1:] - values[:-1]
    return discounted_suffix_sums(errors, gae_lambda * discounts).astype(np.float32)
