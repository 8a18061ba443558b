"""The temperature of DiscreteSAC: its setting, its target and its bounds."""

import math

import torch as th

from sb3_trust.core.hyperparameters import POSITIVE, Rule

#: ``target_entropy="auto"`` falls between these shares of the entropy of a uniform choice among the valid actions.
FIRST_ENTROPY_SHARE, LAST_ENTROPY_SHARE = 0.7, 0.1
#: The temperature stays between these multiples of the largest reward.
FLOOR, CEILING = 1e-6, 10.0


def initial_temperature(ent_coef: str | float) -> float:
    """The number itself, 1 for ``"auto"``, and 0.1 for ``"auto_0.1"``; NaN for other text."""
    if not isinstance(ent_coef, str):
        return ent_coef
    try:
        return 1.0 if ent_coef == "auto" else float(ent_coef.removeprefix("auto_"))
    except ValueError:
        return math.nan


def is_automatic(ent_coef: str | float) -> bool:
    return isinstance(ent_coef, str) and ent_coef.startswith("auto")


ENT_COEF = Rule(
    "a positive number, 'auto', or 'auto_' and a positive first value",
    lambda value: POSITIVE.accepts(initial_temperature(value)),
)


def entropy_target(setting: str | float, exploration: float, n_actions: int, masks: th.Tensor | None) -> float:
    """The mean entropy to aim for in a batch of states. A state's valid actions limit how much it can have.

    :param exploration: 1 for the first automatic target, and 0 for the last
    :param masks: (batch, n_actions)
    """
    if setting != "auto":
        return float(setting) if masks is None else masks.sum(-1).log().clamp(max=float(setting)).mean().item()
    most = math.log(n_actions) if masks is None else masks.sum(-1).log().mean().item()
    return most * (LAST_ENTROPY_SHARE + exploration * (FIRST_ENTROPY_SHARE - LAST_ENTROPY_SHARE))


def next_temperature(temperature: float, excess_entropy: float, rate: float, reward_scale: float) -> float:
    """One step of gradient descent on log T, whose gradient is the entropy's excess over its target.

    The step does not depend on the rewards' unit, and the bounds follow it. Outside them, T can only move back.
    Before the first reward T does not fall. The values are only noise then, which a low T would turn into habits.

    :param reward_scale: the largest absolute reward so far, or 0
    """
    lowest = min(temperature, FLOOR * reward_scale) if reward_scale else temperature
    highest = max(temperature, CEILING * (reward_scale or 1.0))
    return min(max(temperature * math.exp(-rate * excess_entropy), lowest), highest)
