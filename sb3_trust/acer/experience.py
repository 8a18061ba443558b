"""A summary of all the steps that a model has seen, and the settings that follow from it."""

import math
from dataclasses import dataclass

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_trust.units.values import next_sizes

#: The entropy bonus's share of the critic's errors is this number over the steps seen, within `_ENTROPY_SHARES`.
_EXPLORING_STEPS = 500
_ENTROPY_SHARES = 0.005, 0.1
_LONGEST_HORIZON = 1000


@dataclass
class Experience:
    """Unlike ``num_timesteps``, it goes on counting in a further call of ``learn``."""

    n_steps: int = 0
    n_terminals: int = 0
    reward_size: float = 0.0

    def add(self, rewards: np.ndarray, terminals: np.ndarray) -> None:
        self.n_steps += rewards.size
        self.n_terminals += int(np.count_nonzero(terminals))
        (self.reward_size,) = next_sizes([self.reward_size], rewards.reshape(1, -1), rewards.size / self.n_steps)

    def units(self, gamma: float, normalizer: VecNormalize | None) -> tuple[float, float]:
        """The typical size of a reward, and so of an advantage, and that of the differences between states' values."""
        n_steps, unit = max(self.n_steps, 1), self.reward_size
        if normalizer is not None and normalizer.norm_reward:
            unit = float(normalizer.normalize_reward(np.array(unit)))
        unit = unit or 1.0
        # A sum of n rewards that vary independently has √n times their spread.
        horizon = 1 / max(1 - gamma * (1 - self.n_terminals / n_steps), 1 / _LONGEST_HORIZON)
        return unit, unit * math.sqrt(horizon)

    def entropy_share(self, is_discrete: bool) -> float:
        """The weight of the entropy bonus, as a share of the spread of the critic's errors.

        A discrete action that is dropped on noisy evidence is never tried again, so the share starts high. A Gaussian
        keeps trying its mean's neighbours, and its entropy has no upper bound, so a large bonus would only widen it.
        """
        least, most = _ENTROPY_SHARES
        return min(max(least, _EXPLORING_STEPS / max(self.n_steps, 1)), most) if is_discrete else least
