"""Callbacks that know about cost limits."""

import copy
import os
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import (
    BaseCallback,
    CallbackList,
    EvalCallback,
    StopTrainingOnNoModelImprovement,
)
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecMonitor, is_vecenv_wrapped, unwrap_vec_normalize

from sb3_trust._alerts import warn
from sb3_trust.core.costs import CostLimit, worst_violation
from sb3_trust.core.log_keys import record_cost
from sb3_trust.deploy.episodes import ConstrainedEvaluation, Episode, evaluate
from sb3_trust.deploy.policy import Policy
from sb3_trust.deploy.sources import as_policy
from sb3_trust.deploy.terms import limits_for
from sb3_trust.storage.files import atomic_write

__all__ = ["ConstrainedEvalCallback"]


class ConstrainedEvalCallback(EvalCallback):
    """An ``EvalCallback`` whose best model is the best within its limits, or the least violating while none is.

    ``best_mean_reward`` stays at ``-inf`` while no model is within the limits, so that
    ``StopTrainingOnRewardThreshold`` never stops at an unsafe one. ``StopTrainingOnNoModelImprovement`` counts every
    new best model as an improvement, also one that only violates less. Under ``VecNormalize``, the best model's
    statistics are saved beside it as ``best_model_vecnormalize.pkl``. The other arguments are ``EvalCallback``'s.

    :param cost_limit: a number or a dict; by default the model's present limits, else those in the env's metadata
    """

    def __init__(
        self,
        eval_env: GymEnv,
        callback_on_new_best: BaseCallback | None = None,
        callback_after_eval: BaseCallback | None = None,
        n_eval_episodes: int = 5,
        eval_freq: int = 10_000,
        log_path: str | None = None,
        best_model_save_path: str | None = None,
        deterministic: bool = True,
        render: bool = False,
        verbose: int = 1,
        warn: bool = True,
        *,
        cost_limit: CostLimit | None = None,
    ) -> None:
        super().__init__(
            eval_env,
            callback_on_new_best,
            callback_after_eval,
            n_eval_episodes,
            eval_freq,
            log_path,
            best_model_save_path,
            deterministic,
            render,
            verbose,
            warn,
        )
        self.cost_limit = cost_limit
        self.evaluations_costs: dict[str, list[list[float]]] = {}
        self.last_mean_costs: dict[str, float] = {}
        self.best_mean_costs: dict[str, float] = {}
        self._reward_of_best = -np.inf

    def _init_callback(self) -> None:
        super()._init_callback()
        self._limits()  # fails now, not at the first evaluation

    def _policy(self) -> Policy:
        return as_policy(self.model, self.deterministic)

    def _limits(self) -> dict[str, float]:
        if limits := limits_for(self._policy(), self.eval_env, self.cost_limit):
            return limits
        raise ValueError("Neither the model nor the env has a cost limit: pass cost_limit to the callback")

    def _on_step(self) -> bool:
        if self.eval_freq <= 0 or self.n_calls % self.eval_freq != 0:
            return True
        self._share_statistics()
        limits = self._limits()
        self._is_success_buffer = []
        env = self.eval_env
        if self.warn and not (is_vecenv_wrapped(env, VecMonitor) or all(env.env_is_wrapped(Monitor))):
            warn("The evaluation env has no Monitor, so the returns include any changes that its wrappers make.")
        options = {"on_episode": self._note_success, "render": self.render}
        result = evaluate(self._policy(), env, self.n_eval_episodes, list(limits), **options)
        self.last_mean_reward = float(result.rewards.mean())
        self.last_mean_costs = {key: float(costs.mean()) for key, costs in result.costs.items()}
        self._keep(result)
        self._report(result, limits)
        go_on = self._take_as_best(limits) if self._beats_best(limits) else True
        return go_on and self._on_event()

    def _share_statistics(self) -> None:
        """Leave the training statistics in the evaluation env, as ``EvalCallback`` does, however either is wrapped."""
        source, target = self.model.get_vec_normalize_env(), unwrap_vec_normalize(self.eval_env)
        if source is not None and target is not None and source is not target:
            for name in {"obs_rms", "ret_rms"} & vars(source).keys():
                setattr(target, name, copy.deepcopy(getattr(source, name)))

    def _note_success(self, episode: Episode, info: Mapping[str, Any]) -> None:
        self._log_success_callback({"info": info, "done": True}, {})

    def _beats_best(self, limits: dict[str, float]) -> bool:
        if not self.best_mean_costs:
            return True
        # The best is judged by the present limits, which a curriculum may have moved.
        best = worst_violation(self.best_mean_costs, limits), -self._reward_of_best
        return (worst_violation(self.last_mean_costs, limits), -self.last_mean_reward) < best

    def _take_as_best(self, limits: dict[str, float]) -> bool:
        if self.best_model_save_path is not None:
            self.model.save(os.path.join(self.best_model_save_path, "best_model"))
            if (normalizer := self.model.get_vec_normalize_env()) is not None:
                with atomic_write(os.path.join(self.best_model_save_path, "best_model_vecnormalize.pkl")) as file:
                    pickle.dump(normalizer, file)
        safe = worst_violation(self.last_mean_costs, limits) == 0
        self.best_mean_costs, self._reward_of_best = self.last_mean_costs, self.last_mean_reward
        self.best_mean_reward = self.last_mean_reward if safe else -np.inf
        for stop in _stops_for_no_improvement(self.callback):
            # It watches only `best_mean_reward`, so it is about to count this evaluation as one without improvement.
            stop.no_improvement_evals = -1 if stop.n_calls >= stop.min_evals else 0
        if self.verbose >= 1:
            print(f"New best model{' within the limits' * bool(limits)}" if safe else "New least violating model")
        return self.callback_on_new_best is None or self.callback_on_new_best.on_step()

    def _keep(self, result: ConstrainedEvaluation) -> None:
        self.evaluations_timesteps.append(self.num_timesteps)
        self.evaluations_results.append(result.rewards.tolist())
        self.evaluations_length.append(result.lengths.tolist())
        for key, costs in result.costs.items():
            self.evaluations_costs.setdefault(key, []).append(costs.tolist())
        arrays: dict[str, Any] = {f"costs_{key}": costs for key, costs in self.evaluations_costs.items()}
        if self._is_success_buffer:
            self.evaluations_successes.append(self._is_success_buffer)
            arrays["successes"] = self.evaluations_successes
        arrays.update(
            timesteps=self.evaluations_timesteps, results=self.evaluations_results, ep_lengths=self.evaluations_length
        )
        if self.log_path is not None:
            with atomic_write(self.log_path, ".npz") as file:
                np.savez(file, **arrays)

    def _report(self, result: ConstrainedEvaluation, limits: dict[str, float]) -> None:
        if self.verbose >= 1:
            costs = "".join(f", {key}={cost:.2f} (limit {limits[key]:g})" for key, cost in self.last_mean_costs.items())
            print(f"Eval num_timesteps={self.num_timesteps}, episode_reward={self.last_mean_reward:.2f}{costs}")
        self.logger.record("eval/mean_reward", self.last_mean_reward)
        self.logger.record("eval/mean_ep_length", float(result.lengths.mean()))
        for key, cost in self.last_mean_costs.items():
            record_cost(self.logger, "eval/mean_{}", key, cost)
        if self._is_success_buffer:
            self.logger.record("eval/success_rate", float(np.mean(self._is_success_buffer)))
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)


def _stops_for_no_improvement(callback: BaseCallback | None) -> Iterator[StopTrainingOnNoModelImprovement]:
    if isinstance(callback, StopTrainingOnNoModelImprovement):
        yield callback
    elif isinstance(callback, CallbackList):
        for child in callback.callbacks:
            yield from _stops_for_no_improvement(child)
