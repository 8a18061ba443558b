"""RL Zoo's experiment manager, taught this package's files, costs and tasks."""

import argparse
import copy
import shutil
import time
import traceback
import warnings
from collections import OrderedDict
from pathlib import Path
from pprint import pprint
from typing import Any

import gymnasium as gym
import optuna
from rl_zoo3.callbacks import SaveVecNormalizeCallback
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import ALGOS
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import CallbackList
from stable_baselines3.common.vec_env import VecEnv

from sb3_trust.core.constructors import parameters
from sb3_trust.core.costs import DEFAULT_KEY, CostLimit, declared_limit, limits_by_key
from sb3_trust.zoo.errors import UsageError, explain_setup_error
from sb3_trust.zoo.registry import ALGORITHMS
from sb3_trust.zoo.run.config_files import locate_demonstrations, read_entry
from sb3_trust.zoo.run.cost_logs import CostColumns, UpdateLog
from sb3_trust.zoo.run.envs import reporting_ends, task_factories
from sb3_trust.zoo.run.evaluation import Evaluator
from sb3_trust.zoo.run.experts import load_policy, locate_expert
from sb3_trust.zoo.run.folders import new_run_folder, require_writable
from sb3_trust.zoo.run.hyperparameters import (
    SCHEDULES,
    checked,
    cost_limit_of,
    is_constrained,
    merged,
    overridden,
)
from sb3_trust.zoo.run.records import BEST_STATISTICS, RunRecord, settings_of
from sb3_trust.zoo.run.tuning import open_storage, run_trial, stored_trial
from sb3_trust.zoo.run.user_code import code_digests, storable
from sb3_trust.zoo.run.verdict import describe_verdict, verdict_of

_SHIPPED = Path(__file__).parents[1] / "hyperparams"


