"""Action masks: sb3-contrib's method ``action_masks()``, or Gymnasium's ``info["action_mask"]``."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper

from sb3_trust._alerts import warn

_METHOD = "action_masks"
INFO_KEY = "action_mask"


def choice_sizes(space: spaces.Space) -> list[int]:
    """The number of choices in each part of an action."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist()
    raise ValueError(f"Action masks need Discrete or MultiDiscrete actions, not {space}")


def as_masks(values: Any, count: int, space: spaces.Space) -> np.ndarray:
    """(count, n_choices) booleans, from one mask for each observation or one for all.

    The parts of a MultiDiscrete action stand side by side, as in sb3-contrib.
    """
    sizes = choice_sizes(space)
    masks, width = np.asarray(_joined(values, sizes), dtype=bool), sum(sizes)
    if masks.shape[-1:] != (width,) or masks.size not in (width, count * width):
        raise ValueError(f"action_masks has the shape {masks.shape}, not ({width},) or ({count}, {width})")
    masks = masks.reshape(-1, width)
    allows = masks.any(axis=1) if len(sizes) == 1 else np.logical_or.reduceat(masks, np.cumsum([0, *sizes[:-1]]), 1)
    if not allows.all():
        raise ValueError("action_masks allows no action. A state that has no valid action must end the episode.")
    return masks if len(masks) == count else masks.repeat(count, axis=0)


def _joined(masks: Any, sizes: list[int]) -> Any:
    """The mask of a MultiDiscrete action, or each of several, may also have a row for each part."""
    if len(sizes) == 1 or np.isscalar(masks) or np.isscalar(masks[0]):
        return masks
    if len(masks) == len(sizes) and all(
        len(row) == n and np.isscalar(row[0]) for row, n in zip(masks, sizes, strict=True)
    ):
        return np.concatenate(masks)
    return [_joined(mask, sizes) for mask in masks]


class _MatchesMaskedEnvs(type):
    def __instancecheck__(cls, env: Any) -> bool:
        return _METHOD in dir(env) or _METHOD in dir(env.unwrapped)


class _MaskedEnv(metaclass=_MatchesMaskedEnvs):
    """Lets ``env_is_wrapped`` look for the method. Asking for a missing attribute ends an older SB3's subprocesses."""


def _vec_method(env: VecEnv) -> Any:
    """The ``action_masks`` method of the ``VecEnv`` itself or of one of its wrappers, if there is one."""
    while _METHOD not in dir(env) and isinstance(env, VecEnvWrapper):
        env = env.venv
    return getattr(env, _METHOD) if _METHOD in dir(env) else None


def has_masks(env: VecEnv) -> bool:
    """Whether the envs have ``action_masks()``; either all or none must."""
    if _vec_method(env) or (hasattr(env, "has_attr") and env.has_attr(_METHOD)):
        return True
    if not isinstance(env.unwrapped, DummyVecEnv | SubprocVecEnv):
        return False
    wrapped = env.env_is_wrapped(_MaskedEnv)  # type: ignore[arg-type]
    found = [inside or _METHOD in names for inside, names in zip(wrapped, env.env_method("__dir__"), strict=True)]
    if any(found) and not all(found):
        raise ValueError(f"Env {found.index(True)} has action_masks(), but env {found.index(False)} has not")
    return all(found)


def reset_infos(env: VecEnv) -> Sequence[dict[str, Any]]:
    return getattr(env.unwrapped, "reset_infos", [{}] * env.num_envs)


def warn_of_unused_mask(source: str) -> None:
    warn(
        f"The env offers an action mask in {source}, which is not being used, so forbidden actions will be taken. "
        "Pass use_masking=True to use it, and give predict() the masks as action_masks=.",
    )


