"""How a run's model is evaluated. RL Zoo's loops know nothing of cost limits, tasks or action masks."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_trust.common.callbacks import ConstrainedEvalCallback
from sb3_trust.core.masks import VecMasks
from sb3_trust.deploy.episodes import evaluate_constrained
from sb3_trust.deploy.evaluated_policy import follows_masks
from sb3_trust.ops.observations import index_obs


class _ModelOnEnv:
    """The model in all but ``predict``."""

    def __init__(self, model: Any, masker: VecMasks | None, tasks: Sequence[int]):
        self._model, self._masker, self._tasks = model, masker, tasks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> Any:
        def act(rows: slice, **options: Any) -> np.ndarray:
            if masks is not None:
                options["action_masks"] = masks[rows]
            return self._model.predict(index_obs(observation, rows), deterministic=deterministic, **options)[0]

        masks = self._masker.read() if self._masker is not None and self._masker.has_found else action_masks
        if not self._tasks:
            return act(slice(None)), None
        return np.concatenate([act(slice(row, row + 1), task=task) for row, task in enumerate(self._tasks)]), None


def acting_on(model: Any, masker: VecMasks | None, tasks: Sequence[int] = ()) -> Any:
    """The model, with a ``predict`` that follows an env's action masks and acts in each sub-env as that one's task.

    :param masker: the env, if the model is to follow its masks
    :param tasks: the task of each sub-env, for a multi-task model
    """
    return _ModelOnEnv(model, masker, tasks) if masker is not None or tasks else model


class _ActingEvalCallback(EvalCallback):
    """An ``EvalCallback`` that evaluates ``acting_on`` the model."""

    def __init__(self, env: VecEnv, tasks: range, **options: Any):
        super().__init__(env, **options)
        self._tasks, self._plain_env = tasks, env

    @property
    def training_env(self) -> VecEnv:
        # SB3 copies the statistics wrapper by wrapper, so the two envs need the same wrappers.
        env = super().training_env
        return env if self.eval_env is self._plain_env else VecMasks(env, keeps_next=False)

    def init_callback(self, model: BaseAlgorithm) -> None:
        masker = VecMasks(self._plain_env, keeps_next=False) if follows_masks(model, self._plain_env) else None
        self.eval_env = masker or self._plain_env
        super().init_callback(acting_on(model, masker, self._tasks))


@dataclasses.dataclass
class Evaluator:
    """Evaluates a model in the same way during training, after it, and in the tuner's trials.

    :param constrained: whether the model keeps cost limits
    :param tasks: the task of each sub-env, for a multi-task model
    """

    constrained: bool
    tasks: range
    n_eval_episodes: int
    deterministic: bool

    def callback(self, env: VecEnv, eval_freq: int, folder: str | None, **options: Any) -> EvalCallback:
        """The callback that keeps the best model: for a constrained algorithm, the best within its limits."""
        options |= {"eval_freq": eval_freq, "log_path": folder, "best_model_save_path": folder}
        options |= {"n_eval_episodes": self.n_eval_episodes, "deterministic": self.deterministic}
        if self.constrained:
            return ConstrainedEvalCallback(env, **options)
        return _ActingEvalCallback(env, self.tasks, **options)

    def evaluate(self, model: BaseAlgorithm, env: VecEnv, cost_keys: list[str]) -> dict[str, Any]:
        """The returns and costs of fresh episodes, as the run's record holds them."""
        actor = acting_on(model, None, self.tasks)
        result = evaluate_constrained(actor, env, self.n_eval_episodes, self.deterministic, cost_keys)
        costs = {key: result.costs[key].tolist() for key in cost_keys}
        return {"deterministic": self.deterministic, "returns": result.rewards.tolist(), "costs": costs}
