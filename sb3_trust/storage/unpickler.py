"""The one unpickler. It builds what the lists here name, with its own code, and nothing else.

No function that a file names is ever called, nor is the constructor of a class that is found by name.
"""

import io
import pickle
from collections import OrderedDict, deque
from collections.abc import Callable
from datetime import date, datetime, timedelta, timezone
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import stable_baselines3.common.sb2_compat.rmsprop_tf_like  # noqa: F401 (SB3's own optimizer is then found by name)
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.her.goal_selection_strategy import GoalSelectionStrategy

from sb3_trust.storage.classes import NeedsCode, find_class, replaced_method
from sb3_trust.storage.moves import moved
from sb3_trust.storage.recipes import Recipe, parse
from sb3_trust.storage.schedules import StoredSchedule

#: What a class must derive from, by the name that it is stored under. Any other must be a layer or a type of number.
_CLASS_KINDS: dict[str, type] = {
    "policy_class": BasePolicy,
    "features_extractor_class": BaseFeaturesExtractor,
    "optimizer_class": th.optim.Optimizer,
    "replay_buffer_class": BaseBuffer,
    "rollout_buffer_class": BaseBuffer,
    "learner_class": BaseAlgorithm,
}
#: Objects of these kinds are made empty, and given their saved attributes.
_OBJECT_KINDS = (spaces.Space, BaseBuffer, ActionNoise, VecNormalize, RunningMeanStd, StoredSchedule)


def _dtype(code: str, *_: Any, state: tuple[Any, ...]) -> np.dtype:
    # NumPy's own way would believe the file's flags, and then take bytes for pointers.
    if state[3] is not None:
        raise NeedsCode("a NumPy array of records")
    if code[0] in "mM" and (unit := state[8][1])[0] != b"generic":  # a date or a duration
        code += f"[{unit[1]}{unit[0].decode()}]"
    return np.dtype(code).newbyteorder(state[1])


def _array(*_: Any, state: tuple[Any, ...]) -> np.ndarray:
    _, shape, dtype, is_fortran, data = state
    if isinstance(data, list):
        return np.fromiter(data, object, len(data)).reshape(shape)
    return _from_buffer(data, dtype, shape, "F" if is_fortran else "C")


def _from_buffer(data: Any, dtype: np.dtype, shape: Any, order: Any, axes: Any = None) -> np.ndarray:
    flat = np.frombuffer(data if isinstance(data, bytearray) else bytearray(data), dtype)
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


def _generator(state: dict[str, Any]) -> np.random.Generator:
    bits = {"PCG64": np.random.PCG64, "MT19937": np.random.MT19937}[state["bit_generator"]]()
    bits.state = state
    return np.random.Generator(bits)


#: Calls that are built from their arguments, and from ``state=`` and ``items=`` where the pickle gives those.
_CALLS: dict[str, Callable[..., Any]] = {
    "builtins.complex": complex,
    **{f"datetime.{kind.__name__}": kind for kind in (date, datetime, timedelta, timezone)},
    "collections.OrderedDict": lambda items=(): OrderedDict(items),
    "collections.deque": lambda start=(), maxlen=None, items=(): deque([*start, *items], maxlen),
    "numpy.dtype": _dtype,
    **{f"numpy.{core}.multiarray.scalar": lambda t, data: np.frombuffer(data, t)[0] for core in ("core", "_core")},
    **{f"numpy.{core}.numeric._frombuffer": _from_buffer for core in ("core", "_core")},
    **{f"{module}.{name}": Path for module in ("pathlib", "pathlib._local") for name in ("PosixPath", "WindowsPath")},
    "torch.device": th.device,
    "types.SimpleNamespace": lambda state: SimpleNamespace(**state),
    "stable_baselines3.common.type_aliases.TrainFreq": TrainFreq,
    "stable_baselines3.common.type_aliases.TrainFrequencyUnit": TrainFrequencyUnit,
    "stable_baselines3.her.goal_selection_strategy.GoalSelectionStrategy": GoalSelectionStrategy,
    "stable_baselines3.common.utils.FloatSchedule": lambda state: state["value_schedule"],
    "stable_baselines3.common.utils.ConstantSchedule": lambda state: StoredSchedule(state["val"]),
    "stable_baselines3.common.utils.LinearSchedule": lambda state: StoredSchedule.linear(**state),
    "rl_zoo3.utils.SimpleLinearSchedule": lambda state: StoredSchedule.linear(state["initial_value"], 0.0),
}
#: The schedules that older SB3 made as closures, from the values that they close over, in alphabetical order.
_CLOSURES: dict[str, Callable[..., Any]] = {
    "stable_baselines3.common.utils.constant_fn.<locals>.func": StoredSchedule,
    "stable_baselines3.common.utils.get_schedule_fn.<locals>.<lambda>": lambda schedule: schedule,
    "stable_baselines3.common.utils.get_linear_fn.<locals>.func": lambda end, fraction, start: StoredSchedule.linear(
        start, end, fraction
    ),
}


