"""Turn a list of tasks into a VecEnv with one sub-env for each."""

from collections.abc import Callable, Sequence
from functools import partial

import gymnasium as gym
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

Task = gym.Env | str | Callable[[], gym.Env]
Tasks = Sequence[Task] | Task | VecEnv


def as_vec_env(tasks: Tasks, monitor_wrapper: bool = True) -> VecEnv:
    """A VecEnv whose sub-envs are the tasks, once their spaces are known to agree."""
    if isinstance(tasks, VecEnv):
        env = tasks
    else:
        listed = tasks if isinstance(tasks, list | tuple) else [tasks]
        if not listed:
            raise ValueError("The list of tasks is empty")
        env = DummyVecEnv([partial(_make_task, index, task, monitor_wrapper) for index, task in enumerate(listed)])
    for name in ("observation_space", "action_space"):
        first, *others = env.get_attr(name)
        for index, space in enumerate(others, start=1):
            if space != first:
                raise ValueError(
                    f"Task {index} has the {name.replace('_', ' ')} {space}, but task 0 has {first}. "
                    "All tasks need the same spaces, because one distilled policy acts in them all."
                )
    return env


def _make_task(index: int, task: Task, monitor_wrapper: bool) -> gym.Env:
    env = task() if callable(task) else maybe_make_env(task, verbose=0)
    if not isinstance(env, gym.Env):
        raise ValueError(
            f"Task {index} must be a Gymnasium env, its id or a function that returns one, not {type(env).__name__}"
        )
    return Monitor(env) if monitor_wrapper and not is_wrapped(env, Monitor) else env
