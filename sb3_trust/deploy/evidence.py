"""What episodes show about a mean cost, and when there are enough of them.

Every rule here only gets stricter when a cost rises, and none has a unit.
"""

import math
from dataclasses import dataclass

import numpy as np

from sb3_trust.ops.mean_bound import bound_exceeds, mean_upper_bound, samples_needed

#: Without ``max_cost``, an episode is taken to cost at most so many limits, or so many of the dearest episode.
_LIMITS, _EPISODES = 20.0, 3.0
#: Where the dearest step, kept up for a whole episode, comes to more limits than this, a verdict would take thousands
#: of episodes and still hang on a few rare steps. It is better to ask for ``max_cost``.
_WILDEST_GUESS = 200.0
#: A guess waits for this many episodes, in which whatever happens once in a hundred is all but sure to appear.
ENOUGH_TO_GUESS = 500
_FIRST_LOOK = 16
#: How sure it must be that more episodes are of no use. Giving up never makes a false certificate.
_SURE = 0.999


@dataclass(frozen=True)
class Look:
    """A number of episodes at which the bounds are computed, and the chance of an error that they may take there."""

    size: int
    error: float


def plan_looks(n_episodes: int | None, max_episodes: int, error: float) -> list[Look]:
    """One look for a given number. Otherwise the sizes double, and the last look gets half of the error."""
    sizes = [n_episodes or max_episodes]
    while n_episodes is None and sizes[0] >= 2 * _FIRST_LOOK:
        sizes.insert(0, math.ceil(sizes[0] / 2))
    *early, last = sizes
    return [*(Look(size, error / 2 / len(early)) for size in early), Look(last, error / 2 if early else error)]


class Evidence:
    """The episodes' costs under one key.

    :param maximum: the most that an episode can cost, if that is known
    :param sustained: the dearest step, other than an episode's last, times the length of the longest episode
    """

    def __init__(self, key: str, costs: np.ndarray, limit: float, maximum: float | None, sustained: float) -> None:
        self.key, self.limit, self.is_guessed = key, limit, maximum is None
        self.mean, self._is_signed = float(costs.mean()), bool(costs.min() < 0)
        self._is_wild = self.is_guessed and sustained > _WILDEST_GUESS * limit > 0
        if maximum is None:
            # A limit gives a guess its scale only for costs that start from 0.
            costs = np.maximum(costs, 0)
            maximum = max(_LIMITS * limit, _EPISODES * float(costs.max()), sustained) if limit > 0 else math.inf
        self._costs, self.maximum = costs, maximum

    def upper_bound(self, error: float) -> float:
        return mean_upper_bound(self._costs, self.maximum, 1 - error)

    def is_hopeless(self, last: Look) -> bool:
        """Whether the last look would fail, even if every episode until then cost the least that the mean can be."""
        least = -mean_upper_bound(-self._costs, -min(float(self._costs.min()), 0.0), _SURE)
        best_case = np.append(self._costs, np.full(last.size - len(self._costs), least))
        return self._is_wild or bound_exceeds(best_case, self.maximum, 1 - last.error, self.limit)

    def assumption(self) -> str:
        negative = ", and a negative total counts as 0" * self._is_signed
        return (
            f"Assumed for {self.key!r}: no episode costs more than {self.maximum:.4g}{negative}. "
            "Pass max_cost to replace this assumption."
        )

    def reason_for_failure(self, confidence: float, n_keys: int) -> str:
        key, limit, ask = repr(self.key), self.limit, "Pass max_cost, the most that one episode can cost."
        if self.mean > limit:
            return f"{key} is over its limit: its mean is {self.mean:.4g}, and the limit is {limit:g}."
        if self._is_wild:
            return f"A whole episode of its dearest step would put {key} too far over its limit for a guess. {ask}"
        if self.mean == limit:
            return f"{key} is at its limit of {limit:g}, so no number of episodes could show that it is within it."
        if self.is_guessed and (limit <= 0 or self._is_signed):
            return f"With a negative cost or limit, or a limit of 0, no guess at the worst {key} is sound. {ask}"
        chance = f"{key} was within its limit, but that could be chance."
        stricter = 1 - (1 - confidence) / 5
        needed = 1.1 * samples_needed(self._costs, self.maximum, 1 - (1 - stricter) / n_keys, limit)
        if math.isinf(needed):
            return chance
        step = 10 ** max(len(str(int(needed))) - 2, 0)  # two significant digits
        count = math.ceil(needed / step) * step
        return (
            f"{chance} Train with more room, or run more episodes. Each call adds to the chance of a false pass, so "
            f"make a second one stricter: n_eval_episodes={count}, confidence={stricter:.10g}."
        )


def gain_lower_bound(gains: np.ndarray, error: float) -> float:
    """A bound on the mean of paired differences. It assumes no loss beyond three times the largest one seen."""
    return 0.0 - mean_upper_bound(-gains, _EPISODES * float(np.abs(gains).max()), 1 - error)
