"""Checking an entry's keys and values against the constructors that will receive them."""

import inspect
import types
import typing
import warnings
from collections.abc import Mapping
from typing import Any

import rl_zoo3.exp_manager
from rl_zoo3.utils import ALGOS, get_class_by_name
from stable_baselines3.common.vec_env import VecNormalize

from sb3_trust.core.constructors import parameters
from sb3_trust.core.costs import DEFAULT_KEY
from sb3_trust.imitation import AIRL, ASAF, ASQF, BC, GAIL, SQIL
from sb3_trust.offline import OfflineCPO
from sb3_trust.zoo.errors import UsageError, require_known
from sb3_trust.zoo.run.yaml_files import read_scalar

_NONE = type(None)
#: The keys that RL Zoo or this package reads, beside the algorithm's own.
_RUN_KEYS: dict[str, Any] = {
    "n_timesteps": int,
    "n_envs": int,
    "frame_stack": int,
    "normalize": bool | dict,
    "env_kwargs": dict | None,
    "monitor_kwargs": dict,
    "env_wrapper": Any,
    "vec_env_wrapper": Any,
    "callback": Any,
    "cost_limit": float | dict | None,
}
_NOISE_KEYS: dict[str, Any] = {"noise_type": str, "noise_std": float}
_SET_BY_FLAGS = {"env", "seed", "verbose", "device", "tensorboard_log"}
SCHEDULES = {"learning_rate", "clip_range", "clip_range_vf", "delta_std", "min_std"}
#: RL Zoo evaluates these itself, and its ``enjoy`` looks for some in ``config.yml`` as they were typed.
_KEPT_AS_TEXT = {"policy_kwargs", "replay_buffer_class", "replay_buffer_kwargs", "normalize", "monitor_kwargs"}
_NAMES = {"learner", "demonstrations"}
_NOUNS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    dict: "a mapping",
    list: "a list",
    str: "a name",
    type: "a class",
}


def is_constrained(algo: str, entry: Mapping[str, Any]) -> bool:
    """Whether the algorithm, or the learner that it trains, keeps cost limits."""
    return all("cost_limit" in parameters(trainer) for trainer in _trainers(algo, entry.get("learner")))


def needs_demonstrations(algo: str) -> bool:
    """Whether the algorithm learns from nothing else. DAgger has its expert, and the rest have the env's rewards."""
    return issubclass(ALGOS[algo], ASAF | ASQF | BC | GAIL | AIRL | SQIL | OfflineCPO)


def evaluated(key: str, value: Any) -> Any:
    """Text such as ``dict(activation_fn=nn.ReLU)``, evaluated with the names that RL Zoo offers it."""
    if not isinstance(value, str):
        return value
    try:
        return eval(value, dict(vars(rl_zoo3.exp_manager)))
    except Exception as error:
        raise UsageError(f"{key} is {value!r}, which is not valid Python here: {error}") from error


def merged(entry: Mapping[str, Any], sampled: Mapping[str, Any]) -> dict[str, Any]:
    """An entry under a trial's values. The rest of a mapping such as ``policy_kwargs`` stays as the file has it."""
    result = dict(entry)
    for key, value in sampled.items():
        result[key] = merged(evaluated(key, entry.get(key)) or {}, value) if isinstance(value, dict) else value
    return result