class _Builder:
    """Builds the values of one parsed pickle, each once, so that what was shared stays shared."""

    def __init__(self) -> None:
        self._built: dict[int, Any] = {}

    def build(self, value: Any, key: Any = None) -> Any:
        """:param key: the name that the value is stored under"""
        if isinstance(value, type) or (isinstance(value, Recipe) and value.name == "_make_skeleton_class"):
            return _class(value, (_CLASS_KINDS[key],) if key in _CLASS_KINDS else (th.nn.Module, np.number))
        if not isinstance(value, Recipe | dict | list | tuple | set | frozenset):
            return value
        if id(value) not in self._built:
            self._built[id(value)] = self._call(value) if isinstance(value, Recipe) else self._container(value)
        return self._built[id(value)]

    def _container(self, container: Any) -> Any:
        if isinstance(container, dict):
            return {self.build(key): self.build(value, key) for key, value in container.items()}
        return type(container)(map(self.build, container))

    def _call(self, recipe: Recipe) -> Any:
        match recipe.module.partition(".")[0], recipe.name:
            case "cloudpickle", "_make_function":
                about = recipe.state[1]
                if (path := f"{about['__module__']}.{about['__qualname__']}") not in _CLOSURES:
                    raise NeedsCode(f"the function {path}")
                return _CLOSURES[path](*(self.build(cell.args[0]) for cell in about["__closure__"]))
            case "numpy", "_reconstruct":
                return _array(state=self.build(recipe.state))
            case "numpy", "__generator_ctor":  # NumPy 2 keeps the state one level down
                return _generator(self.build(recipe.state or recipe.args[0].state[0]))
        if (call := _CALLS.get(f"{recipe.module}.{recipe.name}")) is not None:
            parts = {"state": recipe.state, "items": recipe.items}
            return call(*self.build(recipe.args), **{name: self.build(part) for name, part in parts.items() if part})
        empty: Any = object.__new__(_class(type(recipe), _OBJECT_KINDS))
        if method := replaced_method(type(empty), state := dict(self.build(recipe.state or {}))):
            raise NeedsCode(f"a replacement for {recipe.name}.{method}")
        getattr(empty, "__setstate__", vars(empty).update)(state)
        return empty


def _class(named: Any, kinds: tuple[type, ...]) -> type:
    if isinstance(named, type):
        return find_class(named.module, named.name, kinds)  # type: ignore[attr-defined]
    # cloudpickle stores the whole of a class that a script or a function defines. Only its name is used.
    return find_class(named.state[0]["__module__"], named.args[1], kinds)


class _TrustingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(*moved(module, name))


def unpickle(pickled: bytes, allow_pickle: bool = False, key: str | None = None) -> Any:
    """The value in a pickle.

    :param allow_pickle: whether a pickle that holds anything else than the lists here allow may run its code
    :param key: the name that the value was stored under
    :raises NeedsCode: if it holds something else, and that is not allowed
    :raises pickle.UnpicklingError: if it is damaged
    """
    try:
        return _Builder().build(parse(pickled), key)
    except Exception as error:  # malformed input can raise any kind
        if not allow_pickle:
            raise error if isinstance(error, NeedsCode) else pickle.UnpicklingError(repr(error)) from None
    return _TrustingUnpickler(io.BytesIO(pickled)).load()
