"""Tuning with Optuna: the objective for this package's algorithms, and reading a stored trial."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.storages.journal import JournalFileBackend
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_SAMPLER
from rl_zoo3.utils import ALGOS, get_callback_list
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback

from sb3_trust.core.costs import worst_violation
from sb3_trust.zoo.errors import UsageError, describe, require_known
from sb3_trust.zoo.run.evaluation import Evaluator
from sb3_trust.zoo.run.hyperparameters import merged

#: Far below any return, so that every policy within its limits outranks every policy beyond them.
_BEYOND_LIMITS = -1e12


def score(mean_return: float, mean_costs: dict[str, float], limits: dict[str, float]) -> float:
    """The return of a policy within its limits. Beyond them, a number that falls as the worst relative excess grows."""
    excess = worst_violation(mean_costs, limits) if limits else 0.0
    return mean_return if excess <= 0 else _BEYOND_LIMITS * (1 + excess)


def open_storage(storage: str) -> optuna.storages.BaseStorage:
    """What ``--storage`` names, as RL Zoo reads it. Optuna makes it if it does not exist."""
    try:
        if not storage.endswith(".log"):
            return optuna.storages.RDBStorage(storage)
        Path(storage).parent.mkdir(parents=True, exist_ok=True)
        return optuna.storages.JournalStorage(JournalFileBackend(storage))
    except Exception as error:  # each database driver has its own
        raise UsageError(
            f"cannot open --storage, which takes a .log file or a URL such as sqlite:///study.db: {describe(error)}"
        ) from error


def stored_trial(manager: ExperimentManager) -> dict[str, Any]:
    """The hyperparameters of the trial that ``--trial-id`` names."""
    storage, name, number = manager.storage, manager.study_name, manager.trial_id
    if not (storage and name):
        raise UsageError("--trial-id needs --storage and --study-name")
    if (file := storage.removeprefix("sqlite:///")).count("://") == 0 and not Path(file.partition("?")[0]).exists():
        raise UsageError(f"--storage names {file}, which does not exist")
    opened = open_storage(storage)
    require_known("study", name, optuna.get_all_study_names(opened))
    count = len(optuna.load_study(study_name=name, storage=opened).trials)
    if number not in range(-count, count):
        raise UsageError(f"--trial-id is {number}, but the study {name!r} has {count} trials, counted from 0")
    try:
        return manager.load_trial(storage, name, number)
    except (KeyError, ValueError) as error:
        raise UsageError(f"trial {number} of {name!r} is no trial of {manager.algo}: {describe(error)}") from error


class _Report(BaseCallback):
    """Reports each evaluation to the trial, and stops training where the pruner says so."""

    def __init__(self, trial: optuna.Trial):
        super().__init__()
        self._trial = trial
        self.pruned = False

    def _on_step(self) -> bool:
        assert isinstance(self.parent, EvalCallback)
        costs, limits = getattr(self.parent, "last_mean_costs", {}), getattr(self.model, "cost_limits", {})
        self._trial.report(score(self.parent.last_mean_reward, costs, limits if costs else {}), self.n_calls)
        self.pruned = self._trial.should_prune()
        return not self.pruned


def run_trial(manager: ExperimentManager, evaluator: Evaluator, trial: optuna.Trial, cost_keys: Iterable[str]) -> float:
    """Train with the trial's values, and score the policy that training returns.

    :param cost_keys: the costs to report for a model that keeps no limits
    """
    sampled = HYPERPARAMS_SAMPLER[manager.algo](trial, manager.n_actions, manager.n_envs, {})
    folder = manager.optimization_log_path and f"{manager.optimization_log_path}/trial_{trial.number}"
    env, eval_env = (
        manager.create_envs(manager.n_envs, no_log=True),
        manager.create_envs(manager.n_eval_envs, eval_env=True),
    )
    report = _Report(trial)
    try:
        verbose = manager.verbose if manager.verbose >= 2 else 0
        arguments = merged(manager._hyperparams, sampled)
        model = ALGOS[manager.algo](env=env, verbose=verbose, device=manager.device, **arguments)
        eval_freq = max(manager.n_timesteps // manager.n_evaluations // manager.n_envs, 1)
        evaluation = evaluator.callback(eval_env, eval_freq, folder, callback_after_eval=report, verbose=0)
        callbacks = [*get_callback_list({"callback": manager.specified_callbacks}), evaluation]
        model.learn(manager.n_timesteps, callback=callbacks)
        if report.pruned:
            raise optuna.TrialPruned
        limits = getattr(model, "cost_limits", {})
        result = evaluator.evaluate(model, eval_env, list(limits or cost_keys))
    except (AssertionError, ValueError) as error:
        raise optuna.TrialPruned(f"{error} (sampled: {sampled})") from error
    finally:
        env.close()
        eval_env.close()
    mean_return = float(np.mean(result["returns"]))
    costs = {key: float(np.mean(values)) for key, values in result["costs"].items()}
    trial.set_user_attr("mean_return", mean_return)
    for key, cost in costs.items():
        trial.set_user_attr(f"mean_{key}", cost)
    return score(mean_return, costs, limits)