def overridden(entry: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """An entry under the command line's values. A new ``cost_limit`` never drops the entry's others in silence."""
    result, before = {**entry, **overrides}, cost_limit_of(entry)
    after = _typed("cost_limit", overrides.get("cost_limit"), _RUN_KEYS["cost_limit"])
    if not isinstance(before, dict) or after is None:
        return result
    if isinstance(after, dict):
        if dropped := [key for key in before if key not in after]:
            warnings.warn(f"The new cost_limit replaces the old, so {dropped} are no longer limited", stacklevel=1)
    elif len(before) > 1 and DEFAULT_KEY not in before:
        raise UsageError(f'cost_limit:{after} does not say which limit it changes. Give all: cost_limit:"{before}"')
    elif before.keys() - {DEFAULT_KEY}:
        result["cost_limit"] = before | {DEFAULT_KEY if DEFAULT_KEY in before else next(iter(before)): after}
    return result


def cost_limit_of(entry: Mapping[str, Any]) -> Any:
    """The entry's ``cost_limit``, or else its learner's."""
    learner_kwargs = _typed("learner_kwargs", entry.get("learner_kwargs"), dict | None) or {}
    return _typed("cost_limit", entry.get("cost_limit", learner_kwargs.get("cost_limit")), _RUN_KEYS["cost_limit"])


def checked(algo: str, entry: Mapping[str, Any]) -> dict[str, Any]:
    """The entry with each value in the type that its key wants.

    :raises UsageError: for an unknown key, a missing one, or a value that cannot be what its key wants
    """
    accepted = parameters(ALGOS[algo])
    if flags := sorted(_SET_BY_FLAGS & entry.keys()):
        raise UsageError(f"{flags[0]} is set on the command line, with --{flags[0].replace('_', '-')}")
    accepted = {key: kind for key, kind in accepted.items() if key not in _SET_BY_FLAGS} | _RUN_KEYS
    if "action_noise" in accepted:
        accepted |= _NOISE_KEYS
    if hasattr(ALGOS[algo], "task_policy"):
        accepted["tasks"] = list
    result = _typed_mapping(f"{algo} hyperparameter", entry, accepted)

    for key in ("policy", "n_timesteps"):
        if key not in result:
            raise UsageError(f"{key} is missing")
    if needs_demonstrations(algo) and result.get("demonstrations") is None:
        raise UsageError(f"{algo} needs demonstrations: give their path in the file, or as -params demonstrations:PATH")
    if "expert" in accepted and result.get("expert") is None:
        raise UsageError(f"{algo} needs an expert: give a run's folder or a function, as in -params expert:module.name")
    for key in ("n_timesteps", "n_envs", "frame_stack"):
        if result.get(key, 1) < 1:
            raise UsageError(f"{key} must be at least 1, not {result[key]}")
    trainers = _trainers(algo, result.get("learner"))
    _check_policy(trainers, result)
    _check_learner_kwargs(trainers, result)
    _check_tasks(result)
    for key in ("env_wrapper", "vec_env_wrapper", "callback"):
        _check_class_names(key, result.get(key))
    if isinstance(normalize := evaluated("normalize", result.get("normalize")), dict):
        options = _typed_mapping("normalize key", normalize, parameters(VecNormalize))
        result["normalize"] = result["normalize"] if isinstance(result["normalize"], str) else options
    if isinstance(limits := result.get("cost_limit"), dict):
        result["cost_limit"] = {key: _typed(f"cost_limit of {key!r}", limit, float) for key, limit in limits.items()}
    return result


def _typed_mapping(kind: str, values: Mapping[str, Any], accepted: Mapping[str, Any]) -> dict[str, Any]:
    for key in values:
        require_known(kind, key, accepted)
    return {key: _typed(key, value, accepted[key]) for key, value in values.items()}


def _kinds(annotation: Any) -> set[Any]:
    """The classes that an annotation allows, with ``Any`` for what cannot be told."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return set().union(*map(_kinds, arguments))
    if origin is typing.Literal:
        return set(map(type, arguments))
    cls = origin or annotation
    if not isinstance(cls, type) or cls in (inspect.Parameter.empty, object):
        return {Any}
    return {dict if issubclass(cls, Mapping) else cls}


def _typed(key: str, value: Any, annotation: Any) -> Any:
    if key in ("reward_fn", "cost_fn") and isinstance(value, str):
        return imported(key, value)
    kinds = _kinds(annotation)
    if Any in kinds or (isinstance(value, str) and (str in kinds or key in _NAMES)):
        return value
    if isinstance(value, str):
        if key in SCHEDULES and value.startswith(("lin_", "linear_")):
            _typed(f"the start of {key}'s schedule", value.partition("_")[2], float)
            return value
        value = read_scalar(value)
    if isinstance(value, str) and (type in kinds or (dict in kinds and value.startswith(("dict", "{")))):
        result = imported(key, value) if type in kinds and _is_import_path(value) else evaluated(key, value)
        return value if key in _KEPT_AS_TEXT else result
    if isinstance(value, float) and value.is_integer() and int in kinds and float not in kinds:
        return int(value)
    fits = type(value) in kinds or (type(value) is int and (float in kinds or (bool in kinds and value in (0, 1))))
    # Only what YAML can hold is judged; an object from a Python file is the constructor's to judge.
    judged = type(value) in (str, bool, int, float, _NONE) or (
        type(value) in (dict, list) and kinds <= {*_NOUNS, _NONE}
    )
    if judged and not fits:
        wanted = [noun for kind, noun in _NOUNS.items() if kind in kinds] + ["lin_<number>"] * (key in SCHEDULES)
        found = "empty" if value is None else repr(value)
        raise UsageError(f"{key} is {found}, but must be {' or '.join(wanted) or annotation}")
    return value


def _is_import_path(text: str) -> bool:
    return "." in text and text.partition(".")[0] not in vars(rl_zoo3.exp_manager)


def imported(key: str, name: str) -> Any:
    """The class or function that ``module.name`` stands for."""
    try:
        return get_class_by_name(name)
    except AttributeError as error:
        require_known(key, error.name, dir(error.obj))
        raise
    except (ImportError, ValueError) as error:
        raise UsageError(f"{key} is {name!r}, which cannot be imported as module.name: {error}") from error


def _check_class_names(key: str, listed: Any) -> None:
    for item in listed if isinstance(listed, list) else [listed]:
        for name in item if isinstance(item, dict) else [item]:
            if isinstance(name, str):
                imported(key, name)


def _trainers(algo: str, learner: Any) -> list[Any]:
    """The classes that may receive the policy: the algorithm, its learner, or any if it chooses the learner itself."""
    if isinstance(learner, str):
        require_known("learner", learner, ALGOS)
    if learner:
        return [ALGOS.get(learner, learner)]
    return list(ALGOS.values()) if "learner" in parameters(ALGOS[algo]) else [ALGOS[algo]]


def _parameters_of_any(classes: list[type]) -> dict[str, Any]:
    if len(classes) == 1:
        return parameters(classes[0])
    return {name: Any for cls in classes for name in parameters(cls)}


def _check_policy(trainers: list[Any], entry: dict[str, Any]) -> None:
    policy, given = entry["policy"], entry.get("policy_kwargs")
    if isinstance(policy, str) and "." in policy.strip("."):
        imported("policy", policy)
    elif isinstance(policy, str):
        require_known("policy", policy, [name for trainer in trainers for name in trainer.policy_aliases])
        classes = [trainer.policy_aliases[policy] for trainer in trainers if policy in trainer.policy_aliases]
        options = evaluated("policy_kwargs", given) or {}
        options = _typed_mapping("policy_kwargs key", options, _parameters_of_any(classes))
        if isinstance(given, dict):
            entry["policy_kwargs"] = options


def _check_learner_kwargs(trainers: list[Any], entry: dict[str, Any]) -> None:
    if entry.get("learner_kwargs"):
        options = _typed_mapping("learner_kwargs key", entry["learner_kwargs"], _parameters_of_any(trainers))
        entry["learner_kwargs"] = {k: evaluated(k, v) if k in _KEPT_AS_TEXT else v for k, v in options.items()}


def _check_tasks(entry: dict[str, Any]) -> None:
    if "tasks" not in entry:
        return
    tasks = entry["tasks"]
    if not tasks or not all(isinstance(task, dict) for task in tasks):
        raise UsageError(f"tasks is {tasks!r}, but must list one mapping of env arguments a task")
    if entry.get("n_envs", len(tasks)) != len(tasks):
        raise UsageError(f"n_envs is {entry['n_envs']}, but each of the {len(tasks)} tasks has one env: remove n_envs")
