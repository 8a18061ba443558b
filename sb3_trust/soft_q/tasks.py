"""Turn a list of tasks into a VecEnv with one sub-env for each."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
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
        envs = _make_envs(tasks if isinstance(tasks, list | tuple) else [tasks])
        monitored = [Monitor(env) if monitor_wrapper and not is_wrapped(env, Monitor) else env for env in envs]
        env = DummyVecEnv([lambda env=env: env for env in monitored])  # type: ignore[misc]
    for name in ("observation_space", "action_space"):
        first, *others = env.get_attr(name)
        for index, space in enumerate(others, start=1):
            if space != first:
                raise ValueError(
                    f"Task {index} has the {name.replace('_', ' ')} {space}, but task 0 has {first}. "
                    "All tasks need the same spaces, because one distilled policy acts in them all."
                )
    return env


def _make_envs(tasks: Sequence[Any]) -> list[gym.Env]:
    if not tasks:
        raise ValueError("The list of tasks is empty")
    made = [task() if callable(task) else task for task in tasks]
    for index, task in enumerate(made):
        if not isinstance(task, gym.Env | str):
            raise ValueError(
                f"Task {index} must be an env, its id or a function that returns one, not {type(task).__name__}"
            )
    # A VecEnv needs one render mode, so ids follow the envs that came ready-made.
    mode = next((task.render_mode for task in made if isinstance(task, gym.Env)), None)
    options: dict[str, Any] = {} if mode is None else {"render_mode": mode}
    return [gym.make(task, **options) if isinstance(task, str) else task for task in made]
