"""Run only some of a ``VecEnv``'s envs, each from a seed of its own, and leave each where its episode ends."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper

from sb3_trust.core.last_step import copy_info, is_plain, stack_obs
from sb3_trust.core.masks import INFO_KEY


class Lanes(VecEnvWrapper):
    """Lies directly on the ``VecEnv`` at the bottom, so that the wrappers above it work as ever.

    An env that is not ``live`` is left alone, and its row repeats a live one's. A ``VecEnv`` of another library's
    cannot step its envs singly, so there all of them run on.
    """

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv)
        self.steps_singly = is_plain(venv)
        self.live = list(range(self.num_envs))
        #: The seed of the first live env's next episode. The others count on from it.
        self.first_seed: int | None = None
        self.has_monitor = venv.env_is_wrapped(Monitor)
        self._envs = venv.envs if isinstance(venv, DummyVecEnv) else None

    def reset(self) -> Any:
        venv: Any = self.venv
        if not self.steps_singly:
            if self.first_seed is not None:
                venv.seed(self.first_seed - self.live[0])
            return venv.reset()
        calls = []
        for place, row in enumerate(self.live):
            # What `seed()` and `set_options()` have left for the next reset is used once, as in SB3.
            seed = venv._seeds[row] if self.first_seed is None else self.first_seed + place
            calls.append(((), {"seed": seed} | ({"options": venv._options[row]} if venv._options[row] else {})))
            venv._seeds[row], venv._options[row] = None, {}
        obs, infos = zip(*self._for_all(self._call("reset", calls)), strict=True)
        venv.reset_infos = [copy_info(info) for info in infos]
        return stack_obs(list(obs), self.observation_space)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions
        if not self.steps_singly:
            self.venv.step_async(actions)

    def step_wait(self) -> Any:
        if not self.steps_singly:
            return self.venv.step_wait()
        steps = self._call("step", [((self._actions[row],), {}) for row in self.live])
        obs = [steps[0][0]] * self.num_envs
        infos: list[dict[str, Any]] = [{}] * self.num_envs
        rewards, dones = np.zeros(self.num_envs), np.zeros(self.num_envs, bool)
        if len(self.live) < self.num_envs:
            idle = {key: value for key, value in steps[0][4].items() if key not in (INFO_KEY, "episode")}
            infos = [idle.copy() for _ in infos]
        for row, (obs[row], rewards[row], terminated, truncated, info) in zip(self.live, steps, strict=True):
            infos[row] = info = {**info, "TimeLimit.truncated": truncated and not terminated}
            if terminated or truncated:
                dones[row], info["terminal_observation"] = True, deepcopy(obs[row])
                if self.may_have_lives(row, info):
                    infos[row] = copy_info(info)
                    obs[row], self.venv.reset_infos[row] = self.venv.env_method("reset", indices=[row])[0]
        return stack_obs(obs, self.observation_space), rewards, dones, infos

    def may_have_lives(self, row: int, last_info: dict[str, Any]) -> bool:
        """Whether a wrapper has ended what the ``Monitor`` within it has not, as Atari's does when a life is lost."""
        return self.has_monitor[row] and "episode" not in last_info and not last_info.get("TimeLimit.truncated")

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> list[Any]:
        if indices is None and self.steps_singly and method_name == "action_masks":
            return self._for_all(self.venv.env_method(method_name, *args, indices=self.live, **kwargs))
        return self.venv.env_method(method_name, *args, indices=indices, **kwargs)

    def _call(self, method: str, calls: Sequence[tuple[tuple[Any, ...], dict[str, Any]]]) -> list[Any]:
        """Call a method of each live env with arguments of its own, which ``env_method`` cannot."""
        pairs = zip(self.live, calls, strict=True)
        if self._envs is not None:
            return [getattr(self._envs[row], method)(*args, **kwargs) for row, (args, kwargs) in pairs]
        remotes = self.venv.remotes  # type: ignore[attr-defined]
        for row, (args, kwargs) in pairs:
            remotes[row].send(("env_method", (method, args, kwargs)))
        return [remotes[row].recv() for row in self.live]

    def _for_all(self, results: list[Any]) -> list[Any]:
        by_row = dict(zip(self.live, results, strict=True))
        return [by_row.get(row, results[0]) for row in range(self.num_envs)]


class Tap(VecEnvWrapper):
    """Keeps what last passed through it. Beneath ``VecNormalize``, that is raw."""

    obs: Any
    actions: np.ndarray
    rewards: np.ndarray
    infos: list[dict[str, Any]]

    def reset(self) -> Any:
        self.obs = self.venv.reset()
        return self.obs

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions.copy()
        self.venv.step_async(actions)

    def step_wait(self) -> Any:
        self.obs, self.rewards, dones, self.infos = self.venv.step_wait()
        return self.obs, self.rewards, dones, [dict(info) for info in self.infos] if dones.any() else self.infos
