"""Record an expert's episodes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecNormalize, unwrap_vec_normalize

from sb3_trust._alerts import warn
from sb3_trust.core.last_step import protect_last_step
from sb3_trust.core.masks import INFO_KEY, VecMasks, has_masks, reset_infos
from sb3_trust.demos.asking import Expert, of_env
from sb3_trust.demos.demonstrations import Demonstrations
from sb3_trust.demos.episode import require_readable
from sb3_trust.demos.infos import FINAL_OBS_KEY, TRUNCATED_KEY
from sb3_trust.ops.observations import map_obs

_ADDED_BY_SB3 = {TRUNCATED_KEY, "terminal_observation"}


def record_demonstrations(
    expert: Any,
    env: gym.Env | VecEnv | str,
    n_episodes: int,
    *,
    deterministic: bool = False,
    seed: int | None = None,
    cost_keys: str | Sequence[str] | None = None,
) -> Demonstrations:
    """Run an expert for whole episodes.

    Under `VecNormalize` the expert sees normalised observations, while the raw observations and rewards are
    recorded and the statistics stand still. A model that was trained with `VecNormalize` and is given an env without
    it sees that env through its own statistics. If the env has action masks, they are recorded too, and a model
    that takes masks is given them.

    :param expert: a model or policy with SB3's ``predict``, or a function from one observation to one action
    :param env: an env, its id, or a `VecEnv`
    :param n_episodes: how many episodes to record
    :param deterministic: passed to ``predict``
    :param seed: seeds the env
    :param cost_keys: the ``info`` keys to keep as each episode's ``costs``. Any number in an ``info`` can be given a
        limit later, so by default all of them are kept.
    """
    if not isinstance(n_episodes, int | np.integer) or n_episodes < 1:
        raise ValueError(f"n_episodes must be a positive integer, got {n_episodes!r}")

    with ExitStack() as stack:
        if isinstance(env, str):
            env = stack.enter_context(gym.make(env))
        require_readable(env.observation_space, env.action_space)
        ask = Expert(expert, env.action_space, deterministic)
        venv = protect_last_step(env if isinstance(env, VecEnv) else DummyVecEnv([lambda: env]))
        own_statistics = None if unwrap_vec_normalize(venv) else ask.normalizer
        outer, recorder = stack.enter_context(_recording(venv, n_episodes))
        if seed is not None:
            outer.seed(seed)
        obs, starts, masking = outer.reset(), np.ones(outer.num_envs, bool), None
        if isinstance(venv.action_space, gym.spaces.Discrete | gym.spaces.MultiDiscrete) and (
            has_masks(venv) or INFO_KEY in reset_infos(venv)[0]
        ):
            outer = masking = VecMasks(outer, keeps_next=False)
        while recorder.wanted.any():
            recorder.masks = None if masking is None else masking.read()
            actions = ask(own_statistics.normalize_obs(obs) if own_statistics else obs, starts, recorder.masks)
            obs, _, starts, _ = outer.step(actions)
        declared = venv.get_attr("metadata", [0])[0].get("cost_limit")
    _turn_numbers_into_costs(recorder.episodes, cost_keys, declared)
    return Demonstrations(recorder.episodes)


def _numbers_in(info: dict[str, Any]) -> dict[str, float]:
    """The entries that are one number each. They are read at once, because an env may reuse its dict or arrays."""
    numbers = {}
    for key, value in info.items():
        if getattr(value, "shape", None) in ((), (1,)) or (isinstance(value, list) and len(value) == 1):
            value = value[0] if isinstance(value, list) else value.item()
        if isinstance(key, str) and key not in _ADDED_BY_SB3:
            numbers[key] = float(value) if isinstance(value, int | float) else np.nan
    return numbers


def _turn_numbers_into_costs(episodes: list[dict[str, Any]], keys: str | Sequence[str] | None, declared: Any) -> None:
    """Give every episode the same cost keys. A step that does not report one counts as 0."""
    numbers = [episode.pop("numbers") for episode in episodes]
    seen = list({key: None for steps in numbers for step in steps for key in step})
    if keys is not None:
        required = kept = [keys] if isinstance(keys, str) else list(keys)
        if missing := [key for key in required if key not in seen]:
            warn(f"No step reported the cost_keys {missing} (seen: {seen}). They count as 0.")
    else:
        limited = [] if declared is None else list(declared) if isinstance(declared, dict) else ["cost"]
        required, kept = [*limited, "cost"], list(dict.fromkeys([*limited, *seen]))
    for key in kept:
        costs = [np.array([step.get(key, 0.0) for step in steps]) for steps in numbers]
        if all(np.isfinite(part).all() for part in costs):
            for episode, part in zip(episodes, costs, strict=True):
                episode.setdefault("costs", {})[key] = part
        elif key in required:
            raise ValueError(f"The cost info[{key!r}] must be one finite number at every step that reports it")


class _Recorder(VecEnvWrapper):
    """Keeps the episodes that pass through it."""

    def __init__(self, venv: VecEnv, n_episodes: int):
        super().__init__(venv)
        # A fixed share for each env: taking the first episodes to end would favour short ones.
        self.wanted = (n_episodes + np.arange(self.num_envs)) // self.num_envs
        self.episodes: list[dict[str, Any]] = []
        #: Those of the coming step, if the env has any.
        self.masks: np.ndarray | None = None

    def reset(self) -> Any:
        obs = self.venv.reset()
        self._open = [self._start(obs, index) for index in range(self.num_envs)]
        return obs

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions.copy()
        self.venv.step_async(actions)

    def step_wait(self) -> Any:
        obs, rewards, dones, infos = self.venv.step_wait()
        for index in np.flatnonzero(self.wanted).tolist():
            episode, info = self._open[index], infos[index]
            episode["acts"].append(self._actions[index])
            episode["rews"].append(float(rewards[index]))
            episode["numbers"].append(_numbers_in(info))
            if self.masks is not None:
                episode.setdefault("action_masks", []).append(self.masks[index])
            if not dones[index]:
                episode["obs"].append(of_env(obs, index))
                continue
            episode["truncated"] = info.get(TRUNCATED_KEY)
            episode[FINAL_OBS_KEY] = "terminal_observation" in info
            if episode[FINAL_OBS_KEY]:
                # A VecEnv casts its other observations to the space's type, but not this one.
                final = map_obs(lambda a, b: np.array(b, a.dtype), episode["obs"][-1], info["terminal_observation"])
                episode["obs"].append(final)
            self.episodes.append(episode)
            self.wanted[index] -= 1
            self._open[index] = self._start(obs, index)
        return obs, rewards, dones, infos

    @staticmethod
    def _start(obs: Any, index: int) -> dict[str, Any]:
        return {"obs": [of_env(obs, index)], "acts": [], "rews": [], "numbers": []}


@contextmanager
def _recording(env: VecEnv, n_episodes: int) -> Iterator[tuple[VecEnv, _Recorder]]:
    """The env to step, and a recorder on it: beneath `VecNormalize` if there is one, and otherwise on top."""
    normalizer: VecNormalize | None = unwrap_vec_normalize(env)
    if normalizer is None:
        recorder = _Recorder(env, n_episodes)
        yield recorder, recorder
        return
    inner, training = normalizer.venv, normalizer.training
    recorder = _Recorder(inner, n_episodes)
    normalizer.venv, normalizer.training = recorder, False
    try:
        yield env, recorder
    finally:
        normalizer.venv, normalizer.training = inner, training
