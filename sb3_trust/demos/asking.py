"""Ask an expert for its actions."""

import inspect
from copy import copy
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_trust.ops.observations import map_obs


def of_env(obs: Any, index: int) -> Any:
    """A copy of one env's observation."""
    return map_obs(lambda array: array[index].copy(), obs)


class Expert:
    """Gives a model and a plain function one interface, and checks their answers.

    :param expert: a model or policy with SB3's ``predict``, or a function from one observation to one action
    """

    def __init__(self, expert: Any, action_space: spaces.Space, deterministic: bool) -> None:
        self.is_model = hasattr(expert, "predict")
        if not self.is_model and not callable(expert):
            raise TypeError(f"expert must have a predict method or be a function, got {type(expert).__name__}")
        self.source, self._space, self._deterministic = expert, action_space, deterministic
        #: The ``VecNormalize`` that a model was trained with, if it still has its env.
        self.normalizer = getattr(expert, "get_vec_normalize_env", lambda: None)()
        self._takes_masks = self.is_model and "action_masks" in inspect.signature(expert.predict).parameters
        self._state = None

    def __call__(self, obs: Any, starts: np.ndarray, masks: np.ndarray | None = None) -> np.ndarray:
        """An action for each env, in the dtype and within the bounds of the action space."""
        space, n_envs = self._space, len(starts)
        if self.is_model:
            allowed = {"action_masks": masks} if masks is not None and self._takes_masks else {}
            actions, self._state = self.source.predict(
                obs, state=self._state, episode_start=starts, deterministic=self._deterministic, **allowed
            )
        else:
            actions = [copy(self.source(of_env(obs, index))) for index in range(n_envs)]
        actions = np.asarray(actions)
        size = n_envs * np.prod(space.shape or (), dtype=int)
        if actions.dtype.kind not in "biuf" or actions.size != size or np.isnan(actions).any():
            raise ValueError(f"the expert returned {actions[0]!r}, which is not one action of {space}")
        actions = actions.reshape(n_envs, *(space.shape or ()))
        if isinstance(space, spaces.Box):
            return np.clip(actions, space.low, space.high).astype(space.dtype)  # as predict does
        if (actions != actions.astype(space.dtype)).any():
            raise ValueError(f"the expert returned {actions[0]!r}, but {space} needs whole numbers")
        for action in (actions := actions.astype(space.dtype)):
            if not space.contains(action):
                raise ValueError(f"the expert returned {action!r}, which lies outside {space}")
        return actions
