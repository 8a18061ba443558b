"""Estimate the present policy's cost per episode, without waiting for whole episodes.

The method is the actuary's life table. With a the age of an episode in steps,

    cost per episode = Σₐ P(an episode reaches age a) · (the mean cost of a step at age a).

Every step counts at its own age, so it does not matter where in an episode the cost falls, how rollouts cut the
episodes, or how uneven their lengths are. Each age's cost comes from the newest period that saw that age, so it does
not lag. The chances of reaching each age are the noisier part, and come from as many periods as show no change in them.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from sb3_trust.constraints.ledger import UNKNOWN, Period

#: How many periods, and how many episodes, are remembered. With 100, a kind of episode that is one in twenty is
#: almost always among them.
MEMORY = 100
#: The standard errors by which the mean length must move to count as a change. Lengths are skewed, and the question
#: is asked at every update, so the usual two would raise many false alarms.
CHANGE = 4.0


@dataclass(frozen=True)
class CostEstimate:
    #: (n_costs,)
    per_episode: np.ndarray
    #: (n_costs,): the standard error that comes from the few episodes in the newest period.
    error: np.ndarray
    episode_length: float
    #: The standard error of the length, as a share of it. Unlike ``error``, it carries over from update to update.
    length_error: float
    #: ``False`` until an episode has ended. The length is then a guess: twice the steps so far.
    measured: bool


class CostEstimator:
    """Keeps the life table."""

    def __init__(self, n_costs: int) -> None:
        # A row for each age: the steps last seen at that age, the chance that such a step is the last, and its costs.
        self._table = np.zeros((0, 2 + n_costs))
        # Newest first, each period's stretches of episodes, as from `_stretches`.
        self._periods: deque[np.ndarray] = deque(maxlen=MEMORY)
        self._episodes: deque[list[float]] = deque(maxlen=MEMORY)

    def update(self, period: Period) -> CostEstimate:
        known = period.ages != UNKNOWN
        self._episodes.extend(period.episodes.tolist())
        if known.any():
            self._enter_costs(period.ages[known], period.costs[known])
            self._periods.appendleft(_stretches(period))
        if not self._periods:
            nothing = np.zeros(period.costs.shape[-1])
            return CostEstimate(nothing, nothing, 1.0, 0.0, measured=False)
        episodes = np.reshape(self._episodes, (-1, period.episodes.shape[1]))
        # The largest difference is left out, since it may be the very jump that is looked for.
        spread = float(spread_of(np.sort(np.abs(np.diff(episodes[:, 0])))[:-1]))
        self._table[:, 1], n_pooled = self._steady_hazards(spread)
        visits = _visits(self._table[:, 1])
        length, costs = float(visits.sum()), visits @ self._table[:, 2:]
        n_newest = length / (visits**2 / np.maximum(self._table[:, 0], 1)).sum()
        # What an episode pays only for being long is part of the length's error.
        residuals = episodes[:, 1:] - episodes[:, :1] * costs / length
        error = spread_of(np.diff(residuals, axis=0)) / np.sqrt(max(n_newest, 1))
        return CostEstimate(costs, error, length, spread / np.sqrt(max(n_pooled, 1)) / length, bool(self._episodes))

    def _enter_costs(self, ages: np.ndarray, costs: np.ndarray) -> None:
        self._table = np.pad(self._table, ((0, max(ages.max() + 1 - len(self._table), 0)), (0, 0)))
        seen, rows, counts = np.unique(ages, return_inverse=True, return_counts=True)
        self._table[seen, 0] = counts
        self._table[seen, 2:] = np.transpose([np.bincount(rows, column) / counts for column in costs.T])

    def _steady_hazards(self, spread: float) -> tuple[np.ndarray, float]:
        """Each age's chance of ending, over a window that doubles while its mean length agrees with all narrower ones.

        :param spread: the standard deviation of the lengths
        :return: the chances, and how many episodes' worth of steps the window holds
        """
        periods, n_ages, size = list(self._periods), len(self._table), 1
        narrower: list[tuple[float, int]] = []
        while True:
            first, stop, ended, count = np.concatenate(periods[:size]).T
            present = np.cumsum(np.bincount(first, count, n_ages + 1) - np.bincount(stop, count, n_ages + 1))[:-1]
            ends = np.bincount(stop - 1, ended * count, n_ages)
            hazards = np.where(present > 0, ends / np.maximum(present, 1), self._table[:, 1])
            length, n_steps = float(_visits(hazards).sum()), int(present.sum())
            if any(
                abs(length - other) > CHANGE * spread * np.sqrt(max(length, other) / steps) + 1e-9
                for other, steps in narrower
            ):
                break
            accepted = hazards, n_steps / length
            if size >= len(periods):
                break
            narrower.append((length, n_steps))
            size *= 2
        return accepted

    def get_state(self) -> dict[str, Any]:
        periods = [period.tolist() for period in self._periods]
        return {"table": self._table.tolist(), "periods": periods, "episodes": list(self._episodes)}

    def set_state(self, state: dict[str, Any]) -> None:
        self._table = np.reshape(state["table"], (-1, self._table.shape[1]))
        self._periods = deque(map(np.array, state["periods"]), MEMORY)
        self._episodes = deque(state["episodes"], MEMORY)


def _stretches(period: Period) -> np.ndarray:
    """The period's unbroken stretches of episodes, in rows of (first age, last age + 1, whether it ended, count)."""
    ages, dones = period.ages.T, period.dones.T
    known = ages != UNKNOWN
    goes_on = known[:, :-1] & (ages[:, 1:] == ages[:, :-1] + 1)
    starts, stops = known & ~np.pad(goes_on, ((0, 0), (1, 0))), known & ~np.pad(goes_on, ((0, 0), (0, 1)))
    rows, counts = np.unique(np.column_stack([ages[starts], ages[stops] + 1, dones[stops]]), axis=0, return_counts=True)
    return np.column_stack([rows, counts])


def _visits(hazards: np.ndarray) -> np.ndarray:
    """How often an episode takes a step at each age. One that outlives the table is taken to last as long again."""
    survival = np.cumprod(1 - hazards)
    return np.concatenate([[1.0], survival[:-1]]) + survival[-1]


def spread_of(differences: np.ndarray) -> np.ndarray:
    """A standard deviation from the differences between neighbouring samples, to which a trend adds little."""
    return np.sqrt(np.square(differences).sum(axis=0) / max(2 * len(differences), 1))
