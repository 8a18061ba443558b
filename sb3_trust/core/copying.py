"""Deep copies of a model, of which some of SB3's parts cannot be copied as they are."""

import copy
from typing import Any

import torch as th
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.vec_env import VecEnvWrapper

from sb3_trust.core.actor_critic import without_graph


def copy_model(model: Any, attributes: dict[str, Any], envs: list[Any], memo: dict[int, Any]) -> Any:
    """A new model with copies of these attributes. The two share their logger, which has open files."""
    memo.setdefault(id(logger := attributes.get("_logger")), logger)
    networks = [value for value in attributes.values() if isinstance(value, th.nn.Module)]
    for module in (module for network in networks for module in network.modules()):
        memo.update({id(each): without_graph(each) for each in vars(module).values() if isinstance(each, Distribution)})
    memo[id(model)], states = object.__new__(type(model)), [(model, attributes)]
    # A wrapper's table of its class cannot be copied, and VecNormalize would leave its envs behind.
    for env in envs:
        while isinstance(env, VecEnvWrapper) and id(env) not in memo:
            memo[id(env)], memo[id(env.class_attributes)] = object.__new__(type(env)), env.class_attributes
            states.append((env, vars(env)))
            env = env.venv
    for original, state in states:
        vars(memo[id(original)]).update(copy.deepcopy(state, memo))
    return memo[id(model)]