class VecMasks(VecEnvWrapper):
    """Knows the masks before and after each step that goes through it. Make it after the envs' reset, or reset it.

    A VecEnv resets an env as soon as it meets its time limit, and the final observation's mask is then gone, though
    a target may need it. A ``DummyVecEnv``'s envs are asked before their reset; others have to report it in ``info``.

    :param keeps_next: whether to find ``next_masks``
    """

    def __init__(self, venv: VecEnv, keeps_next: bool = True) -> None:
        super().__init__(venv)
        self._has_method, self._vec_method, self._keeps_next = has_masks(venv), _vec_method(venv), keeps_next
        self._sizes = choice_sizes(venv.action_space)
        self._everything = np.ones(sum(self._sizes), dtype=bool)
        self._reported: list[Any] = []
        self._has_warned = False
        #: Whether the envs have offered any mask so far.
        self.has_found = self._has_method
        #: The masks from which the last actions were chosen
        self.masks = np.tile(self._everything, (self.num_envs, 1))
        #: Those of the true next observations: all true if terminal, and all false if unknown
        self.next_masks = self.masks
        self.after_reset()

    def after_reset(self) -> None:
        self._take_reports(reset_infos(self.venv))

    def _take_reports(self, infos: Sequence[dict[str, Any]]) -> None:
        if not self._has_method:
            self._reported = [np.array(_joined(info.get(INFO_KEY, self._everything), self._sizes)) for info in infos]
            self.has_found = self.has_found or any(INFO_KEY in info for info in infos)

    def read(self) -> np.ndarray:
        """The masks of the present observations."""
        self.masks = self._ask_envs()
        return self.masks

    def _ask_envs(self) -> np.ndarray:
        masks = self._reported
        if self._has_method:
            masks = self._vec_method() if self._vec_method else self.venv.env_method(_METHOD)
        return as_masks(masks, self.num_envs, self.action_space).copy()

    def reset(self) -> Any:
        obs = self.venv.reset()
        self.after_reset()
        return obs

    def step_wait(self) -> Any:
        obs, rewards, dones, infos = self._step_reporting_final_masks()
        if not self._has_method:
            firsts = reset_infos(self.venv)
            self._take_reports([firsts[index] if done else infos[index] for index, done in enumerate(dones)])
        if self._keeps_next:
            self.next_masks = self._ask_envs()
            for index in np.flatnonzero(dones):
                is_terminal = not infos[index].get("TimeLimit.truncated", False)
                self.next_masks[index] = is_terminal or self._final_mask(infos[index])
        return obs, rewards, dones, infos

    def _step_reporting_final_masks(self) -> Any:
        inner = self.venv.unwrapped
        if not (self._keeps_next and self._has_method and isinstance(inner, DummyVecEnv)) or self._vec_method:
            return self.venv.step_wait()
        # For this step only: users and their callbacks reach into `envs`, and expect to find their own objects.
        envs, inner.envs = inner.envs, [_ReportsFinalMask(env) for env in inner.envs]
        try:
            return self.venv.step_wait()
        finally:
            inner.envs = envs

    def _final_mask(self, info: dict[str, Any]) -> Any:
        if INFO_KEY in info or not self._has_method:
            return _joined(info.get(INFO_KEY, True), self._sizes)
        if not self._has_warned:
            self._has_warned = True
            warn(
                "The action mask after a time limit is lost when an env in another process resets, so the last step "
                f"of such an episode is not learnt from. To keep it, have step() report info[{INFO_KEY!r}].",
            )
        return False


class _ReportsFinalMask(gym.Wrapper):
    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if truncated and not terminated:
            ask = self.get_wrapper_attr(_METHOD) if hasattr(self, "get_wrapper_attr") else getattr(self.env, _METHOD)
            info = info | {INFO_KEY: np.array(_joined(ask(), choice_sizes(self.action_space)), dtype=bool)}
        return obs, reward, terminated, truncated, info


class Masking:
    """A model's use of masks: it follows them under ``use_masking=True``, and otherwise warns once that they exist."""

    def __init__(self) -> None:
        #: Step through this, where it is not ``None``, and ``read`` the masks from it.
        self.env: VecMasks | None = None
        self._has_warned = False

    def start(self, env: VecEnv, wanted: bool, was_reset: bool, keeps_next: bool) -> None:
        """Call it when the envs are ready for a ``learn()`` call."""
        if not wanted:
            self.env = None
            if isinstance(env.action_space, spaces.Discrete | spaces.MultiDiscrete) and not self._has_warned:
                if has_masks(env):
                    self._has_warned = True
                    warn_of_unused_mask(f"{_METHOD}()")
                self.check(env, reset_infos(env))
        elif was_reset or self.env is None or self.env.venv is not env:
            self.env = VecMasks(env, keeps_next)

    def check(self, env: VecEnv, infos: Sequence[dict[str, Any]]) -> None:
        """Warn where the infos of a step show that ``use_masking`` does not suit the env."""
        if self._has_warned:
            return
        if self.env is not None and not self.env.has_found:
            self._has_warned = True
            warn(
                f"use_masking=True, but the env has no {_METHOD}() method and has reported no info[{INFO_KEY!r}] so "
                "far, so all actions count as allowed.",
            )
        elif self.env is None and INFO_KEY in infos[0] and not isinstance(env.action_space, spaces.Box):
            self._has_warned = True
            warn_of_unused_mask(f"info[{INFO_KEY!r}]")
