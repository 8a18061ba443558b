"""Measure a policy's return and costs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.type_aliases import GymEnv, PolicyPredictor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, is_vecenv_wrapped, unwrap_vec_normalize

from sb3_trust._alerts import warn
from sb3_trust._guards import require_finite
from sb3_trust.core.costs import (
    DEFAULT_KEY,
    CostLimit,
    declared_limit,
    describe_missing,
    limits_by_key,
    read_cost,
)
from sb3_trust.core.hyperparameters import FLAG, POSITIVE_INT
from sb3_trust.core.last_step import CopyingVecEnv, protect_last_step
from sb3_trust.core.masks import VecMasks
from sb3_trust.deploy.evaluated_policy import as_policy, follows_masks, make_act, models_statistics

__all__ = ["ConstrainedEvaluation", "evaluate_constrained"]

Policy = PolicyPredictor | Callable[..., Any]
#: An episode that lasts this many steps may never end.
_LONG_EPISODE = 100_000


@dataclass(frozen=True)
class ConstrainedEvaluation:
    """The episodes of an evaluation. Every array has one entry for each episode, in the same order."""

    #: The undiscounted returns.
    rewards: np.ndarray
    #: The numbers of steps.
    lengths: np.ndarray
    #: The undiscounted sums of the costs, by ``info`` key.
    costs: dict[str, np.ndarray]


def evaluate_constrained(
    model: Policy,
    env: GymEnv | str,
    n_eval_episodes: int = 10,
    deterministic: bool = False,
    cost_keys: Iterable[str] | None = None,
) -> ConstrainedEvaluation:
    """Run whole episodes, as SB3's ``evaluate_policy`` does, and add up their costs too.

    A model that was trained under ``VecNormalize`` sees the observations under its own statistics, which stay as they
    are. A model that was trained with action masks is given the env's masks.

    :param model: anything with SB3's ``predict``, or a function from one observation to an action
    :param env: a Gymnasium env, its id, or a ``VecEnv``
    :param n_eval_episodes: how many episodes to run, spread evenly over the envs
    :param deterministic: ``False`` measures the stochastic policy, which is what a cost limit binds
    :param cost_keys: the ``info`` keys to add up; by default those that the model limits, else those that the env's
        metadata limits, else ``"cost"``
    """
    model = as_policy(model)
    with as_vec_env(env) as venv:
        if cost_keys is None:
            cost_keys = limits_for(model, venv) or [DEFAULT_KEY]
        keys = [cost_keys] if isinstance(cost_keys, str) else list(cost_keys)
        return EpisodeRunner(model, venv, keys).run(n_eval_episodes, deterministic)


def limits_for(model: Any, env: VecEnv, cost_limit: CostLimit | None = None) -> dict[str, float]:
    """The limits that were given, else the model's, else those in the env's metadata, else none."""
    if cost_limit is None:
        cost_limit = getattr(model, "cost_limits", None) or declared_limit(env)
    return {} if cost_limit is None else limits_by_key(cost_limit)


@contextmanager
def as_vec_env(env: GymEnv | str) -> Iterator[VecEnv]:
    """The env as a ``VecEnv``. Only one that is made here, from an id, is closed afterwards."""
    if isinstance(env, str):
        with gym.make(env) as made:
            yield CopyingVecEnv([lambda: made])
    elif isinstance(env, gym.Env):
        yield CopyingVecEnv([lambda: env])
    elif isinstance(env, VecEnv):
        yield env
    else:
        raise TypeError(f"env must be a Gymnasium env, its id, or a VecEnv of SB3's, not {env!r}")


class EpisodeRunner:
    """Runs a policy's episodes, and adds up the reward and the costs under ``keys`` for each."""

    def __init__(self, model: Any, env: VecEnv, keys: Sequence[str]) -> None:
        self._model, self._env, self._keys = model, protect_last_step(env), list(keys)
        self._has_vec_monitor = is_vecenv_wrapped(env, VecMonitor)
        self._has_monitor = env.env_is_wrapped(Monitor)
        #: Whether the returns are a ``Monitor``'s, and so unchanged by wrappers around it.
        self.is_monitored = self._has_vec_monitor or all(self._has_monitor)
        #: The keys that no step of the last run reported.
        self.missing: list[str] = []

    def run(
        self,
        n_episodes: int,
        deterministic: bool,
        on_episode: Callable[[dict[str, float], Mapping[str, Any]], None] | None = None,
        render: bool = False,
    ) -> ConstrainedEvaluation:
        """Reset the envs and run ``n_episodes``.

        :param on_episode: called with the costs and the last ``info`` of each episode
        """
        POSITIVE_INT.check("n_eval_episodes", n_episodes)
        FLAG.check("deterministic", deterministic)
        keys, n_envs = self._keys, self._env.num_envs
        # Each env owes a fixed number of episodes. Taking the first ones to end would favour short episodes.
        owed = [(n_episodes + index) // n_envs for index in range(n_envs)]
        returns, lengths, costs = [0.0] * n_envs, [0] * n_envs, [dict.fromkeys(keys, 0.0) for _ in range(n_envs)]
        episodes: list[tuple[float, ...]] = []
        seen: set[str] = set()
        with models_statistics(self._model, self._env) as normalize:
            for index, reward, done, info in self._steps(owed, normalize, deterministic, render):
                seen.update(info)
                returns[index] += reward
                lengths[index] += 1
                for key in keys:
                    costs[index][key] += read_cost(info, key)
                if lengths[index] == _LONG_EPISODE:
                    warn(
                        f"An episode has lasted {_LONG_EPISODE} steps, and the evaluation waits for its end. "
                        "If the env has no time limit, wrap it in gymnasium.wrappers.TimeLimit.",
                    )
                if not (done and self._ends_episode(index, info, lengths[index])):
                    continue
                if "episode" in info and (self._has_vec_monitor or self._has_monitor[index]):
                    returns[index], lengths[index] = info["episode"]["r"], info["episode"]["l"]
                episodes.append((returns[index], lengths[index], *costs[index].values()))
                if on_episode is not None:
                    on_episode(costs[index], info)
                returns[index], lengths[index], costs[index] = 0.0, 0, dict.fromkeys(keys, 0.0)
                owed[index] -= 1
        self.missing = [key for key in keys if key not in seen]
        if self.missing:
            warn(f"The evaluation counts 0 for {describe_missing(self.missing, seen)}.")
        all_returns, all_lengths, *all_costs = np.array(episodes, float).T
        return ConstrainedEvaluation(all_returns, all_lengths.astype(int), dict(zip(costs[0], all_costs, strict=True)))

    def _steps(
        self, owed: list[int], normalize: Callable[[Any], Any], deterministic: bool, render: bool
    ) -> Iterator[tuple[int, float, bool, dict[str, Any]]]:
        """The index, raw reward, done flag and info of every step of each env that still owes an episode."""
        env, normalizer = self._env, unwrap_vec_normalize(self._env)
        act = make_act(self._model, env, deterministic)
        obs, starts = env.reset(), np.ones(env.num_envs, bool)
        masker = None
        if follows_masks(self._model, env):
            env = masker = VecMasks(env, keeps_next=False)
        while any(owed):
            _require_finite_observation(obs if normalizer is None else normalizer.old_obs)
            masks = masker.read() if masker is not None and masker.has_found else None
            obs, rewards, starts, infos = env.step(act(normalize(obs), starts, masks))
            raw_rewards = rewards if normalizer is None else normalizer.old_reward
            for index, step in enumerate(zip(raw_rewards.tolist(), starts.tolist(), infos, strict=True)):
                if owed[index]:
                    yield index, *step
            if render:
                self._env.render()

    def _ends_episode(self, index: int, info: Mapping[str, Any], length: int) -> bool:
        """Whether a step that is done ends an episode, rather than one of its lives as in Atari."""
        if "episode" in info or not self._has_monitor[index] or info.get("TimeLimit.truncated"):
            return True
        # A wrapper around the Monitor has sent `done`. The Monitor has started anew only if the env was really reset.
        return len(self._env.get_attr("rewards", index)[0]) < length


def _require_finite_observation(obs: Any) -> None:
    try:
        require_finite("observation", obs)
    except ValueError:
        raise ValueError("Found a NaN or an infinity in an observation of the evaluation.") from None
