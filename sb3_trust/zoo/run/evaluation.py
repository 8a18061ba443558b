"""How a run's model is evaluated. RL Zoo's loops know nothing of cost limits, tasks or action masks."""

import dataclasses
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_trust.common.callbacks import ConstrainedEvalCallback
from sb3_trust.deploy.episodes import evaluate
from sb3_trust.deploy.model_policy import ModelPolicy
from sb3_trust.deploy.policy import Policy


class _UnlimitedEvalCallback(ConstrainedEvalCallback):
    """For a model that keeps no limits. In each env it acts as that env's task, if it has tasks."""

    def __init__(self, env: VecEnv, tasks: range, **options: Any):
        super().__init__(env, **options)
        self._tasks = tasks

    def _policy(self) -> Policy:
        return ModelPolicy(self.model, self.deterministic, self._tasks)

    def _limits(self) -> dict[str, float]:
        return {}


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
        return _UnlimitedEvalCallback(env, self.tasks, **options)

    def evaluate(self, model: BaseAlgorithm, env: VecEnv, cost_keys: list[str]) -> dict[str, Any]:
        """The returns and costs of fresh episodes, as the run's record holds them."""
        result = evaluate(ModelPolicy(model, self.deterministic, self.tasks), env, self.n_eval_episodes, cost_keys)
        costs = {key: result.costs[key].tolist() for key in cost_keys}
        return {"deterministic": self.deterministic, "returns": result.rewards.tolist(), "costs": costs}
