"""Search spaces of TRPO and the constrained algorithms. The cost limit belongs to the task, so none varies it."""

from typing import Any

from optuna.trial import BaseTrial

from sb3_trust.zoo.search_spaces import near_one, network, power_of_two


def _on_policy(trial: BaseTrial) -> dict[str, Any]:
    return {
        "n_steps": power_of_two(trial, "n_steps", 256, 4096),
        "batch_size": power_of_two(trial, "batch_size", 64, 256),
        "gamma": near_one(trial, "gamma", 0.95, 0.999),
        "gae_lambda": near_one(trial, "gae_lambda", 0.9, 0.99),
        "learning_rate": trial.suggest_float("learning_rate", 1e-4, 3e-3, log=True),
        "policy_kwargs": network(trial),
    }


def trust_trpo(trial: BaseTrial) -> dict[str, Any]:
    return {
        **_on_policy(trial),
        "target_kl": trial.suggest_float("target_kl", 1e-3, 0.1, log=True),
        "cg_max_steps": trial.suggest_int("cg_max_steps", 5, 30),
        "cg_damping": trial.suggest_float("cg_damping", 0.01, 0.3, log=True),
        "n_critic_updates": trial.suggest_int("n_critic_updates", 5, 30),
    }


def cpo(trial: BaseTrial) -> dict[str, Any]:
    return {**trust_trpo(trial), "cost_feedback": trial.suggest_float("cost_feedback", 0.02, 0.3, log=True)}


def pcpo(trial: BaseTrial) -> dict[str, Any]:
    return {**cpo(trial), "projection": trial.suggest_categorical("projection", ("kl", "l2"))}


def ppo_lagrangian(trial: BaseTrial) -> dict[str, Any]:
    return {
        **_on_policy(trial),
        "clip_range": trial.suggest_float("clip_range", 0.1, 0.4),
        "n_epochs": trial.suggest_int("n_epochs", 4, 20),
        "ent_coef": trial.suggest_float("ent_coef", 1e-8, 0.03, log=True),
        "pid_kp": trial.suggest_float("pid_kp", 0.05, 2.0, log=True),
        "pid_ki": trial.suggest_float("pid_ki", 0.01, 0.3, log=True),
    }


def offline_cpo(trial: BaseTrial) -> dict[str, Any]:
    return {
        "gamma": near_one(trial, "gamma", 0.95, 0.999),
        "target_kl": trial.suggest_float("target_kl", 5e-3, 0.05, log=True),
        "policy_kwargs": network(trial),
    }
