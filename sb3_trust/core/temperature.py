"""The temperature of the soft learners, which is the weight of the entropy: its setting, its target and its bounds."""

import math
from typing import Any

import torch as th

from sb3_trust.core.hyperparameters import POSITIVE, Rule

#: A learnt temperature stays between these multiples of the rewards' size. A target that is out of reach would
#: otherwise drive it to where it cannot return from.
FLOOR, CEILING = 1e-6, 10.0
#: The last automatic target, as a share of the entropy of a uniform choice among the valid actions.
_LAST_ENTROPY_SHARE = 0.1


def initial_temperature(ent_coef: str | float) -> float:
    """The number itself, 1 for ``"auto"``, and 0.1 for ``"auto_0.1"``; NaN for other text."""
    if not isinstance(ent_coef, str):
        return ent_coef
    try:
        return 1.0 if ent_coef == "auto" else float(ent_coef.removeprefix("auto_"))
    except ValueError:
        return math.nan


def is_automatic(ent_coef: Any) -> bool:
    return isinstance(ent_coef, str) and ent_coef.startswith("auto")


AUTOMATIC = Rule(
    "'auto', with or without a positive start as in 'auto_0.1'",
    lambda value: is_automatic(value) and POSITIVE.accepts(initial_temperature(value)),
)


def entropy_target(
    setting: str | float, exploration: float, n_actions: int, masks: th.Tensor | None, first_share: float = 0.7
) -> float:
    """The mean entropy of Discrete actions to aim for. A state's valid actions limit how much it can have.

    :param exploration: 1 for the first automatic target, and 0 for the last
    :param masks: (batch, n_actions)
    :param first_share: the first automatic target, as a share of the entropy of a uniform choice
    """
    if setting != "auto":
        return float(setting) if masks is None else masks.sum(-1).log().clamp(max=float(setting)).mean().item()
    most = math.log(n_actions) if masks is None else masks.sum(-1).log().mean().item()
    return most * (_LAST_ENTROPY_SHARE + exploration * (first_share - _LAST_ENTROPY_SHARE))


def within_bounds(proposed: float, present: float, reward_size: float) -> float:
    """The next temperature. Outside its bounds it can only move back.

    Before the first reward it does not fall. The values are only noise then, which it would turn into habits.

    :param reward_size: 0 until there has been a reward
    """
    lowest = min(present, FLOOR * reward_size) if reward_size else present
    return min(max(proposed, lowest), max(present, CEILING * (reward_size or 1.0)))
