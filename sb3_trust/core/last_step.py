"""Keep an episode's last step from being overwritten by the reset that follows it.

An env may write each step into the same ``info`` dict or observation array. SB3's ``VecEnv``s reset a finished env
before they copy either, so the last step's cost and the final observation would be those of the reset.
"""

from copy import deepcopy
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

_IMMUTABLE = frozenset({float, int, bool, str, np.float32, np.float64, np.int64, np.bool_})


class CopyingVecEnv(DummyVecEnv):
    """A ``DummyVecEnv`` that copies each step before it resets an env."""

    def step_wait(self) -> VecEnvStepReturn:
        for index, env in enumerate(self.envs):
            obs, reward, terminated, truncated, info = env.step(self.actions[index])
            self.buf_rews[index], self.buf_dones[index] = reward, terminated or truncated
            self.buf_infos[index] = info = copy_info(info)
            info["TimeLimit.truncated"] = truncated and not terminated
            if terminated or truncated:
                info["terminal_observation"] = deepcopy(obs)
                obs, self.reset_infos[index] = env.reset()
            self._save_obs(index, obs)
        buffers: dict[Any, Any] = self.buf_obs
        obs = buffers[None].copy() if None in buffers else self._obs_from_buf()
        return obs, self.buf_rews.copy(), self.buf_dones.copy(), list(self.buf_infos)


class CopyingSubprocVecEnv(SubprocVecEnv):
    """A ``SubprocVecEnv`` that has each step sent before it asks for a reset."""

    def step_async(self, actions: np.ndarray) -> None:
        for remote, action in zip(self.remotes, actions, strict=True):
            remote.send(("env_method", ("step", (action,), {})))
        self.waiting = True

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, terminated, truncated, infos = map(list, zip(*[r.recv() for r in self.remotes], strict=True))
        self.waiting = False
        dones = np.logical_or(terminated, truncated).reshape(-1)
        for info, has_terminated, is_truncated in zip(infos, terminated, truncated, strict=True):
            info["TimeLimit.truncated"] = is_truncated and not has_terminated
        ended, self.reset_infos = np.flatnonzero(dones).tolist(), list(self.reset_infos)
        for index, first in zip(ended, self.env_method("reset", indices=ended), strict=True):
            infos[index]["terminal_observation"] = obs[index]
            obs[index], self.reset_infos[index] = first
        return stack_obs(obs, self.observation_space), np.stack(rewards), dones, infos


_MENDED: dict[type, type] = {DummyVecEnv: CopyingVecEnv, SubprocVecEnv: CopyingSubprocVecEnv}


def protect_last_step(env: VecEnv) -> VecEnv:
    """Mend the ``VecEnv`` at the bottom of ``env``, if it is one of SB3's two, and return ``env``.

    It is changed in place, because callers rely on the wrappers around it and on the envs within it.
    """
    if mended := _MENDED.get(type(env.unwrapped)):
        env.unwrapped.__class__ = mended
    return env


def is_plain(env: VecEnv) -> bool:
    """Whether stepping a ``VecEnv`` does nothing but step the Gymnasium envs within it."""
    methods = ("reset", "step", "step_async", "step_wait")
    return any(
        all(getattr(getattr(env, name), "__func__", None) is getattr(known, name) for name in methods)
        for known in (*_MENDED, *_MENDED.values())
    )


def stack_obs(rows: list[Any], space: spaces.Space) -> Any:
    """Copy single observations into a batch of the space's types."""
    if isinstance(space, spaces.Dict):
        return {key: stack_obs([row[key] for row in rows], part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(stack_obs([row[index] for row in rows], part) for index, part in enumerate(space))
    batch = np.empty((len(rows), *(space.shape or ())), space.dtype)
    for index, row in enumerate(rows):
        batch[index] = row
    return batch


def copy_info(info: dict[str, Any]) -> dict[str, Any]:
    return {key: value if type(value) in _IMMUTABLE else _copy(value) for key, value in info.items()}


def _copy(value: Any) -> Any:
    # torch refuses to deep-copy a tensor that a network has computed, such as a learnt cost.
    return value.detach().clone() if isinstance(value, th.Tensor) else deepcopy(value)
