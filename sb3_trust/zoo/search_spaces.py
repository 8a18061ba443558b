"""Optuna's search spaces: for each algorithm, the range of each argument that is varied.

No space varies the cost limit, which belongs to the task. A range depends on the trial alone, so that replaying a
stored trial gives the same arguments. A mapping such as ``policy_kwargs`` is merged into the file's.
"""

from collections.abc import Callable
from typing import Any

from optuna.trial import BaseTrial
from torch import nn

#: Suggests a value for the argument of this name.
Range = Callable[[BaseTrial, str], Any]
SearchSpace = dict[str, Range]

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}


def sample(space: SearchSpace, trial: BaseTrial) -> dict[str, Any]:
    arguments = {name: suggest(trial, name) for name, suggest in space.items()}
    for name, value in arguments.items():
        if name not in trial.params and isinstance(value, int | float):
            trial.set_user_attr(name, value)
    return arguments


def uniform(low: float, high: float, log: bool = False) -> Range:
    return lambda trial, name: trial.suggest_float(name, low, high, log=log)


def log_uniform(low: float, high: float) -> Range:
    return uniform(low, high, log=True)


def integer(low: int, high: int, log: bool = False) -> Range:
    return lambda trial, name: trial.suggest_int(name, low, high, log=log)


def choice(*options: Any) -> Range:
    return lambda trial, name: trial.suggest_categorical(name, options)


def power_of_two(low: int, high: int) -> Range:
    return lambda trial, name: 2 ** trial.suggest_int(f"{name}_pow", low.bit_length() - 1, high.bit_length() - 1)


def near_one(low: float, high: float) -> Range:
    """A number such as a discount, which is log-uniform in its distance from 1."""
    return lambda trial, name: 1 - trial.suggest_float(f"one_minus_{name}", 1 - high, 1 - low, log=True)


def _network(trial: BaseTrial, _: str) -> dict[str, Any]:
    width, activation = choice(64, 256)(trial, "net_width"), choice(*_ACTIVATIONS)(trial, "activation_fn")
    return {"net_arch": [width, width], "activation_fn": _ACTIVATIONS[activation]}


_ON_POLICY = {
    "n_steps": power_of_two(256, 4096),
    "batch_size": power_of_two(64, 256),
    "gamma": near_one(0.95, 0.999),
    "gae_lambda": near_one(0.9, 0.99),
    "learning_rate": log_uniform(1e-4, 3e-3),
    "policy_kwargs": _network,
}
TRPO = _ON_POLICY | {
    "target_kl": log_uniform(1e-3, 0.1),
    "cg_max_steps": integer(5, 30),
    "cg_damping": log_uniform(0.01, 0.3),
    "n_critic_updates": integer(5, 30),
}
CPO = TRPO | {"cost_feedback": log_uniform(0.02, 0.3)}
PCPO = CPO | {"projection": choice("kl", "l2")}
PPO_LAGRANGIAN = _ON_POLICY | {
    "clip_range": uniform(0.1, 0.4),
    "n_epochs": integer(4, 20),
    "ent_coef": log_uniform(1e-8, 0.03),
    "pid_kp": log_uniform(0.05, 2.0),
    "pid_ki": log_uniform(0.01, 0.3),
}
OFFLINE_CPO = {"gamma": near_one(0.95, 0.999), "target_kl": log_uniform(5e-3, 0.05), "policy_kwargs": _network}

SAC: SearchSpace = {
    "gamma": near_one(0.95, 0.999),
    "learning_rate": log_uniform(2e-4, 3e-3),
    "batch_size": power_of_two(64, 512),
    "tau": log_uniform(0.005, 0.05),
    "n_steps": integer(1, 5),
    "critic_reduction": choice("mean", "min"),
    "policy_kwargs": lambda trial, _: {"net_arch": [power_of_two(64, 256)(trial, "net_width")] * 2},
}

ACER = {
    "learning_rate": log_uniform(1e-4, 3e-3),
    "n_steps": power_of_two(4, 64),
    "gamma": near_one(0.9, 0.999),
    "ent_coef": log_uniform(1e-5, 0.1),
    "buffer_size": power_of_two(4096, 131072),
    "batch_size": power_of_two(64, 512),
    "replay_ratio": power_of_two(1, 8),
    "correction_term": log_uniform(0.5, 20),
    "retrace_lambda": uniform(0.5, 1.0),
    "alpha": near_one(0.9, 0.999),
    "delta": log_uniform(0.01, 10),
    "policy_kwargs": _network,
}

_CRITICS = {
    "gamma": near_one(0.95, 0.999),
    "learning_rate": log_uniform(1e-4, 5e-3),
    "batch_size": power_of_two(32, 256),
    "tau": log_uniform(0.005, 0.2),
    "train_freq": power_of_two(1, 8),
    "policy_kwargs": _network,
}
# The entropy stays below log 2, so that it can be met with any number of actions.
DISCRETE_SAC = _CRITICS | {"use_actor": choice(False, True), "target_entropy": uniform(0.05, 0.6)}
SOFT_Q = _CRITICS | {"ent_coef": log_uniform(1e-3, 1.0)}
DISTRAL = _CRITICS | {
    "alpha": uniform(0.5, 1.0),
    "beta": log_uniform(2.0, 100.0),
    "distillation_window": power_of_two(256, 8192),
}

_CLONING = {"learning_rate": log_uniform(1e-4, 1e-2), "max_grad_norm": log_uniform(0.3, 10), "policy_kwargs": _network}
ASQF = _CLONING | {
    "n_steps": power_of_two(512, 4096),
    "batch_size": power_of_two(128, 2048),
    "n_epochs": integer(5, 50, log=True),
}
ASAF = ASQF | {"window_size": power_of_two(1, 128)}
BC = _CLONING | {"batch_size": power_of_two(32, 512), "validation_fraction": uniform(0.05, 0.3)}
DAGGER = _CLONING | {
    "expert_decay": uniform(0.0, 0.9),
    "n_steps": power_of_two(64, 1024),
    "gradient_steps": power_of_two(32, 512),
}

# Only what every learner has, so that any `learner` serves.
_LEARNER = {"gamma": near_one(0.9, 0.995), "learning_rate": log_uniform(1e-4, 5e-3), "policy_kwargs": _network}
_ADVERSARIAL: SearchSpace = _LEARNER | {
    "gradient_penalty_coef": log_uniform(1e-3, 1.0),
    "disc_learning_rate": log_uniform(1e-4, 1e-2),
    "disc_gradient_steps": power_of_two(2, 32),
    "disc_net_arch": lambda trial, _: [power_of_two(32, 256)(trial, "disc_width")] * 2,
}
GAIL = _ADVERSARIAL | {"reward_type": choice("logit", "positive", "negative")}
DAC = _ADVERSARIAL | {"demonstration_share": uniform(0, 0.5)}
AIRL = _ADVERSARIAL | {"entropy_weight": uniform(0, 1)}
SQIL = _LEARNER | {
    "batch_size": power_of_two(64, 512),
    "tau": log_uniform(0.005, 0.1),
    "train_freq": power_of_two(1, 8),
    "ent_coef": log_uniform(0.01, 0.5),
}
