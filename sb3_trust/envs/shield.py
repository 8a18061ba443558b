"""Keep every action within rules that may never be broken."""

import operator
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import RecordConstructorArgs

from sb3_trust.envs.plant import PlantWrapper, action_bounds, call_with, per_action, rounded_down, users_function
from sb3_trust.envs.stages import Range

#: The ``info`` key, on an episode's last step, of the share of its actions that the shield changed.
RATE_KEY = "shield_rate"


class Shield(PlantWrapper, RecordConstructorArgs):
    """Clip each Box action to ``bounds(obs)``, and to within ``max_change`` of the one before.

    Where the two conflict, ``bounds`` wins. An episode's first action is free of ``max_change``. The observation gains
    the least and the most that the next action may be, at its end or under ``"action_range"``.

    ``info["shielded"]`` is 1 where the action was changed, and an episode's last step reports the share of such steps
    as ``info["shield_rate"]``. Bounds that leave no action raise ``ValueError`` before the plant takes a step.

    :param env: the env to wrap
    :param bounds: a function from the plant's observation to ``(low, high)`` in the plant's units, or its import path.
        Each is one number, or one for each action, and may be infinite.
    :param max_change: the most that an action may differ from the one before: one number, or one for each action
    """

    def __init__(self, env: gym.Env, bounds: Callable[[Any], Any] | str | None = None, max_change: Any = None) -> None:
        if bounds is None and max_change is None:
            raise ValueError("Shield needs a rule: pass bounds, max_change or both")
        RecordConstructorArgs.__init__(self, bounds=bounds, max_change=max_change, _disable_deepcopy=True)
        PlantWrapper.__init__(self, env)
        space: Any = self._plant.action_space
        self._shape = space.shape
        self._low, self._high = low, high = action_bounds(space, "Shield")
        self._signs = np.repeat(np.array([-1, 1], np.float32), len(low))
        self._bounds = None if bounds is None else users_function("bounds", bounds)
        rate = None if max_change is None else per_action("max_change", max_change, space)
        self._install(Range(low, high, bounds is not None, rate), np.tile(low, 2), np.tile(high, 2))

    def _start(self) -> None:
        super()._start()
        self._n_steps = self._n_changed = 0
        self._has_changed = False

    def _ask(self, plant_obs: Any) -> dict[str, np.ndarray]:
        if self._bounds is None:
            return {}
        returned = call_with(self._bounds, plant_obs)
        bounds = np.empty((2, *self._shape))
        try:
            bounds[0], bounds[1] = returned
        except (TypeError, ValueError):
            raise ValueError(
                f"bounds must return (low, high), each one number or one for each action of "
                f"{self._plant.action_space}, not {returned!r}"
            ) from None
        both, size = bounds.ravel(), len(self._low)
        # For a few numbers, lists are quicker than arrays.
        lows, highs = both[:size].tolist(), both[size:].tolist()
        if all(map(operator.le, lows + lows + self._low.tolist(), highs + self._high.tolist() + highs)):
            self._problem, both = "", rounded_down(both * self._signs) * self._signs
            return {"low": both[:size], "high": both[size:]}
        # The error waits for the next step. There is none if the episode has just ended, outside the safe states.
        self._problem = (
            f"At the observation {plant_obs!r}, Shield's bounds are {returned!r}. They leave no action: "
            "they are NaN, crossed, or outside the action space."
        )
        return {"low": self._low, "high": self._high}

    def _apply(self, action: np.ndarray) -> np.ndarray:
        safe = super()._apply(action)
        self._has_changed = safe.tolist() != action.tolist()
        return safe

    def _report(self, info: dict[str, Any], done: bool) -> dict[str, Any]:
        info = {**info, "shielded": float(self._has_changed)}
        self._n_steps, self._n_changed = self._n_steps + 1, self._n_changed + self._has_changed
        self._has_changed = False
        if done:
            info[RATE_KEY] = self._n_changed / self._n_steps
        return info
