"""How far under its limit a cost is steered, and how the steps settle before training ends."""

from collections import deque

import numpy as np

from sb3_trust.trust_region.cost_estimate import CostEstimate

#: How much of the running averages each update replaces.
_RATE = 0.05
#: Estimates this many updates apart show a cost that wanders slowly, which neighbours would miss.
_LAG = 4
_MAX_MARGIN = 0.6
#: A scatter this small is mostly noise of the measurement, which the policy hardly follows. It counts by half.
_NEGLIGIBLE = 0.01
#: Steps shorten between these shares of a `learn()` call, down to this share of their length.
_SETTLING, _SETTLED = (0.75, 0.95), 0.25
#: Updates after which training counts as half done at least. A callback may end it long before `total_timesteps`.
_MATURE = 200
#: A call of fewer updates is taken for a slice of a longer run, and does not settle. Nor does one in which no limit has
#: bound a step for so long.
MIN_UPDATES_TO_SETTLE = 20


def _room(progress: float, last: float) -> float:
    """Standard deviations to leave free at a share of training.

    Early on the cost scatters most, and room for that would pin the policy down before it has found the reward.

    :param last: the room for the policy that ``learn()`` returns
    """
    return float(np.interp(progress, (0.0, 0.25, 0.5, 0.8), (0.0, 0.3, 1.0, last)))


def settling_length(progress: float) -> float:
    """The share of a step to take. Short steps average the noise of several rollouts, in the cost and its gradient."""
    return float(np.interp(progress, _SETTLING, (1.0, _SETTLED)))


class Scatter:
    """Follows how much each cost's estimate moves between updates. It is saved with the model."""

    def __init__(self, n_costs: int) -> None:
        self._previous: deque[np.ndarray] = deque(maxlen=_LAG)
        # Row 0 compares neighbouring updates, and row 1 those `_LAG` apart.
        self._variances, self._weights = np.zeros((2, n_costs)), np.zeros((2, n_costs))
        self._has_arrived = np.zeros(n_costs, bool)
        self._n_updates = 0

    def margins(self, estimate: CostEstimate, limits: np.ndarray, progress: float, settles: bool) -> np.ndarray:
        """Take in an estimate, and return the share of each limit to leave free.

        :param progress: the share of training that is done
        :param settles: whether the steps shorten towards its end
        """
        self._observe(estimate.per_episode, limits)
        progress = max(progress, 0.5 * min(self._n_updates / _MATURE, 1))
        near, far = self._variances
        fleeting, wandering = near / (np.sqrt(near) + _NEGLIGIBLE), np.maximum(far - near, 0)
        # Short steps average out what changes with every rollout. A slow wander and the length's error remain.
        lasting = np.hypot(wandering / (np.sqrt(wandering) + _NEGLIGIBLE), estimate.length_error)
        margins = np.hypot(_room(progress, 1.2 if settles else 2.5) * fleeting, _room(progress, 2.2) * lasting)
        return np.minimum(margins, _MAX_MARGIN)

    def _observe(self, costs: np.ndarray, limits: np.ndarray) -> None:
        self._n_updates += 1
        # The first descent to a limit is no scatter, so a cost counts from when it has been within its limit.
        self._has_arrived |= costs <= limits
        if self._previous:
            earlier = np.array([self._previous[-1], self._previous[0]])
            counts = ~np.isnan(earlier)
            earlier = np.where(counts, earlier, costs)
            # As a share of the limit, or of the cost while that is far above it and moves in larger steps.
            units = np.maximum(limits, np.maximum(np.abs(costs), np.abs(earlier)))
            change = np.abs(costs - earlier) / np.where(units > 0, units, 1.0)
            # One stray estimate must not set the margin for dozens of updates.
            most = np.where(self._weights > _RATE, 4 * np.maximum(np.sqrt(self._variances), _NEGLIGIBLE), np.inf)
            self._weights += counts * _RATE * (1 - self._weights)
            rates = counts * _RATE / np.maximum(self._weights, _RATE)
            self._variances += rates * (np.minimum(change, most) ** 2 / 2 - self._variances)
        self._previous.append(np.where(self._has_arrived, costs, np.nan))
