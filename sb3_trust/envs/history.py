"""Give a policy a short memory."""

from numbers import Integral
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs

from sb3_trust.envs.plant import PlantWrapper
from sb3_trust.envs.stages import Window
from sb3_trust.envs.widening import flat, is_image


class History(PlantWrapper, RecordConstructorArgs):
    """Add the episode's last ``lags`` observations and actions to the observation, for sensors that miss some state.

    They follow the present observation in pairs, the newest first, and then comes the observation's change in the last
    step. In a Dict observation all that stands under ``"history"``. They are the plant's own, whatever ``Shield`` and
    ``Residual`` do. Discrete values are one-hot. Before the first step, the plant counts as having stood at its first
    observation, under the action nearest to 0.

    :param env: the env to wrap
    :param lags: how many earlier steps to add
    """

    def __init__(self, env: gym.Env, lags: int = 3) -> None:
        if not isinstance(lags, Integral) or isinstance(lags, bool) or lags < 1:
            raise ValueError(f"lags must be an integer of at least 1, not {lags!r}")
        RecordConstructorArgs.__init__(self, lags=lags)
        PlantWrapper.__init__(self, env)
        space = self._plant.observation_space
        if any(map(is_image, space.values() if isinstance(space, spaces.Dict) else [space])):
            raise ValueError(f"History would flatten the images of {space}. Use SB3's VecFrameStack for those.")
        obs: Any = spaces.flatten_space(space)
        action: Any = spaces.flatten_space(self._plant.action_space)
        idle = np.clip(0, action.low, action.high).astype(np.float32)
        low, high = np.tile(np.append(obs.low, action.low), lags), np.tile(np.append(obs.high, action.high), lags)
        with np.errstate(over="ignore"):  # some envs give the largest float for infinity
            span = obs.high.astype(np.float32) - obs.low.astype(np.float32)
        self._install(Window(int(lags), obs.low.size, idle), np.append(low, -span), np.append(high, span))

    def _flatten(self, plant_obs: Any) -> np.ndarray:
        return flat(self._plant.observation_space, plant_obs).astype(np.float32)
