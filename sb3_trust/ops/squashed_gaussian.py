"""A Gaussian that tanh squashes into (−1, 1)."""

import math

import torch as th

#: Keeps the density finite where tanh rounds to 1. It is SB3's value.
EPSILON = 1e-6


def squashed_sample(mean: th.Tensor, log_std: th.Tensor, noise: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """The action a = tanh(mean + std · noise), and log p(a) = Σ log N(noise) − log std − log(1 − a²).

    :param mean: (batch, n_actions), like ``log_std`` and the standard normal ``noise``
    :return: the actions, and their (batch,) log-probabilities
    """
    actions = th.addcmul(mean, log_std.exp(), noise).tanh()
    slopes = th.addcmul(actions.new_full((), 1 + EPSILON), actions, actions, value=-1)
    normal = noise.square().add_(math.log(2 * math.pi)).sum(dim=1).mul_(-0.5)
    return actions, normal - (log_std + slopes.log()).sum(dim=1)
