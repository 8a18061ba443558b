"""Turn a limit on the mean cost into a limit on how often a single episode costs too much."""

import math
import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import RecordConstructorArgs

from sb3_trust.envs.widening import Widening
from sb3_trust.envs.wrappers import StepResult, declared_maxima

#: The share by which a sum of float32 costs may pass the budget through rounding alone.
_ROUNDING = 1e-7
#: A key that no step has reported after both of these is taken for a typing mistake.
_PATIENCE_STEPS, _PATIENCE_EPISODES = 10_000, 10


class EpisodeBudget(gym.Wrapper, RecordConstructorArgs):
    """Ask that at most a share ``risk`` of the episodes cost more than ``budget``.

    Each step reports ``info["overrun"]``, which is 1 on the step that first exceeds the budget and 0 otherwise. The
    wrapper declares ``{"overrun": risk}`` as its ``metadata["cost_limit"]``, so a constrained algorithm needs no
    further argument. ``info["<key>_beyond_budget"]`` is the part of the step's cost that lies beyond the budget.

    The observation gains what is left of the budget, in the cost's units and clipped to ±``budget``. An array is
    flattened and gains it as its last entry. A dict gains it under ``"<key>_budget"``, and an image becomes such a
    dict, with the image under ``"image"``.

    Wrap again to give another key a budget. An episode then overruns when it exceeds either, and the lower risk holds.

    :param env: the env to wrap
    :param budget: the most that one episode should cost
    :param risk: the share of episodes that may cost more
    :param key: where the cost is in ``info``
    """

    def __init__(self, env: gym.Env, budget: float, risk: float = 0.05, key: str = "cost") -> None:
        if not isinstance(env, gym.Env):
            raise TypeError(
                f"EpisodeBudget wraps one Gymnasium env, not {env!r}. Wrap each env before you vectorise them."
            )
        if not (_is_number(budget) and 0 <= budget < math.inf):
            raise ValueError(f"budget must be a finite number of at least 0, not {budget!r}")
        if not (_is_number(risk) and 0 <= risk < 1):
            raise ValueError(f"risk must be a share of episodes, at least 0 and below 1 (0.05 for 5%), not {risk!r}")
        RecordConstructorArgs.__init__(self, budget=budget, risk=risk, key=key)
        gym.Wrapper.__init__(self, env)
        self._budget, self._key = float(budget), key
        self._is_stacked = "cost_budgets" in env.metadata
        self.metadata = self._declare(env.metadata, float(risk))
        # Even under a budget of 0, the policy must be able to see that it has overrun.
        self._lowest = -(self._budget or 1.0)
        self._widen = Widening(env.observation_space, f"{key}_budget", np.array([self._lowest]), np.array([budget]))
        self.observation_space = self._widen.space
        self._spent, self._has_overrun = 0.0, False
        self._is_reported, self._silent_steps, self._silent_episodes = False, 0, 0

    def _declare(self, metadata: Mapping[str, Any], risk: float) -> dict[str, Any]:
        budgets, limit = metadata.get("cost_budgets", {}), metadata.get("cost_limit")
        if self._key in budgets:
            raise ValueError(f"The env already has an EpisodeBudget for {self._key!r}")
        limits = dict(limit) if isinstance(limit, Mapping) else {} if limit is None else {"cost": limit}
        risk = min(risk, limits.pop("overrun", risk))
        limits.pop(self._key, None)
        if limits:
            warnings.warn(
                f"EpisodeBudget replaces the env's limits {limits}. To keep them, give the algorithm "
                f"cost_limit={ {'overrun': risk} | limits }.",
                stacklevel=3,
            )
        return {
            **metadata,
            "cost_limit": {"overrun": risk},
            "cost_budgets": {**budgets, self._key: self._budget},
            "max_cost": declared_maxima(metadata) | {"overrun": 1.0},
        }

    def _observe(self, obs: Any) -> Any:
        return self._widen(obs, np.array([min(max(self._budget - self._spent, self._lowest), self._budget)]))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        self._spent, self._has_overrun = 0.0, False
        return self._observe(obs), info

    def step(self, action: Any) -> StepResult:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if not self._is_reported:
            self._look_for_key(info, terminated or truncated)
        beyond_before = max(self._spent - self._budget, 0.0)
        self._spent += self._read_cost(info)
        left = self._budget - self._spent
        is_over = left < -_ROUNDING * self._budget or (self._is_stacked and info["overrun"] > 0)
        info = {
            **info,
            "overrun": float(is_over and not self._has_overrun),
            f"{self._key}_beyond_budget": max(0.0, -left) - beyond_before,
        }
        self._has_overrun |= is_over
        return self._observe(obs), reward, terminated, truncated, info

    def _read_cost(self, info: Mapping[str, Any]) -> float:
        cost = info.get(self._key, 0.0)
        if type(cost) is not float and hasattr(cost, "shape") and math.prod(cost.shape) == 1:
            cost = cost.item()
        if not (isinstance(cost, float | Real) and math.isfinite(cost)):
            raise ValueError(f"The cost info[{self._key!r}] must be one finite number, not {cost!r}")
        return float(cost)

    def _look_for_key(self, info: Mapping[str, Any], done: bool) -> None:
        """A misspelt key never overruns, and the algorithm cannot notice, because it reads only ``overrun``."""
        self._is_reported = self._key in info
        self._silent_steps += 1
        if self._is_reported or not done:
            return
        self._silent_episodes += 1
        seen = ", ".join(map(repr, info)) or "no key"
        problem = f"EpisodeBudget limits {self._key!r}, which no step has reported (the last one had: {seen})"
        if self._silent_steps >= _PATIENCE_STEPS and self._silent_episodes >= _PATIENCE_EPISODES:
            raise ValueError(f"{problem}. Check the spelling. If the cost is only rare, the env can report 0.")
        if self._silent_episodes == 1:
            warnings.warn(f"{problem}. It counts as 0 so far.", stacklevel=3)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
