"""Measure a policy's return and costs."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.type_aliases import GymEnv, PolicyPredictor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_trust.common.acting import noise_is_due
from sb3_trust.common.costs import DEFAULT_LIMIT, declared_limit, describe_missing, limits_by_key, read_cost
from sb3_trust.common.hyperparameters import POSITIVE_INT

__all__ = ["ConstrainedEvaluation", "evaluate_constrained"]


@dataclass(frozen=True)
class ConstrainedEvaluation:
    """One entry an episode, in the same order in every array."""

    #: Undiscounted returns.
    rewards: np.ndarray
    #: Numbers of steps.
    lengths: np.ndarray
    #: Undiscounted sums, by ``info`` key.
    costs: dict[str, np.ndarray]


def evaluate_constrained(
    model: PolicyPredictor,
    env: GymEnv,
    n_eval_episodes: int = 10,
    deterministic: bool = False,
    cost_keys: Iterable[str] | None = None,
) -> ConstrainedEvaluation:
    """Run whole episodes, as SB3's ``evaluate_policy`` does, and add up their costs too.

    :param model: anything with SB3's ``predict``
    :param env: a Gymnasium env or a ``VecEnv``
    :param n_eval_episodes: how many episodes to run, spread evenly over the envs
    :param deterministic: ``False`` measures the stochastic policy, which is what a cost limit binds
    :param cost_keys: the ``info`` keys to add up; by default those that the model limits, else those that the env's
        metadata limits, else ``"cost"``
    """
    return _evaluate(model, env, n_eval_episodes, deterministic, cost_keys)


def _evaluate(
    model: PolicyPredictor,
    env: GymEnv,
    n_eval_episodes: int,
    deterministic: bool,
    cost_keys: Iterable[str] | None,
    on_step: Callable[[dict[str, Any], dict[str, Any]], None] | None = None,
    render: bool = False,
    warn: bool = False,
) -> ConstrainedEvaluation:
    POSITIVE_INT.check("n_eval_episodes", n_eval_episodes)
    venv: VecEnv = DummyVecEnv([lambda: env]) if isinstance(env, gym.Env) else env
    if cost_keys is None:
        cost_keys = getattr(model, "cost_limits", None) or limits_by_key(declared_limit(venv) or DEFAULT_LIMIT)
    keys = [cost_keys] if isinstance(cost_keys, str) else list(cost_keys)
    running = np.zeros((venv.num_envs, len(keys)))
    episodes: list[np.ndarray] = []
    seen: set[str] = set()

    def add_costs(step: dict[str, Any], globals_: dict[str, Any]) -> None:
        index, info = step["i"], step["info"]
        seen.update(info)
        running[index] += [read_cost(info, key) for key in keys]
        # Under a Monitor, SB3 counts only the episodes that it reports: a lost life in Atari ends none.
        if step["done"] and (not step["is_monitor_wrapped"] or "episode" in info):
            episodes.append(running[index].copy())
            running[index] = 0
        if on_step is not None:
            on_step(step, globals_)

    predictor = _WithFreshNoise(model) if getattr(model, "use_sde", False) and not deterministic else model
    rewards, lengths = evaluate_policy(
        predictor, venv, n_eval_episodes, deterministic, render, add_costs, return_episode_rewards=True, warn=warn
    )
    if missing := [key for key in keys if key not in seen]:
        warnings.warn(f"The evaluation counts 0 for {describe_missing(missing, seen)}.", stacklevel=3)
    costs = dict(zip(keys, np.array(episodes).T, strict=True))
    return ConstrainedEvaluation(np.array(rewards, float), np.array(lengths), costs)


class _WithFreshNoise:
    """Redraws gSDE's noise as training does. ``predict`` alone keeps one draw, which is another policy."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._policy = getattr(model, "policy", model)
        self._step = 0

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> Any:
        if episode_start.any() or noise_is_due(self._step, getattr(self._model, "sde_sample_freq", -1)):
            self._policy.reset_noise(len(episode_start))
        self._step += 1
        return self._model.predict(observation, state, episode_start, deterministic)
