"""Acting for RL Zoo's loops, which pass ``predict`` neither a task nor action masks."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_trust.common.observations import index_obs

__all__ = ["ActingEvalCallback", "acting_on"]


class _ModelOnEnv:
    """The model in all but ``predict``."""

    def __init__(self, model: Any, masked_env: VecEnv | None, tasks: Sequence[int]):
        self._model, self._masked_env, self._tasks = model, masked_env, tasks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> Any:
        def act(rows: slice, **options: Any) -> np.ndarray:
            if masks is not None:
                options["action_masks"] = masks[rows]
            return self._model.predict(index_obs(observation, rows), deterministic=deterministic, **options)[0]

        masks = None if self._masked_env is None else get_action_masks(self._masked_env)
        if not self._tasks:
            return act(slice(None)), None
        return np.concatenate([act(slice(row, row + 1), task=task) for row, task in enumerate(self._tasks)]), None


def acting_on(model: Any, env: VecEnv, tasks: Sequence[int] = ()) -> Any:
    """The model, whose ``predict`` follows the env's action masks and acts in each sub-env as that one's task.

    :param tasks: the task of each sub-env, for a multi-task model
    """
    predict = getattr(model, "learner", model).predict
    masked = "action_masks" in inspect.signature(predict).parameters and is_masking_supported(env)
    return _ModelOnEnv(model, env if masked else None, tasks) if masked or tasks else model


class ActingEvalCallback(EvalCallback):
    """An ``EvalCallback`` that evaluates ``acting_on`` the model."""

    def __init__(self, env: VecEnv, tasks: range, **options: Any):
        super().__init__(env, **options)
        self._tasks = tasks

    def init_callback(self, model: BaseAlgorithm) -> None:
        super().init_callback(acting_on(model, self.eval_env, self._tasks))
