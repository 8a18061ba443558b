"""The Retrace return (Munos et al. 2016)."""

import numpy as np


def retrace(
    rewards: np.ndarray,
    q_values: np.ndarray,
    next_values: np.ndarray,
    traces: np.ndarray,
    discounts: np.ndarray,
    ends: np.ndarray,
) -> np.ndarray:
    """Qret(t) = r(t) + γ(t) [c(t+1) (Qret(t+1) − Q(t+1)) + V(t+1)], backwards in time.

    Every argument has the shape (n_steps, n_runs).

    :param q_values: Q of the action taken
    :param next_values: V of the observation that truly followed the step
    :param traces: c, the share of a step's correction that passes to the step before it
    :param discounts: γ, and 0 at a terminal step
    :param ends: true where the next row does not continue the episode; the last row always counts as an end
    """
    corrections = rewards + discounts * next_values - q_values
    decays = discounts[:-1] * traces[1:] * ~ends[:-1]
    later = corrections[-1]
    for correction, decay in zip(corrections[-2::-1], decays[::-1], strict=True):
        correction += decay * later
        later = correction
    return q_values + corrections
