"""Held-out demonstrations, which tell BC when it starts to learn an expert's noise by heart."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_trust.core.actor_critic import masked
from sb3_trust.imitation.likelihood import Samples
from sb3_trust.units.scaling import box_scales

#: With fewer held-out episodes than this, one unusual episode could not be told from overfitting.
_FEWEST_EPISODES = 3


def validation_mask(lengths: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Which steps to hold out: whole episodes if some come close to the fraction, and otherwise single steps.

    Neighbouring steps are alike, so only whole episodes give an honest error. At least one step is left for training.
    """
    n_steps = int(lengths.sum())
    wanted = min(round(fraction * n_steps), n_steps - 1)
    order = rng.permutation(len(lengths))
    totals = np.cumsum([0, *lengths[order[:-1]]])
    count = np.abs(totals - wanted).argmin()
    if abs(totals[count] - wanted) <= min(wanted, n_steps - wanted) / 2:
        return np.isin(np.arange(len(lengths)), order[:count]).repeat(lengths)
    return rng.permutation(n_steps) < wanted


class Validation:
    """A split of the steps, and the lowest error seen on its held-out part."""

    def __init__(self, lengths: np.ndarray, fraction: float, seed: int) -> None:
        if fraction * len(lengths) < _FEWEST_EPISODES - 0.5:
            lengths = np.ones(lengths.sum(), int)
        mask = validation_mask(lengths, fraction, np.random.default_rng(seed))
        self.training, self.held_out = np.flatnonzero(~mask), np.flatnonzero(mask)
        self._episodes = np.unique(np.arange(len(lengths)).repeat(lengths)[mask], return_inverse=True)[1]
        self._lowest: np.ndarray | None = None
        self._has_overfitted = False

    def is_as_good_as_any(self, errors: np.ndarray) -> bool:
        """Take an epoch's errors on the held-out steps, and tell whether it is not clearly worse than the best one.

        Errors on a few episodes are noisy, and the lowest often falls on an early epoch by luck. So an epoch counts as
        worse only if the episodes agree: their mean rise must exceed two standard errors. After that, only a new
        lowest error counts as good again.
        """
        errors = np.bincount(self._episodes, errors) / np.bincount(self._episodes)
        if self._lowest is None or errors.mean() <= self._lowest.mean():
            self._lowest, self._has_overfitted = errors, False
        elif len(rises := errors - self._lowest) > 1:
            self._has_overfitted |= bool(rises.mean() > 2 * rises.std(ddof=1) / np.sqrt(len(rises)))
        return not self._has_overfitted


def action_errors(policy: ActorCriticPolicy, batch: Samples) -> th.Tensor:
    """Each step's squared distance from the expert's action to the policy's, or to its probabilities.

    The likelihood would be a poor judge, since it prefers a vague policy to an accurate one that is a little too sure.
    """
    space, distribution = policy.action_space, masked(policy.get_distribution(batch.observations), batch.masks)
    parts: Any = distribution.distribution
    if isinstance(space, spaces.Box):
        actions = distribution.mode()
        if policy.squash_output:
            return (actions - batch.actions).square().sum(1)
        low, high, unit = (
            th.as_tensor(np.float32(array).ravel()).to(actions)
            for array in (space.low, space.high, box_scales(space)[1])
        )
        return ((actions.clamp(low, high) - batch.actions) / unit).square().sum(1)
    if isinstance(space, spaces.MultiBinary):
        return (parts.probs - batch.actions).square().sum(1)
    parts, taken = parts if isinstance(parts, list) else [parts], batch.actions.long().reshape(len(batch.actions), -1)
    wanted = [
        th.nn.functional.one_hot(column, part.probs.shape[1]) for part, column in zip(parts, taken.T, strict=True)
    ]
    return (th.cat([part.probs for part in parts], 1) - th.cat(wanted, 1)).square().sum(1)
