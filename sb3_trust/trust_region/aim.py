"""How far under its limit a cost is steered, and how the steps settle before training ends."""

from collections import deque

import numpy as np

from sb3_trust.trust_region.cost_estimate import CostEstimate

#: How much of the running averages each update replaces.
_RATE = 0.05
#: Estimates this many updates apart are compared. Neighbours would miss a cost that wanders slowly.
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


def _room(progress: float, settles: bool) -> float:
    """Standard deviations to leave free at a share of training.

    Early on the cost scatters most, and room for that would pin the policy down before it has found the reward. The
    policy that ``learn()`` returns needs the most, above all where no shorter steps have calmed its cost.
    """
    return float(np.interp(progress, (0.0, 0.25, 0.5, 0.8), (0.0, 0.3, 1.2, 2.0 if settles else 2.5)))


def settling_length(progress: float) -> float:
    """The share of a step to take. Short steps average the noise of several rollouts, in the cost and its gradient."""
    return float(np.interp(progress, _SETTLING, (1.0, _SETTLED)))


class Scatter:
    """Follows how much each cost's estimate moves between updates. It is saved with the model."""

    def __init__(self, n_costs: int) -> None:
        self._previous: deque[np.ndarray] = deque(maxlen=_LAG)
        self._variance, self._weights = np.zeros(n_costs), np.zeros(n_costs)
        self._has_arrived = np.zeros(n_costs, bool)
        self._n_updates = 0

    def margins(self, estimate: CostEstimate, limits: np.ndarray, progress: float, settles: bool) -> np.ndarray:
        """Take in an estimate, and return the share of each limit to leave free.

        :param progress: the share of training that is done
        :param settles: whether the steps shorten towards its end
        """
        self._n_updates += 1
        deviations = _room(max(progress, 0.5 * min(self._n_updates / _MATURE, 1)), settles)
        costs = estimate.per_episode
        # The first descent to a limit is no scatter, so a cost counts from when it has been within its limit.
        self._has_arrived |= costs <= limits
        if self._previous:
            counts = ~np.isnan(self._previous[0])
            earlier = np.where(counts, self._previous[0], costs)
            # As a share of the limit, or of the cost while that is far above it and moves in larger steps.
            units = np.maximum(limits, np.maximum(np.abs(costs), np.abs(earlier)))
            change = np.abs(costs - earlier) / np.where(units > 0, units, 1.0)
            # One stray estimate must not set the margin for dozens of updates.
            most = np.where(self._weights > _RATE, 4 * np.maximum(np.sqrt(self._variance), _NEGLIGIBLE), np.inf)
            self._weights += counts * _RATE * (1 - self._weights)
            rates = counts * _RATE / np.maximum(self._weights, _RATE)
            self._variance += rates * (np.minimum(change, most) ** 2 / 2 - self._variance)
        self._previous.append(np.where(self._has_arrived, costs, np.nan))
        scatter = self._variance / (np.sqrt(self._variance) + _NEGLIGIBLE)
        # The length's error lasts from one update to the next, so the policy follows all of it.
        return np.minimum(deviations * np.hypot(scatter, estimate.length_error), _MAX_MARGIN)