class Manager(ExperimentManager):
    """Takes ``ExperimentManager``'s arguments, and writes RL Zoo's files plus the run's record and costs."""

    def __init__(self, *args: Any, **kwargs: Any):
        super().__init__(*args, **kwargs)
        if self.algo in ALGORITHMS and Path(self.config).parts[-3:] == ("rl_zoo3", "hyperparams", f"{self.algo}.yml"):
            self.config = str(_SHIPPED / f"{self.algo}.yml")
        self._made_folder = False
        self._tasks: list[dict[str, Any]] = []
        #: The limits known before there is a model: the file's, else the env's.
        self._limits: dict[str, float] = {}

    def resolve_entry(self) -> tuple[str, dict[str, Any]]:
        """The name of the file's entry for this env, and its checked values under those of the command line."""
        sampled = None if self.trial_id is None else stored_trial(self)
        try:
            name, entry = read_entry(self.config, self.env_name.gym_id, self._is_atari)
            overrides = dict(self.custom_hyperparams or {})
            for key, locate in (("demonstrations", locate_demonstrations), ("expert", locate_expert)):
                if key not in overrides:
                    locate(entry, Path(self.config).parent)
                locate(overrides, Path.cwd())
            if sampled is not None:
                entry = merged(entry, sampled) if self.algo in ALGORITHMS else entry | sampled
            if self.n_timesteps > 0:
                overrides["n_timesteps"] = self.n_timesteps
            if self.env_kwargs:
                overrides["env_kwargs"] = self.env_kwargs
            return name, checked(self.algo, overridden(entry, overrides))
        except UsageError as error:
            where = f"{self.config} with --hyperparams" if self.custom_hyperparams else self.config
            raise UsageError(f"{where}: {error}") from error.__cause__

    def record_of(self, entry: dict[str, Any]) -> RunRecord:
        """The record of this run before it starts."""
        start = {"trained_agent": self.trained_agent} if self.continue_training else {}
        return RunRecord(
            self.algo, self.env_name.gym_id, self.seed, settings_of(entry | start), code=code_digests(entry)
        )

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        name, entry = self.resolve_entry()
        self._record = self.record_of(entry)
        saved = OrderedDict(sorted(entry.items()))
        print(f"Hyperparameters from the {name!r} entry of {self.config}:")
        pprint(dict(saved))
        # RL Zoo writes into nested mappings, which a Python module shares with later runs.
        return {key: dict(value) if isinstance(value, dict) else value for key, value in entry.items()}, saved

    def _preprocess_hyperparams(self, hyperparams: dict[str, Any]) -> Any:
        self._tasks = hyperparams.pop("tasks", [])
        constrained, episodes = is_constrained(self.algo, hyperparams), self.n_eval_episodes * (len(self._tasks) or 1)
        self._evaluator = Evaluator(constrained, range(len(self._tasks)), episodes, self.deterministic_eval)
        if self._tasks:
            hyperparams["n_envs"] = len(self._tasks)
        if "expert" in hyperparams:
            hyperparams["expert"] = load_policy("expert", hyperparams["expert"])
        if "learner" in hyperparams:
            hyperparams["learner"] = ALGOS.get(hyperparams["learner"], hyperparams["learner"])
        if "learner_kwargs" in hyperparams:
            hyperparams["learner_kwargs"] = self._preprocess_schedules(hyperparams["learner_kwargs"] or {})
        self._route_cost_limit(hyperparams)
        # RL Zoo takes a policy only by its name.
        policy = {} if isinstance(hyperparams["policy"], str) else {"policy": hyperparams.pop("policy")}
        result = super()._preprocess_hyperparams(hyperparams)
        result[0].update(policy)
        self.env_kwargs = self.env_kwargs or {}
        # RL Zoo would evaluate without the file's env_kwargs.
        self.eval_env_kwargs = self._eval_env_kwargs_args or self.env_kwargs
        return result

    @staticmethod
    def _preprocess_schedules(hyperparams: dict[str, Any]) -> dict[str, Any]:
        for key in SCHEDULES & hyperparams.keys():
            # RL Zoo refuses a schedule that is already a function, and does not know min_std.
            if isinstance(value := hyperparams[key], str):
                hyperparams[key] = ExperimentManager._preprocess_schedules({"learning_rate": value})["learning_rate"]
            elif isinstance(value, int | float):
                hyperparams |= ExperimentManager._preprocess_schedules({key: value})
        return hyperparams

    def _route_cost_limit(self, hyperparams: dict[str, Any]) -> None:
        """Hand ``cost_limit`` to whatever keeps it. For a baseline it only says which costs to log."""
        limit = cost_limit_of(hyperparams)
        self._limits = _as_limits(limit)
        if "cost_limit" in hyperparams and "cost_limit" not in parameters(ALGOS[self.algo]):
            del hyperparams["cost_limit"]
            if self._evaluator.constrained:
                hyperparams["learner_kwargs"] = hyperparams.get("learner_kwargs", {}) | {"cost_limit": limit}
            elif self._limits:
                warnings.warn(f"{self.algo} does not keep cost_limit; its costs are only logged", stacklevel=1)

    def setup_experiment(self) -> tuple[BaseAlgorithm, dict[str, Any]] | None:
        result = None
        try:
            result = super().setup_experiment()
        except (AssertionError, TypeError, ValueError, gym.error.Error) as error:
            raise explain_setup_error(error, self.env_name.gym_id) from error
        finally:
            # `enjoy` would take a folder without a model for the latest run.
            if result is None and self._made_folder:
                shutil.rmtree(self.save_path, ignore_errors=True)
        if result is not None:
            self._record.write(Path(self.save_path))
        return result

    def create_log_folder(self) -> None:
        folder = self._new_folder()
        self.save_path, self.params_path, self._made_folder = str(folder), str(folder / self.env_name), True
        for other in filter(None, (self.params_path, self.tensorboard_log, self.optimization_log_path)):
            require_writable(Path(other))

    def _save_config(self, saved_hyperparams: dict[str, Any]) -> None:
        writer = copy.copy(self)
        writer.args = argparse.Namespace(**storable(vars(self.args)))
        ExperimentManager._save_config(writer, OrderedDict(storable(dict(saved_hyperparams))))

    def _new_folder(self) -> Path:
        require_writable(Path(self.log_path), self.env_name)
        if getattr(self.args, "uuid", False):
            return Path(self.save_path)
        return new_run_folder(Path(self.log_path), self.env_name)

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        # RL Zoo reads what to build from attributes. A copy holds them, because trials may run in threads.
        builder, logged = copy.copy(self), not (eval_env or no_log)
        wrapper, limits = self.env_wrapper, self._limits

        def wrap(env: gym.Env) -> gym.Env:
            env = reporting_ends(wrapper(env)) if wrapper else env
            if not logged:
                return env
            declared = [*_as_limits(env.metadata.get("cost_limit")), *env.metadata.get("cost_budgets", [])]
            return CostColumns(env, limits or declared or [DEFAULT_KEY])

        builder.env_wrapper = wrap
        if self._tasks:
            tasks = [(self.eval_env_kwargs if eval_env else self.env_kwargs) | task for task in self._tasks]
            spec, folder = gym.spec(self.env_name.gym_id), self.save_path if logged else None
            factories = task_factories(spec, tasks, folder, self.monitor_kwargs, builder.env_wrapper)
            builder.vec_env_class = lambda _, **options: self.vec_env_class(factories, **options)  # type: ignore[assignment]
        env = ExperimentManager.create_envs(builder, n_envs, eval_env, no_log)
        if logged:
            declared = _as_limits(declared_limit(env))
            self._limits = self._limits or declared
            if dropped := [key for key in declared if key not in self._limits]:
                warnings.warn(f"cost_limit replaces the env's own, so {dropped} are no longer limited", stacklevel=1)
        return env

    def create_callbacks(self) -> None:
        eval_freq, self.eval_freq = self.eval_freq, -1
        super().create_callbacks()
        self.eval_freq, self._eval_env = eval_freq, None
        if eval_freq > 0 and not self.optimize_hyperparameters:
            self._eval_env = self.create_envs(self.n_eval_envs, eval_env=True)
            # The final statistics overwrite RL Zoo's copy, and the best model may break its limit under those.
            folders = [self.params_path, f"{self.params_path}/{BEST_STATISTICS}"] if self.normalize else []
            on_best = CallbackList([SaveVecNormalizeCallback(1, folder) for folder in folders])
            calls = max(eval_freq // self.n_envs, 1)
            self.callbacks.append(
                self._evaluator.callback(self._eval_env, calls, self.save_path, callback_on_new_best=on_best)
            )

    def _limits_of(self, model: BaseAlgorithm) -> dict[str, float]:
        return getattr(model, "cost_limits", None) or self._limits

    def learn(self, model: BaseAlgorithm) -> None:
        log = UpdateLog(Path(self.save_path), self._limits)
        # RL Zoo ends the first callback even after Ctrl-C, so the log must not be first.
        self.callbacks = [*(self.callbacks or [CallbackList([])]), log]
        start = time.perf_counter()
        super().learn(model)
        self._record.seconds = round(time.perf_counter() - start, 3)
        self._record.finished, self._record.timesteps = log.completed, int(model.num_timesteps)
        self._record.cost_limits = self._limits_of(model)
        self._record.verdict = verdict_of(model)

    def save_trained_model(self, model: BaseAlgorithm) -> None:
        # Under RL Zoo's name for it, the model of an env with a dot in its id would not get its suffix.
        saver = copy.copy(self)
        saver.env_name = f"{self.env_name}.zip"
        ExperimentManager.save_trained_model(saver, model)
        if self._eval_env is not None:
            if self._record.finished:
                self._record.write(Path(self.save_path))  # the run is kept even if this evaluation fails
                self._record.evaluation = self._evaluator.evaluate(model, self._eval_env, [*self._limits_of(model)])
            self._eval_env.close()
        self._record.write(Path(self.save_path))
        if self._record.verdict:
            print(describe_verdict(self._record.verdict))

    def hyperparameters_optimization(self) -> None:
        if self.storage:
            open_storage(self.storage)
        try:
            super().hyperparameters_optimization()
        except ValueError as error:
            # RL Zoo asks for the best trial even where there is none. Optuna's storages word the refusal differently.
            if any(frame.name == "best_trial" for frame in traceback.extract_tb(error.__traceback__)):
                raise UsageError("no trial finished: Optuna's lines above say why each was pruned") from error
            raise

    def objective(self, trial: optuna.Trial) -> float:
        if self.algo not in ALGORITHMS:
            return super().objective(trial)
        return run_trial(self, self._evaluator, trial, self._limits)


def _as_limits(limit: CostLimit | None) -> dict[str, float]:
    return {} if limit is None else limits_by_key(limit)
