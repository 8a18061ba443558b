"""Read the reward and the costs of every step, and sort the steps into episodes."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_trust._alerts import warn
from sb3_trust.core.costs import read_cost
from sb3_trust.core.outcome import MOST_EPISODES

#: The age of an episode whose start was not seen.
UNKNOWN = -1


@dataclass(frozen=True)
class Period:
    """The steps between two updates. Arrays are (n_steps, n_envs, ...) unless they say otherwise."""

    costs: np.ndarray
    dones: np.ndarray
    #: How many steps of its episode came before each step, or ``UNKNOWN``.
    ages: np.ndarray
    #: (n_episodes, 1 + n_keys): the length and the costs of each episode that ended.
    episodes: np.ndarray


class Episode(NamedTuple):
    #: The ledger's ``time`` when it began.
    start: int
    length: int
    #: Its return, and then each cost.
    totals: list[float]
    env: int


class Ledger:
    """Adds up the steps by episode.

    :param keys: the ``info`` keys of the costs
    :param window: how many of the latest episodes the logs average over
    """

    def __init__(self, keys: Sequence[str], window: int | None) -> None:
        self.keys = list(keys)
        #: How many steps each env has taken.
        self.time = 0
        self.episodes: deque[Episode] = deque(maxlen=MOST_EPISODES)
        #: The costs of the episodes in the logs, and all that has been paid.
        self.recent_costs: deque[list[float]] = deque(maxlen=window)
        self.totals = np.zeros(len(keys))
        self._costs: list[list[list[float]]] = []
        self._dones: list[list[bool]] = []
        self._ages: list[list[int]] = []
        #: The length, the return and the costs so far of each env's episode, and those that ended in this period.
        self._running: list[list[float]] = []
        self._ended: list[list[float]] = []
        self._env: Any = None
        self._reset_mark: object = None
        self._warned_of_reset = False

    def start(self, env: VecEnv, resets: bool, restarts_logs: bool) -> bool:
        """Call this when ``learn()`` starts. Returns whether the env is a new one.

        :param resets: whether the envs are about to be reset
        """
        self.take()
        if restarts_logs:
            self.recent_costs.clear()
            self.totals[:] = 0
        is_new, self._env = self._env is not env.unwrapped, env.unwrapped
        if resets or len(self._running) != env.num_envs:
            self._running = [self._new_episode(0 if resets else UNKNOWN) for _ in range(env.num_envs)]
        if resets or is_new:
            self._reset_mark = None
        return is_new

    def _new_episode(self, age: int = 0) -> list[float]:
        return [age, 0.0] + [0.0] * len(self.keys)

    @property
    def ages(self) -> list[int]:
        """How many steps each env's episode has taken, or ``UNKNOWN``."""
        return [int(running[0]) for running in self._running]

    def observe(
        self, infos: Sequence[dict[str, Any]], dones: np.ndarray, rewards: np.ndarray | None = None
    ) -> list[list[float]]:
        """Take in one step of every env, and return its (n_envs, n_keys) costs."""
        # SB3's VecEnvs make a new list of options at every `reset()`, and give no other sign of one.
        mark = getattr(self._env, "_options", None)
        if mark is not self._reset_mark and self._reset_mark is not None:
            self._running = [self._new_episode(UNKNOWN) for _ in self._running]
            self._warn_of_reset()
        self._reset_mark = mark
        costs, ends = [[read_cost(info, key) for key in self.keys] for info in infos], dones.tolist()
        earned = [0.0] * len(ends) if rewards is None else rewards.tolist()
        self.time += 1
        if self.keys:
            self._costs.append(costs)
            self._dones.append(ends)
            self._ages.append(self.ages)
        for env, running in enumerate(self._running):
            running[0] += running[0] != UNKNOWN
            running[1] += earned[env]
            for index, cost in enumerate(costs[env], 2):
                running[index] += cost
            if ends[env]:
                self._end_episode(env, infos[env])
        return costs

    def _end_episode(self, env: int, info: dict[str, Any]) -> None:
        (age, *totals), self._running[env] = self._running[env], self._new_episode()
        length, monitored = int(age), info.get("episode")
        if isinstance(monitored, dict) and monitored.get("l", np.inf) < length:
            # `Monitor` counted fewer steps than we did, so this one env was reset on the way.
            self._warn_of_reset()
            for ages in self._ages[-length:]:
                ages[env] = UNKNOWN
        elif length != UNKNOWN:
            self.episodes.append(Episode(self.time - length, length, totals, env))
            if self.keys:
                self._ended.append([length, *totals[1:]])

    def _warn_of_reset(self) -> None:
        if self.keys and not self._warned_of_reset:
            self._warned_of_reset = True
            warn(
                "The training env was reset from outside, so the episodes that this cuts off are left out of the "
                "cost estimate. Give an evaluation, such as EvalCallback, an env of its own.",
            )

    def take(self) -> Period:
        """Close the period."""
        shape = n_steps, _ = len(self._ages), len(self._running)  # Ctrl-C may have left the other lists a step ahead
        period = Period(
            np.array(self._costs[:n_steps]).reshape(*shape, len(self.keys)),
            np.array(self._dones[:n_steps], bool).reshape(shape),
            np.array(self._ages, int).reshape(shape),
            np.array(self._ended, float).reshape(-1, 1 + len(self.keys)),
        )
        self._costs, self._dones, self._ages, self._ended = [], [], [], []
        self.recent_costs.extend(period.episodes[:, 1:].tolist())
        self.totals += period.costs.sum(axis=(0, 1))
        return period

    def since(self, time: int) -> list[Episode]:
        """The episodes that began at that time or later.

        Short episodes end first. So that they do not count too often, those are left out that began after one which
        is still running.
        """
        oldest = min((self.time - age for age in self.ages if 0 <= age <= self.time - time), default=self.time)
        return [episode for episode in self.episodes if time <= episode.start < oldest]

    def latest(self, n_steps: float, at_least: int) -> list[Episode]:
        """The episodes that hold about that many of the last steps, newest first."""
        episodes: list[Episode] = []
        for episode in reversed(self.episodes):
            if n_steps <= 0 and len(episodes) >= at_least:
                break
            episodes.append(episode)
            n_steps -= episode.length
        return episodes

    def event_sizes(self) -> np.ndarray:
        """The least that any recent episode paid of each cost, if it paid at all. It is the size of one rare event."""
        costs = np.array([episode.totals[1:] for episode in self.latest(0, 200)] or [[0.0] * len(self.keys)])
        return np.nan_to_num(costs.min(axis=0, where=costs > 0, initial=np.inf), posinf=0.0)

    def get_state(self) -> dict[str, Any]:
        return {
            "keys": self.keys,
            "time": self.time,
            "episodes": [[each.start, each.length, each.env, *each.totals] for each in self.episodes],
            "recent": list(self.recent_costs),
            "totals": self.totals.tolist(),
            "running": [list(each) for each in self._running],
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.keys, self.time, self.totals = state["keys"], state["time"], np.array(state["totals"], float)
        self.episodes.extend(Episode(start, length, totals, env) for start, length, env, *totals in state["episodes"])
        self.recent_costs.extend(state["recent"])
        self._running = [list(each) for each in state["running"]]
