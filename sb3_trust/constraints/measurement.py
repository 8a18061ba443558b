"""What whole episodes show of a policy, and how far under a limit their noise makes a learner aim."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sb3_trust.constraints.estimate import spread_of
from sb3_trust.constraints.ledger import Episode, Ledger

#: The standard errors that are left between the aim and the limit. A normal error exceeds 2.5 of them once in 160.
AIM_ERRORS = 2.5
#: The most of a limit that is left free. A rare cost scatters by more than its limit, and an aim of 0 forbids all risk.
MAX_MARGIN = 0.5
#: Eight equal groups give a variance ratio above this once in a hundred times.
_VARIANCE_RATIO = 2.64


class Measurement(NamedTuple):
    """The arrays hold the return's figure, and then each cost's."""

    n_episodes: int
    length: float
    means: np.ndarray
    #: The standard deviation of one episode.
    spreads: np.ndarray
    #: The part of the standard error that more episodes of this policy would not shrink.
    floors: np.ndarray
    #: The lowest total of any of the episodes.
    lowest: np.ndarray

    def errors(self, n_episodes: float | None = None) -> np.ndarray:
        """The standard errors of the means, or what they would be after that many episodes."""
        return np.hypot(self.spreads / np.sqrt(n_episodes or self.n_episodes), self.floors)

    def leeways(self, confidence: float, n_episodes: float | None = None) -> np.ndarray:
        """How far above, or below, the means the truth may lie, by Student's t."""
        from scipy.special import stdtrit  # slow to import

        return stdtrit(max((n_episodes or self.n_episodes) - 1, 1), confidence) * self.errors(n_episodes)

    def lead_over(self, other: "Measurement", confidence: float) -> np.ndarray:
        """1 where a mean is clearly above the other's, −1 where it is clearly below, and otherwise 0."""
        gaps = self.means - other.means
        return np.sign(gaps) * (np.abs(gaps) > np.hypot(self.leeways(confidence), other.leeways(confidence)))

    def or_higher(self, other: "Measurement") -> "Measurement":
        """For the return and for each cost, the figures of whichever has the higher mean."""
        arrays = (np.where(self.means >= other.means, *pair) for pair in zip(self[2:], other[2:], strict=True))
        return Measurement(min(self.n_episodes, other.n_episodes), self.length, *arrays)

    def units(self, limits: np.ndarray) -> np.ndarray:
        """The size of each limit. One near 0 on a cost that can be negative takes the size of that cost."""
        return np.maximum(np.abs(limits), -self.lowest[1:])

    def margins(self, limits: np.ndarray, n_episodes: float, least: float = 0.0) -> np.ndarray:
        """The room to leave under each limit, if that many episodes are to tell where the cost lies.

        :param least: a share of the limit that is always left
        """
        units = self.units(limits)
        return np.clip(AIM_ERRORS * self.errors(max(n_episodes, 1))[1:], least * units, MAX_MARGIN * units)


def measure(episodes: Sequence[Episode], ledger: Ledger) -> Measurement:
    """Where episodes end by chance, their lengths are most of the noise, and the whole ledger has measured those."""
    totals = np.array([episode.totals for episode in episodes])
    lengths = np.array([episode.length for episode in episodes], float)
    means, lowest, floors, length = totals.mean(axis=0), totals.min(axis=0), np.zeros(totals.shape[1]), lengths.mean()
    if lengths.std() > 0 and (steady := _steady_lengths(lengths, ledger)) is not None:
        rates, length = means / length, steady.mean()
        totals = totals - lengths[:, None] * rates
        means, floors = rates * length, np.abs(rates) * steady.std(ddof=1) / np.sqrt(len(steady))
    spreads = spread_of(np.diff(totals, axis=0))
    # A few episodes without a rare cost do not show that it never occurs, so count one more event's variance.
    spreads[1:] = np.hypot(spreads[1:], ledger.event_sizes() * (lowest[1:] == 0) / np.sqrt(len(totals)))
    return Measurement(len(totals), float(length), means, spreads, floors, lowest)


def _steady_lengths(own: np.ndarray, ledger: Ledger) -> np.ndarray | None:
    """All the lengths so far, if no policy has had an effect on them."""
    lengths = np.array([episode.length for episode in ledger.episodes], float)
    if len(lengths) < 200:
        return None
    groups = lengths[len(lengths) % 8 :].reshape(8, -1)
    is_steady = groups.shape[1] * groups.mean(axis=1).var(ddof=1) < _VARIANCE_RATIO * groups.var(axis=1).mean()
    return lengths if is_steady and abs(own.mean() - lengths.mean()) <= 3 * lengths.std() / np.sqrt(len(own)) else None
