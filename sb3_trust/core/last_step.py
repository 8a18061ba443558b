"""Keep an episode's last step from being overwritten by the reset that follows it.

An env may write each step into the same ``info`` dict or observation array. SB3's ``DummyVecEnv`` resets a finished env
before it copies either, so the last step's cost and the final observation would be those of the reset.
"""

from copy import deepcopy
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

_IMMUTABLE = frozenset({float, int, bool, str, np.float32, np.float64, np.int64, np.bool_})


def protect_last_step(env: VecEnv) -> VecEnv:
    """Mend the ``DummyVecEnv`` at the bottom of ``env``, if there is one, and return ``env``.

    It is changed in place, because callers rely on the wrappers around it and on the objects in its ``envs``.
    Envs in other processes are out of reach.
    """
    if type(env.unwrapped) is DummyVecEnv:
        env.unwrapped.__class__ = CopyingVecEnv
    return env


class CopyingVecEnv(DummyVecEnv):
    """A ``DummyVecEnv`` that copies each step before it resets an env."""

    def step_wait(self) -> VecEnvStepReturn:
        for index, env in enumerate(self.envs):
            obs, reward, terminated, truncated, info = env.step(self.actions[index])
            self.buf_rews[index], self.buf_dones[index] = reward, terminated or truncated
            self.buf_infos[index] = info = {key: _copy(value) for key, value in info.items()}
            info["TimeLimit.truncated"] = truncated and not terminated
            if terminated or truncated:
                info["terminal_observation"] = deepcopy(obs)
                obs, self.reset_infos[index] = env.reset()
            self._save_obs(index, obs)
        return self._obs_from_buf(), self.buf_rews.copy(), self.buf_dones.copy(), list(self.buf_infos)


def _copy(value: Any) -> Any:
    if type(value) in _IMMUTABLE:
        return value
    # torch refuses to deep-copy a tensor that a network has computed, such as a learnt cost.
    return value.detach().clone() if isinstance(value, th.Tensor) else deepcopy(value)
