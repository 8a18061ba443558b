"""Wrappers that put a cost into each step's ``info``."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.utils import RecordConstructorArgs

StepResult = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]


def declared_maxima(metadata: Mapping[str, Any]) -> dict[str, float]:
    """The most that an episode can cost, by key, as far as ``metadata["max_cost"]`` says."""
    declared = metadata.get("max_cost")
    return dict(declared) if isinstance(declared, Mapping) else {} if declared is None else {"cost": declared}


class CostFunction(gym.Wrapper, RecordConstructorArgs):
    """Add a cost to any env. Wrap again, with another key, for each further cost.

    :param env: the env to wrap
    :param fn: ``fn(obs, action, next_obs, info)`` gives the step's cost
    :param key: where the cost goes in ``info``
    """

    def __init__(self, env: gym.Env, fn: Callable[[Any, Any, Any, dict[str, Any]], Any], key: str = "cost") -> None:
        if not callable(fn):
            raise TypeError(f"fn must be a function of (obs, action, next_obs, info), not {fn!r}")
        RecordConstructorArgs.__init__(self, fn=fn, key=key, _disable_deepcopy=True)
        gym.Wrapper.__init__(self, env)
        self._fn, self._key = fn, key
        self._obs: Any = None
        maxima = declared_maxima(env.metadata)
        if maxima.pop(key, None) is not None:  # it held for the cost that `fn` replaces
            self.metadata = {**env.metadata, "max_cost": maxima}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        self._remember(obs)
        return obs, info

    def step(self, action: Any) -> StepResult:
        next_obs, reward, terminated, truncated, info = self.env.step(action)
        info = {**info, self._key: self._fn(self._obs, action, next_obs, info)}
        self._remember(next_obs)
        return next_obs, reward, terminated, truncated, info

    def _remember(self, obs: Any) -> None:
        # An env may write its next observation into the same array.
        self._obs = obs.copy() if isinstance(obs, np.ndarray) else copy.deepcopy(obs)


class SafetyGymnasiumAdapter(gym.Wrapper, RecordConstructorArgs):
    """Turn Safety-Gymnasium's six step values into Gymnasium's five, with the cost in ``info["cost"]``.

    :param env: from ``safety_gymnasium.make``
    """

    def __init__(self, env: gym.Env) -> None:
        RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)

    def step(self, action: Any) -> StepResult:
        result: tuple[Any, ...] = self.env.step(action)
        if len(result) != 6:
            raise ValueError(
                f"SafetyGymnasiumAdapter expects six values from step(), the cost third, but got {len(result)}. "
                "The ids that end in Gymnasium-v0 or Gymnasium-v1 need no adapter."
            )
        obs, reward, cost, terminated, truncated, info = result
        return obs, reward, terminated, truncated, {**info, "cost": cost}
