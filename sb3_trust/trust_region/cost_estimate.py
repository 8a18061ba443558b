"""Estimate the present policy's cost per episode, as the cost per step times the length of an episode.

The cost per step comes from the newest steps, so it does not lag. The length is what makes the mean of finished
episodes noisy, so it is averaged over as many rollouts as show no change in it.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

#: The most rollouts that any average looks back over.
_MEMORY = 256
#: Standard errors by which two periods' mean lengths must differ to count as a change.
_CHANGE = 4.0


@dataclass(frozen=True)
class CostEstimate:
    #: (n_costs,)
    per_episode: np.ndarray
    episode_length: float
    #: The standard error of the length, as a share of it.
    length_error: float
    #: ``False`` until an episode has ended: the length is then a guess.
    measured: bool


class CostEstimator:
    """It is saved with the model."""

    def __init__(self) -> None:
        # Newest first: each rollout's costs per step, and the count, sum and sum of squares of its episodes' lengths.
        self._rates: deque[list[float]] = deque(maxlen=_MEMORY)
        self._lengths: deque[list[float]] = deque(maxlen=_MEMORY)

    def update(self, costs: np.ndarray, lengths: Sequence[int], ages: np.ndarray) -> CostEstimate:
        """Take in a rollout.

        :param costs: (n_steps, n_envs, n_costs)
        :param lengths: of the episodes that ended in it
        :param ages: (n_envs,): steps so far in the episodes that go on
        """
        self._rates.appendleft(costs.mean(axis=(0, 1)).tolist())
        if lengths:
            self._lengths.appendleft([len(lengths), sum(lengths), sum(length**2 for length in lengths)])
        if self._lengths:
            length, error = _steady_length(np.array(self._lengths, float), ages)
        else:
            length, error = 2.0 * float(ages.max()), 0.0
        # A rollout shorter than an episode may see only its cheap part, so the rate covers a whole episode's steps.
        rates = list(self._rates)[: max(1, round(length / len(costs)))]
        return CostEstimate(np.mean(rates, axis=0) * length, length, error / length, measured=bool(self._lengths))


def _steady_length(moments: np.ndarray, ages: np.ndarray) -> tuple[float, float]:
    """The mean length and its standard error, over a window that doubles until its two halves disagree."""
    totals = moments.cumsum(axis=0)
    size = 1
    while size < len(totals):
        wider = min(2 * size, len(totals))
        new, old = totals[size - 1], totals[wider - 1] - totals[size - 1]
        variance = (_scatter(new) + _scatter(old)) / max(new[0] + old[0] - 2, 1)
        if abs(new[1] / new[0] - old[1] / old[0]) > _CHANGE * np.sqrt(variance / new[0] + variance / old[0]) + 1e-9:
            break
        size = wider
    count, total, _ = totals[size - 1]
    mean, deviation = total / count, np.sqrt(_scatter(totals[size - 1]) / max(count - 1, 1))
    # Long episodes end late. Where those still running have already outlasted the others, the window is stale.
    # A few ages have a long tail, hence the wider bound.
    if ages.mean() > mean + 2 * _CHANGE * deviation / np.sqrt(len(ages)):
        return float(ages.mean()), float(deviation)
    return float(mean), float(deviation / np.sqrt(count))


def _scatter(moments: np.ndarray) -> float:
    """The sum of squared deviations from the mean."""
    count, total, squares = moments
    return max(squares - total**2 / count, 0.0)
