"""Never train in silence on an env that does not report a limited cost, or whose episodes never end."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_trust._alerts import warn
from sb3_trust.core.costs import describe_missing
from sb3_trust.demos.expert.steps import episode_limit

#: A limited key that no step has reported after both of these is taken for a typing mistake.
PATIENCE_STEPS, PATIENCE_EPISODES = 10_000, 10
#: An env without a time limit is taken for endless once its first episode is this long.
LONG_EPISODE = 2000


class EnvCheck:
    """Watches what the env reports.

    :param keys: the ``info`` keys that are limited
    :param required: whether the user named the keys, so that one which never appears is an error
    """

    def __init__(self, keys: Sequence[str], required: bool) -> None:
        self._keys, self._required = list(keys), required
        #: The limited keys that any env has ever reported.
        self.reported: set[str] = set()
        self._n_steps = self._n_episodes = 0
        self.expect_new_env()

    def expect_new_env(self) -> None:
        self._seen: set[str] = set()
        #: The limited keys that the present env has not reported.
        self.missing = list(self._keys)
        self._warned_of_keys = self._warned_of_length = False

    def observe(self, infos: Sequence[dict[str, Any]]) -> None:
        if self.missing:
            self._seen.update(*infos)
            self.missing = [key for key in self.missing if key not in self._seen]

    def check(self, env: VecEnv, dones: np.ndarray) -> None:
        """:param dones: (n_steps, n_envs), since the last call"""
        self._n_steps += dones.size
        self._n_episodes += int(dones.sum())
        self.reported |= set(self._keys) - set(self.missing)
        if self._n_steps >= LONG_EPISODE * env.num_envs:
            self.warn_if_endless(env)
        if not self.missing:
            return
        problem = describe_missing(self.missing, self._seen)
        waited = self._n_steps >= PATIENCE_STEPS and self._n_episodes >= PATIENCE_EPISODES
        if self._required and waited and not self.reported.issuperset(self.missing):
            raise ValueError(
                f"cost_limit names {problem} in {self._n_steps} steps. Check the spelling. "
                "If the cost is only rare, the env can report 0 on the other steps."
            )
        if not self._warned_of_keys:
            self._warned_of_keys = True
            advice = "It counts as 0 so far." if self._required else "With no cost, training is unconstrained."
            opening = "cost_limit names" if self._required else "The env reports no cost: the default limit is on"
            warn(f"{opening} {problem}. {advice}")

    def warn_if_endless(self, env: VecEnv) -> None:
        if self._n_steps and not (self._n_episodes or self._warned_of_length):
            self._warned_of_length = True
            if episode_limit(env) == np.inf:
                warn(
                    f"No episode has ended in {self._n_steps} steps, and the env has no time limit. cost_limit bounds "
                    "the cost of an episode, so if the task never ends, wrap the env in gymnasium.wrappers.TimeLimit."
                )

    def get_state(self) -> dict[str, Any]:
        counts = [self._n_steps, self._n_episodes]
        return {"required": self._required, "reported": sorted(self.reported), "counts": counts}

    def set_state(self, state: dict[str, Any]) -> None:
        self._required, self.reported = state["required"], set(state["reported"])
        self._n_steps, self._n_episodes = state["counts"]
