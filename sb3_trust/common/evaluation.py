"""Measure a policy's return and costs."""

from collections.abc import Iterable
from typing import Any

from stable_baselines3.common.type_aliases import GymEnv

from sb3_trust.core.costs import DEFAULT_KEY
from sb3_trust.deploy.episodes import ConstrainedEvaluation, evaluate
from sb3_trust.deploy.sources import as_policy, as_vec_env
from sb3_trust.deploy.terms import limits_for

__all__ = ["ConstrainedEvaluation", "evaluate_constrained"]


def evaluate_constrained(
    model: Any,
    env: GymEnv | str,
    n_eval_episodes: int = 10,
    deterministic: bool = True,
    cost_keys: Iterable[str] | None = None,
) -> ConstrainedEvaluation:
    """Run whole episodes, as SB3's ``evaluate_policy`` does, and add up their costs too.

    A model that was trained under ``VecNormalize`` sees the observations under its own statistics, which stay as they
    are. A model that was trained with action masks is given the env's masks.

    :param model: any policy that :func:`sb3_trust.certify` takes
    :param env: a Gymnasium env, its id, or a ``VecEnv``
    :param n_eval_episodes: how many episodes to run, spread evenly over the envs
    :param deterministic: ``False`` measures the stochastic policy, which is the one that training's logs describe
    :param cost_keys: the ``info`` keys to add up; by default those that the model limits, else those that the env's
        metadata limits, else ``"cost"``
    """
    policy = as_policy(model, deterministic)
    with as_vec_env(env) as venv:
        if cost_keys is None:
            cost_keys = limits_for(policy, venv) or [DEFAULT_KEY]
        return evaluate(policy, venv, n_eval_episodes, [cost_keys] if isinstance(cost_keys, str) else list(cost_keys))
