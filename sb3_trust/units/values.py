"""The typical size of rewards, costs or returns, which is the unit in which a critic learns them.

Adam moves a weight by about the learning rate, whatever the targets' size. To reach returns in the hundreds, a network
would saturate its hidden layers, and returns near 0.01 would drown in its jitter (van Hasselt et al. 2016).
"""

from collections.abc import Sequence

import numpy as np


def next_sizes(sizes: Sequence[float], values: np.ndarray, rate: float | np.ndarray) -> list[float]:
    """The running root mean square of each signal, after one more batch.

    :param sizes: those so far, or none before the first batch
    :param values: (n_signals, n_samples)
    :param rate: the batch's weight, from 0 to 1
    """
    squares = np.einsum("ij,ij->i", values, values, dtype=np.float64) / values.shape[1]
    return np.sqrt((1 - rate) * np.square(sizes) + rate * squares if sizes else squares).tolist()
