"""What an on-policy algorithm collects between two updates."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback

from sb3_trust.ops.observations import Obs, assign_obs, map_obs

#: Sees the ``infos``, ``dones`` and ``rewards`` of every step, before the callbacks do.
StepObserver = Callable[[list[dict[str, Any]], np.ndarray, np.ndarray], object]


@dataclass
class Rollout:
    """Consecutive steps of every env. Arrays are (n_steps, n_envs, ...) unless they say otherwise."""

    observations: Obs
    #: As sampled: Box actions are not clipped.
    actions: np.ndarray
    #: The env's own, with no bootstrap added.
    rewards: np.ndarray
    episode_starts: np.ndarray
    #: The episode ended, for any reason.
    dones: np.ndarray
    #: It ended at a time limit, so its final observation still has a value.
    truncated: np.ndarray
    #: (dones.sum(), ...): the true last observation of each episode, in the order of ``np.nonzero(dones)``
    final_observations: Obs
    #: (n_envs, ...): where the next rollout starts
    last_observations: Obs
    #: (n_steps, n_envs, n_choices): the actions that were allowed, where the model follows masks
    masks: np.ndarray | None = None
    #: (n_steps + 1, n_envs, ...): the observations before ``VecNormalize``, where a source of rewards needs them
    raw_observations: Obs | None = None

    def next_observations(self) -> Obs:
        """What each step led to. At an episode's end that is its final observation, not the next one's first."""
        following = map_obs(
            lambda steps, last: np.concatenate([steps[1:], last[None]]), self.observations, self.last_observations
        )
        assign_obs(following, self.dones, self.final_observations)
        return following


def is_watched(callback: BaseCallback) -> bool:
    """Whether a user gave a callback. SB3 wraps ``None`` in one that does nothing."""
    return type(callback) is not ConvertCallback or callback.callback is not None


def env_actions(model: BaseAlgorithm) -> Callable[[np.ndarray], np.ndarray]:
    """The map from sampled actions to those that the env gets."""
    space = model.action_space
    if not isinstance(space, spaces.Box):
        return lambda actions: actions
    if model.policy.squash_output:
        return model.policy.unscale_action
    low, high = space.low[None], space.high[None]
    return lambda actions: np.minimum(np.maximum(actions, low), high)
