"""Learn a bounded correction to the controller that is already in place."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import RecordConstructorArgs

from sb3_trust._alerts import warn
from sb3_trust.envs.controller import as_action, own_copy, reset_of
from sb3_trust.envs.controller_memory import MemoryWatch
from sb3_trust.envs.plant import PlantWrapper, action_bounds, call_with, per_action, users_function
from sb3_trust.envs.stages import Deviation


class Residual(PlantWrapper, RecordConstructorArgs):
    """Act as ``controller`` does, give or take ``max_deviation``.

    Actions run from −1 to 1, as shares of ``max_deviation``, and 0 is the controller's own action. The observation
    gains that action, at its end or under ``"base_action"``.

    The wrapper works on its own copy of the controller, and calls that copy's ``reset()``, if it has one, before each
    episode. An object with a memory and no ``reset()`` is copied anew instead. A function cannot be copied, so one
    with a memory gets a warning.

    :param env: the env to wrap
    :param controller: a function or an object that is called with the plant's observation and returns its action, or
        the import path of one
    :param max_deviation: in the plant's units: one number, or one for each action
    """

    def __init__(self, env: gym.Env, controller: Callable[[Any], Any] | str, max_deviation: Any) -> None:
        RecordConstructorArgs.__init__(self, controller=controller, max_deviation=max_deviation, _disable_deepcopy=True)
        PlantWrapper.__init__(self, env)
        space: Any = self._plant.action_space
        low, high = action_bounds(space, "Residual")
        controller = users_function("controller", controller)
        self._original = controller() if isinstance(controller, type) else own_copy(controller, env)
        self._renew()
        self._max_deviation = per_action("max_deviation", max_deviation, space)
        self._install(Deviation(low, high, self._max_deviation), low, high)
        self.metadata["controller_action"] = np.zeros(space.shape, np.float32)

    def _renew(self) -> None:
        self._controller = own_copy(self._original, self.env)
        self._watch = MemoryWatch(self._controller)

    def _start(self) -> None:
        super()._start()
        if reset := reset_of(self._controller):
            reset()
        elif self._controller is not self._original and self._watch.changed():
            self._renew()
        elif memory := self._watch.leak(self._controller_action):
            warn(
                f"The controller remembers its {memory!r}, which Residual can neither reset nor keep apart for each "
                "env. Make it an object with a reset() method."
            )

    def _controller_action(self, plant_obs: Any) -> np.ndarray:
        return as_action(call_with(self._controller, plant_obs), self._plant.action_space)

    def _ask(self, plant_obs: Any) -> dict[str, np.ndarray]:
        action = self._controller_action(plant_obs)
        self._watch.record(plant_obs, action)
        return {"base_action": action.astype(np.float32).ravel()}

    def _undo(self, action: np.ndarray) -> np.ndarray:
        deviation = np.ravel(action) - self._shown
        share = np.divide(deviation, self._max_deviation, np.zeros_like(deviation), where=self._max_deviation > 0)
        return share.reshape(np.shape(action))

    def _twin(self) -> PlantWrapper:
        twin: Any = super()._twin()
        twin._renew()
        return twin
