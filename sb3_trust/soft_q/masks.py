"""Action masks after sb3-contrib's convention: the env has a method ``action_masks()``."""

import warnings
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper

_METHOD = "action_masks"
#: Where Gymnasium's own envs report the mask of the observation that a step returns
_INFO_KEY = "action_mask"


def as_masks(values: Any, count: int, n_actions: int) -> np.ndarray:
    """(count, n_actions) booleans, from one mask for each observation or one for all."""
    masks = np.asarray(values, dtype=bool)
    if masks.shape[-1:] != (n_actions,) or masks.size not in (n_actions, count * n_actions):
        raise ValueError(f"action_masks has the shape {masks.shape}, not ({n_actions},) or ({count}, {n_actions})")
    masks = masks.reshape(-1, n_actions)
    if not masks.any(axis=1).all():
        raise ValueError("action_masks allows no action. A state that has no valid action must end the episode.")
    return masks if len(masks) == count else masks.repeat(count, axis=0)


class _MatchesMaskedEnvs(type):
    def __instancecheck__(cls, env: Any) -> bool:
        return _METHOD in dir(env) or _METHOD in dir(env.unwrapped)


class _MaskedEnv(metaclass=_MatchesMaskedEnvs):
    """Lets ``env_is_wrapped`` look for the method. Asking for a missing attribute ends an older SB3's subprocesses."""


def has_masks(env: VecEnv) -> bool:
    """Whether the envs have ``action_masks()``; either all or none must."""
    if hasattr(env, "has_attr") and env.has_attr(_METHOD):
        return True
    if not isinstance(env.unwrapped, DummyVecEnv | SubprocVecEnv):
        return False
    wrapped = env.env_is_wrapped(_MaskedEnv)  # type: ignore[arg-type]
    found = [inside or _METHOD in names for inside, names in zip(wrapped, env.env_method("__dir__"), strict=True)]
    if any(found) and not all(found):
        raise ValueError(f"Env {found.index(True)} has action_masks(), but env {found.index(False)} has not")
    return all(found)


class VecMasks(VecEnvWrapper):
    """Reads the masks before and after each step.

    A VecEnv resets an env as soon as it meets its time limit, and the final observation's mask is then gone, though
    the target needs it. A ``DummyVecEnv``'s envs are asked before their reset; others have to report it in ``info``.
    """

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv)
        self._n_actions = int(venv.action_space.n)  # type: ignore[attr-defined]
        self._has_warned = False
        #: The masks from which the last actions were chosen
        self.masks = np.ones((self.num_envs, self._n_actions), dtype=bool)
        #: Those of the true next observations: all true if terminal, and all false if unknown
        self.next_masks = self.masks

    def read(self) -> np.ndarray:
        """The masks of the present observations."""
        self.masks = self._ask_envs()
        return self.masks

    def _ask_envs(self) -> np.ndarray:
        return as_masks(self.venv.env_method(_METHOD), self.num_envs, self._n_actions)

    def reset(self) -> Any:
        return self.venv.reset()

    def step_wait(self) -> Any:
        obs, rewards, dones, infos = self._step_reporting_final_masks()
        self.next_masks = self._ask_envs()
        for index in np.flatnonzero(dones):
            is_terminal = not infos[index].get("TimeLimit.truncated", False)
            self.next_masks[index] = is_terminal or self._final_mask(infos[index])
        return obs, rewards, dones, infos

    def _step_reporting_final_masks(self) -> Any:
        inner = self.venv.unwrapped
        if not isinstance(inner, DummyVecEnv):
            return self.venv.step_wait()
        # For this step only: users and their callbacks reach into `envs`, and expect to find their own objects.
        envs, inner.envs = inner.envs, [_ReportsFinalMask(env) for env in inner.envs]
        try:
            return self.venv.step_wait()
        finally:
            inner.envs = envs

    def _final_mask(self, info: dict[str, Any]) -> Any:
        if _INFO_KEY not in info and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "The action mask after a time limit is lost when an env in another process resets, so the last step "
                f"of such an episode is not learnt from. To keep it, have step() report info[{_INFO_KEY!r}].",
                stacklevel=2,
            )
        return info.get(_INFO_KEY, False)


class _ReportsFinalMask(gym.Wrapper):
    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if truncated and not terminated:
            ask = self.get_wrapper_attr(_METHOD) if hasattr(self, "get_wrapper_attr") else getattr(self.env, _METHOD)
            info = info | {_INFO_KEY: np.array(ask(), dtype=bool)}
        return obs, reward, terminated, truncated, info
