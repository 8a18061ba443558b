"""The units in which SAC learns its values."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch as th

from sb3_trust.units.values import next_sizes

#: Env steps between two measurements.
_INTERVAL = 1000
#: A typical reward or cost, in the units in which the critics learn.
_TYPICAL = 0.3
#: The critics can learn a constant in the reward of this many times its spread, and still tell actions apart.
_LEARNABLE_CONSTANT = 3.0


def root_mean_square(values: th.Tensor) -> np.ndarray:
    """That of each column."""
    return np.sqrt(np.square(values.numpy(force=True), dtype=np.float64).mean(axis=0))


def constant_value(rewards: th.Tensor, discounts: th.Tensor) -> float:
    """The value of the part of a constant reward that would drown the rest. For most tasks it is 0.

    The value V of every state explains a reward of V (1 − discount). Where episodes end, it explains little, because
    the constant is then the reward for staying alive. Rewards that never vary have nothing to drown.
    """
    earned, shares = rewards.numpy(force=True).astype(np.float64), 1 - discounts.numpy(force=True).astype(np.float64)
    (value,) = np.linalg.lstsq(shares[:, None], earned, rcond=None)[0]
    explained, spread = np.linalg.norm(value * shares), np.linalg.norm(earned - value * shares)
    if not 1e-5 * explained < spread < explained / _LEARNABLE_CONSTANT:
        return 0.0
    return float(value * (1 - _LEARNABLE_CONSTANT * spread / explained))


@dataclass
class Units:
    """They follow the steps that are replayed now, because the first steps are often far wilder than later ones."""

    #: The size of a step's reward and then of each cost, or 0 while nothing but 0 has been seen
    sizes: list[float]
    steps_until_due: int = 0
    #: The value at which the reward critics started. The reward that it explains does not count in the size.
    level: float = 0.0

    @property
    def reward(self) -> float:
        return self.sizes[0] / _TYPICAL or 1.0

    @property
    def costs(self) -> list[float]:
        return [size / _TYPICAL or 1.0 for size in self.sizes[1:]]

    def update(self, sizes: Sequence[float]) -> None:
        """A rare reward or cost is measured with much noise, which the last size damps."""
        rates = np.where(np.array(self.sizes) > 0, 0.6 * (np.array(sizes) > 0), 1.0)
        self.sizes = next_sizes(self.sizes, np.array(sizes)[:, None], rates)
        self.steps_until_due = _INTERVAL
