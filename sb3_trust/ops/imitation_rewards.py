"""Rewards made from a discriminator's logit, log(expert's density / learner's density)."""

import math
from collections.abc import Callable

import torch as th
from torch.nn import functional

#: With D = sigmoid(logit): −log(1 − D), log D, and their sum.
GAIL_REWARDS: dict[str, Callable[[th.Tensor], th.Tensor]] = {
    "positive": functional.softplus,
    "negative": functional.logsigmoid,
    "logit": lambda logits: logits,
}

#: Added to both rates, so that the logit is finite where one side never terminates.
_RATE_FLOOR = 1e-4


def absorbing_logit(expert_rate: float, learner_rate: float) -> float:
    """The best logit for the absorbing state, which each side visits once after every terminal step.

    It is a single state, so the cross-entropy's minimum is known, and needs no training.

    :param expert_rate: the share of the expert's steps that are terminal
    :param learner_rate: that of the learner's
    """
    return math.log((expert_rate + _RATE_FLOOR) / (learner_rate + _RATE_FLOOR))


def absorbing_value(reward: float, gamma: float) -> float:
    """What a terminal step gains from this reward on every later step: γ r / (1 − γ)."""
    return gamma * reward / (1 - gamma)
