"""The likelihood of a Gaussian action that was clipped to its bounds.

Between the bounds it is the density. On a bound it is the whole mass beyond it (Fujita and Maeda 2018). With
z = (action − mean) / std and side = +1 on the upper bound, −1 on the lower and 0 between them:

    log p = −z²/2 − log std − log √(2π)    where side = 0
    log p = log Φ(−side · z)               elsewhere
"""

import math

import numpy as np
import torch as th

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


def clipped_log_prob(mean: th.Tensor, std: th.Tensor, actions: th.Tensor, side: th.Tensor) -> th.Tensor:
    """(batch, dim) to (batch,)."""
    z = (actions - mean) / std
    # In float32 the gradient of log Φ is a difference of two huge numbers far out in the tail.
    mass = th.special.log_ndtr((-side * z).double()).to(z.dtype)
    return th.where(side == 0, -0.5 * z**2 - std.log() - _LOG_ROOT_TWO_PI, mass).sum(-1)


def clipped_log_prob_and_gradients(
    mean: np.ndarray, log_std: np.ndarray, actions: np.ndarray, side: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The same, (batch,), with its gradients with respect to the mean and to log std, each (batch, dim)."""
    from scipy.special import log_ndtr  # too slow to import with the package

    precision = np.exp(-log_std)
    z = (actions - mean) * precision
    log_prob = -0.5 * z * z - (log_std + _LOG_ROOT_TWO_PI)
    pull = z.copy()  # −∂ log p / ∂z
    bound = side != 0
    if bound.any():
        tail = -(side[bound] * z[bound]).astype(np.float64)
        log_prob[bound] = mass = log_ndtr(tail)
        pull[bound] = side[bound] * np.exp(-0.5 * tail * tail - _LOG_ROOT_TWO_PI - mass)
    return log_prob.sum(-1), pull * precision, pull * z - ~bound
