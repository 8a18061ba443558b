"""Make a ``Policy`` and a ``VecEnv`` from whatever a user passes."""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_trust.core.hyperparameters import FLAG
from sb3_trust.deploy.file_policy import FilePolicy
from sb3_trust.deploy.model_policy import ModelPolicy
from sb3_trust.deploy.policy import ControllerPolicy, Policy


def as_policy(source: Any, deterministic: bool, name: str = "model") -> Policy:
    """:param name: the argument, as the user knows it"""
    FLAG.check("deterministic", deterministic)
    if isinstance(source, Policy):
        return source
    if isinstance(source, str | os.PathLike) and not os.fspath(source).endswith(".zip"):
        return FilePolicy(source)
    if inspect.ismethod(source) and source.__name__ == "predict":
        source = source.__self__
    if inspect.isclass(source) or not (hasattr(source, "predict") or callable(source)):
        raise TypeError(
            f"{name} must have SB3's predict method or be a function of one observation, or the path of an exported "
            f"file, not {source!r}. To use a saved model, load it first."
        )
    return ModelPolicy(source, deterministic) if hasattr(source, "predict") else ControllerPolicy(source)


@contextmanager
def as_vec_env(env: GymEnv | str) -> Iterator[VecEnv]:
    """The env as a ``VecEnv``. Only one that is made here, from an id, is closed afterwards."""
    if isinstance(env, str):
        with gym.make(env) as made:
            yield DummyVecEnv([lambda: made])
    elif isinstance(env, gym.Env):
        yield DummyVecEnv([lambda: env])
    elif isinstance(env, VecEnv):
        yield env
    else:
        raise TypeError(f"env must be a Gymnasium env, its id, or a VecEnv of SB3's, not {env!r}")
