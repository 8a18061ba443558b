"""How far under its limit a cost is steered."""

import numpy as np

from sb3_trust.trust_region.cost_estimate import CostEstimate

#: How much of the running averages each update replaces.
_RATE = 0.05
#: Standard deviations of room at these shares of training. Early on the cost scatters most, and room for that would
#: pin the policy down before it has found the reward. The policy that `learn()` returns needs the most.
_PROGRESS, _ROOM = (0.0, 0.25, 0.5, 0.8, 0.92), (0.0, 0.3, 1.2, 1.2, 2.5)
_MAX_MARGIN = 0.6
#: A scatter this small is mostly noise of the measurement, which the policy hardly follows. It counts by half.
_NEGLIGIBLE = 0.01


class Scatter:
    """Follows how much each cost's estimate moves from one update to the next. It is saved with the model."""

    def __init__(self, n_costs: int) -> None:
        self._previous: np.ndarray | None = None
        self._variance, self._weight = np.zeros(n_costs), 0.0

    def margins(self, estimate: CostEstimate, limits: np.ndarray, progress_remaining: float) -> np.ndarray:
        """Take in an estimate, and return the share of each limit to leave free."""
        costs = estimate.per_episode
        if self._previous is not None:
            # As a share of the limit, or of the cost while that is far above it and moves in larger steps.
            units = np.maximum(limits, np.maximum(np.abs(costs), np.abs(self._previous)))
            change = (costs - self._previous) / np.where(units > 0, units, 1.0)
            if self._weight > _RATE:
                # One stray estimate must not set the margin for dozens of updates.
                change = np.minimum(np.abs(change), 4 * np.maximum(np.sqrt(self._variance), _NEGLIGIBLE))
            self._weight += _RATE * (1 - self._weight)
            self._variance += _RATE / self._weight * (change**2 / 2 - self._variance)
        self._previous = costs
        room = np.interp(1 - progress_remaining, _PROGRESS, _ROOM)
        scatter = np.sqrt(self._variance + estimate.length_error**2)
        return np.minimum(room * scatter**2 / (scatter + _NEGLIGIBLE), _MAX_MARGIN)
