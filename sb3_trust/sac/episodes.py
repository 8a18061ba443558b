"""Keep the whole episodes of one ``learn()`` call, and estimate a policy's return and costs from its own."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sb3_trust.ops.observations import Obs, index_obs

_MOST_EPISODES = 20_000


@dataclass
class Episode:
    #: How many steps each env had taken when it began, or -1 if it was under way before the first
    start: int
    #: Its return, and then each cost
    totals: list[float]
    length: int = 0
    #: The critics' value of its first state, where that is asked for
    start_value: float = 0.0


class Estimate(NamedTuple):
    """Each array holds the return's figure, and then each cost's."""

    n_episodes: int
    length: float
    means: np.ndarray
    #: The standard deviation of one episode
    spreads: np.ndarray
    #: The part of the standard error that more episodes of this policy would not shrink
    floors: np.ndarray

    def errors(self, n_episodes: float | None = None) -> np.ndarray:
        """The standard errors of the means, or what they would be after that many episodes."""
        return np.hypot(self.spreads / np.sqrt(n_episodes or self.n_episodes), self.floors)


class EpisodeLog:
    """Adds up each episode's rewards and costs.

    :param is_fresh: whether the envs have just been reset
    """

    def __init__(self, n_envs: int, is_fresh: bool, n_costs: int) -> None:
        self.time = 0
        self.finished: deque[Episode] = deque(maxlen=_MOST_EPISODES)
        #: While this is set, it gives each new episode its ``start_value``.
        self.state_values: Callable[[Obs], np.ndarray] | None = None
        self._running = [Episode(0 if is_fresh else -1, [0.0] * (1 + n_costs)) for _ in range(n_envs)]

    def add(self, obs: Obs, rewards: np.ndarray, costs: list[list[float]], dones: np.ndarray) -> None:
        """Take in one step of every env, and the observations that it was taken from."""
        self.time += 1
        for env, (episode, reward) in enumerate(zip(self._running, rewards.tolist(), strict=True)):
            if self.state_values is not None and episode.length == 0:
                episode.start_value = self.state_values(index_obs(obs, slice(env, env + 1))).item()
            episode.length += 1
            episode.totals = [total + step for total, step in zip(episode.totals, (reward, *costs[env]), strict=True)]
            if dones[env]:
                self._running[env] = Episode(self.time, [0.0] * len(episode.totals))
                if episode.start >= 0:
                    self.finished.append(episode)

    def since(self, time: int) -> list[Episode]:
        """The episodes that began at that time or later.

        Short episodes end first. So that they do not count too often, those are left out that began after one which
        is still running.
        """
        oldest = min((episode.start for episode in self._running if episode.start >= time), default=self.time)
        return [episode for episode in self.finished if time <= episode.start < oldest]

    def latest(self, n_steps: float, at_least: int) -> list[Episode]:
        """The episodes that hold about that many of the last steps."""
        episodes: list[Episode] = []
        for episode in reversed(self.finished):
            if n_steps <= 0 and len(episodes) >= at_least:
                break
            episodes.append(episode)
            n_steps -= episode.length
        return episodes

    def smallest_costs(self) -> np.ndarray:
        """The least that any recent episode paid of each cost, if it paid at all. It is the size of one rare event."""
        costs = np.array([episode.totals[1:] for episode in self.latest(0, 200) or self._running])
        return np.nan_to_num(costs.min(axis=0, where=costs > 0, initial=np.inf), posinf=0.0)

    def estimate(self, episodes: Sequence[Episode]) -> Estimate:
        """Where episodes end by chance, their lengths are most of the noise, and all of training has measured those."""
        totals = np.array([episode.totals for episode in episodes])
        lengths = np.array([episode.length for episode in episodes], float)
        means, floors, length = totals.mean(axis=0), np.zeros(totals.shape[1]), lengths.mean()
        if (steady := self._steady_lengths(lengths)) is not None:
            rates, length = means / length, steady.mean()
            totals = totals - lengths[:, None] * rates
            means, floors = rates * length, np.abs(rates) * steady.std(ddof=1) / np.sqrt(len(steady))
        variances = totals.var(axis=0, ddof=min(len(totals) - 1, 1))
        # A few episodes without a rare cost do not show that it never occurs, so count one more event's variance.
        variances[1:] += self.smallest_costs() ** 2 / len(totals)
        return Estimate(len(totals), float(length), means, np.sqrt(variances), floors)

    def _steady_lengths(self, own: np.ndarray) -> np.ndarray | None:
        """All the lengths so far, if they vary but no policy has had an effect on them."""
        lengths = np.array([episode.length for episode in self.finished], float)
        if len(lengths) < 200:
            return None
        from scipy.stats import f_oneway  # slow to import

        stretches = np.array_split(lengths, 8)
        if min(map(np.ptp, stretches)) == 0 or f_oneway(*stretches).pvalue < 0.01:
            return None
        return lengths if abs(own.mean() - lengths.mean()) <= 3 * lengths.std() / np.sqrt(len(own)) else None
