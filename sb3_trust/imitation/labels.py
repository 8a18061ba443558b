"""The states that DAgger has met, with what the expert would have done in each."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_trust.demos import Demonstrations
from sb3_trust.demos.expert import ExpertSteps
from sb3_trust.deploy.policy import row_of


class Labels:
    """Grows by one step of every env at a time, and keeps each env's steps together as episodes."""

    def __init__(self, state: Sequence[list] = ()) -> None:
        #: The fields of each episode that has ended; and for each env the observation, label and mask of every step
        #: since its reset. These are plain lists and arrays, so that a saved model names no class of ours.
        self.state = self._ended, self._open = tuple(state) or ([], [])
        #: The first of the ended episodes, fitted to an env. Each set is larger than the next, so there are few.
        self._fitted: list[ExpertSteps] = []

    def add(self, obs: Any, actions: np.ndarray, masks: np.ndarray | None, starts: np.ndarray) -> None:
        """:param starts: which of the envs have just been reset"""
        if len(starts) != len(self._open):
            self._ended += _episodes(self._open)
            self._open[:] = [[] for _ in starts]
        for index, steps in enumerate(self._open):
            if starts[index] and steps:
                self._ended += _episodes([steps])
                steps.clear()
            steps.append((row_of(obs, index), actions[index], None if masks is None else masks[index]))

    def episodes(self) -> list[dict[str, Any]]:
        return self._ended + _episodes(self._open)

    def fitted(self, env: VecEnv) -> list[ExpertSteps]:
        """All labels as the env would show them. Only the latest ones are converted anew."""

        def fit(episodes: list[dict[str, Any]]) -> ExpertSteps:
            return ExpertSteps(Demonstrations(episodes), env, from_this_env=True)

        sets = self._fitted = [each for each in self._fitted if each.env is env]
        if new := self._ended[sum(len(each.lengths) for each in sets) :]:
            while sets and len(sets[-1].lengths) <= 2 * len(new):
                new = [*sets.pop().demonstrations, *new]
            sets.append(fit(new))
        return [*sets, fit(running)] if (running := _episodes(self._open)) else [*sets]


def _episodes(runs: list[list[tuple[Any, Any, Any]]]) -> list[dict[str, Any]]:
    """They are fragments without rewards, because the env followed the actions taken and not the labels."""
    episodes = []
    for obs, acts, masks in (zip(*steps, strict=True) for steps in runs if steps):
        known = None if any(mask is None for mask in masks) else masks
        fields = {"obs": obs, "acts": acts, "action_masks": known, "terminal": False, "has_final_obs": False}
        episodes.append(vars(Demonstrations([fields])[0]))
    return episodes
