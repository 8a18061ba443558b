"""Read the costs of every step, and sort the steps into episodes."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sb3_trust._alerts import warn
from sb3_trust.core.costs import describe_missing, read_cost

#: A limited key that no step has reported after both of these is taken for a typing mistake.
PATIENCE_STEPS, PATIENCE_EPISODES = 10_000, 10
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


class CostTracker:
    """Adds up the costs by episode, and checks that the env reports them at all.

    :param keys: the ``info`` keys to read
    :param required: whether the user named the keys, so that one which never appears is an error
    :param window: how many of the latest episodes to keep for the logs
    """

    def __init__(self, keys: Sequence[str], required: bool, window: int | None) -> None:
        self.keys, self.required = list(keys), required
        self.recent_episodes: deque[list[float]] = deque(maxlen=window)
        self.totals = np.zeros(len(keys))
        self._ever_seen: set[str] = set()
        self._n_steps = self._n_episodes = 0
        self._costs: list[list[list[float]]] = []
        self._dones: list[list[bool]] = []
        self._ages: list[list[int]] = []
        #: The length and the costs so far of each env's episode, and of those that ended in this period.
        self._running: list[list[float]] = []
        self._ended: list[list[float]] = []
        self._warned_of_reset = False
        self.expect_new_env()

    def expect_new_env(self) -> None:
        """Check afresh that the keys are reported."""
        self._seen: set[str] = set()
        self._missing = list(self.keys)
        self._warned_of_keys = False

    def restart(self, n_envs: int) -> None:
        """Every env starts a new episode."""
        self._running = [[0] + [0.0] * len(self.keys) for _ in range(n_envs)]

    def lose_track(self) -> None:
        """Someone else has reset the envs and may have stepped them, so leave out the episodes now under way."""
        for running in self._running:
            running[0] = UNKNOWN
        self._warn_of_reset()

    def observe(self, infos: Sequence[dict[str, Any]], dones: np.ndarray) -> list[list[float]]:
        """Take in one step of every env, and return its (n_envs, n_keys) costs."""
        costs, ends = [[read_cost(info, key) for key in self.keys] for info in infos], dones.tolist()
        self._costs.append(costs)
        self._dones.append(ends)
        self._ages.append([int(running[0]) for running in self._running])
        for env, running in enumerate(self._running):
            running[0] += running[0] != UNKNOWN
            for index, cost in enumerate(costs[env], 1):
                running[index] += cost
            if ends[env]:
                self._end_episode(env, infos[env])
        if self._missing:
            self._seen.update(*infos)
            self._missing = [key for key in self._missing if key not in self._seen]
        return costs

    def _end_episode(self, env: int, info: dict[str, Any]) -> None:
        episode, self._running[env] = self._running[env], [0] + [0.0] * len(self.keys)
        monitored = info.get("episode")
        if isinstance(monitored, dict) and monitored.get("l", np.inf) < episode[0]:
            # `Monitor` counted fewer steps than we did, so this one env was reset on the way.
            self._warn_of_reset()
            for ages in self._ages[-int(episode[0]) :]:
                ages[env] = UNKNOWN
        elif episode[0] != UNKNOWN:
            self._ended.append(episode)

    def _warn_of_reset(self) -> None:
        if not self._warned_of_reset:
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
        self.recent_episodes.extend(period.episodes[:, 1:].tolist())
        self.totals += period.costs.sum(axis=(0, 1))
        self._n_steps += period.dones.size
        self._n_episodes += int(period.dones.sum())
        return period

    def check_keys(self) -> None:
        """Never let a misspelt key train an unconstrained policy in silence."""
        self._ever_seen |= set(self.keys) - set(self._missing)
        if not self._missing:
            return
        problem = describe_missing(self._missing, self._seen)
        waited = self._n_steps >= PATIENCE_STEPS and self._n_episodes >= PATIENCE_EPISODES
        if self.required and waited and not self._ever_seen.issuperset(self._missing):
            raise ValueError(
                f"cost_limit names {problem} in {self._n_steps} steps. Check the spelling. "
                "If the cost is only rare, the env can report 0 on the other steps."
            )
        if not self._warned_of_keys:
            self._warned_of_keys = True
            advice = "It counts as 0 so far." if self.required else "With no cost, training is unconstrained."
            opening = "cost_limit names" if self.required else "The env reports no cost: the default limit is on"
            warn(f"{opening} {problem}. {advice}")

    @property
    def n_envs(self) -> int:
        return len(self._running)

    def get_state(self) -> dict[str, Any]:
        return {
            "keys": self.keys,
            "required": self.required,
            "recent_episodes": list(self.recent_episodes),
            "totals": self.totals.tolist(),
            "running": [list(running) for running in self._running],
            "ever_seen": sorted(self._ever_seen),
            "counts": [self._n_steps, self._n_episodes],
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], window: int | None) -> "CostTracker":
        tracker = cls(state["keys"], state["required"], window)
        tracker.recent_episodes.extend(state["recent_episodes"])
        tracker.totals, tracker._ever_seen = np.array(state["totals"], float), set(state["ever_seen"])
        tracker._running = [list(running) for running in state["running"]]
        tracker._n_steps, tracker._n_episodes = state["counts"]
        return tracker
