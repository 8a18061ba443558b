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


def error_persistence(errors: np.ndarray, dones: np.ndarray, decay: float = 0.9) -> np.ndarray:
    """The variance of a decaying sum of the errors δ, over what it would be if they were uncorrelated.

    A correct critic's errors are pure noise, for which it is 1.

    :param errors: (n_steps, n_envs, n_signals)
    :param dones: (n_steps, n_envs, 1)
    :return: (n_signals,)
    """
    centred, discounts = errors - errors.mean(axis=(0, 1)), decay * ~dones
    actual = np.square(discounted_suffix_sums(centred, discounts)).sum(axis=(0, 1))
    expected = discounted_suffix_sums(np.square(centred, dtype=np.float64), discounts**2).sum(axis=(0, 1))
    return np.divide(actual, expected, out=np.ones_like(actual), where=expected > 0)


def errors_of(advantages: np.ndarray, dones: np.ndarray, decay: float) -> np.ndarray:
    """The errors δ from which ``generalized_advantages`` made these advantages, with γ λ = ``decay``."""
    return advantages - decay * ~dones * np.concatenate([advantages[1:], 0 * advantages[:1]])
