"""One episode, and the checks that every episode passes whatever its source."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium import spaces

from sb3_trust.demos.files import Refusal

Observations: TypeAlias = np.ndarray | dict[str, np.ndarray]


@dataclass(frozen=True, eq=False, repr=False)
class Episode:
    """An episode of T steps, or a fragment of one, under imitation's field names.

    :param obs: T + 1 observations; for a Dict space, a dict of such arrays
    :param acts: T actions
    :param rews: T rewards, or None
    :param terminal: whether the episode ended here. As in imitation, a time limit counts as an end.
    :param truncated: whether that end was a time limit; None where the source does not say
    :param has_final_obs: if False, the last row of `obs` only repeats the one before
    :param costs: T costs under each ``info`` key, or None
    :param action_masks: for each of the T steps, which actions were allowed; or None
    """

    obs: Observations
    acts: np.ndarray
    rews: np.ndarray | None = None
    terminal: bool = True
    truncated: bool | None = None
    has_final_obs: bool = True
    costs: dict[str, np.ndarray] | None = None
    action_masks: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.acts)

    def __repr__(self) -> str:
        return f"Episode({len(self)} steps, terminal={self.terminal}, truncated={self.truncated})"

    def fields(self) -> dict[str, np.ndarray]:
        """The observations, actions and rewards, under the names that error messages give them."""
        return {**named_arrays(self.obs), "acts": self.acts} | ({} if self.rews is None else {"rews": self.rews})

    def extras(self) -> dict[str, np.ndarray]:
        """The costs and masks, which some episodes of a set may lack."""
        masks = {} if self.action_masks is None else {"action_masks": self.action_masks}
        return {**{f"costs[{key!r}]": array for key, array in (self.costs or {}).items()}, **masks}


def require_readable(observation_space: spaces.Space, action_space: spaces.Space) -> None:
    """Refuse the spaces whose values are not arrays, or for observations a flat dict of arrays."""
    arrays = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
    parts = observation_space.values() if isinstance(observation_space, spaces.Dict) else [observation_space]
    for role, space in [*(("observation", part) for part in parts), ("action", action_space)]:
        if not isinstance(space, arrays):
            nested = "nested " if role == "observation" and isinstance(space, spaces.Dict) else ""
            raise ValueError(
                f"Demonstrations cannot hold the {role}s of a {nested}{type(space).__name__} space ({space!s:.200}). "
                "They take Box, Discrete, MultiDiscrete and MultiBinary, and for observations a Dict of those. "
                "A Gymnasium wrapper such as FlattenObservation can convert the env."
            )


def named_arrays(obs: Observations, name: str = "obs") -> dict[str, np.ndarray]:
    """The arrays of `obs`, as "obs" or "obs['key']"."""
    return {f"{name}[{key!r}]": array for key, array in obs.items()} if isinstance(obs, dict) else {name: obs}


def is_scalar(value: Any) -> bool:
    return np.isscalar(value) or getattr(value, "ndim", None) == 0


def as_array(value: Any, where: str) -> np.ndarray:
    """A list, tensor or array of numbers with one row a step, as an array."""
    try:
        array = value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
        array = np.array(array.tolist()) if array.dtype == object else array
    except (ValueError, TypeError, RuntimeError) as error:
        raise Refusal(f"{where} is not a regular array. Do its steps differ in shape? ({error})") from error
    if array.dtype.kind not in "biuf":
        example = array.ravel()[:1].tolist()
        space = {"str": "Text", "dict": "Dict", "tuple": "Tuple"}.get(type(example[0]).__name__) if example else None
        hint = f" A {space} space is not supported here." if space else ""
        raise Refusal(f"{where} must hold numbers, found {array.dtype} such as {example!r:.100}.{hint}")
    if array.ndim == 0:
        raise Refusal(f"{where} must have one row a step, found the single value {array}")
    if len(array) and not array.size:
        raise Refusal(f"{where} holds no values: its steps have the shape {array.shape[1:]}")
    return array


def as_observations(value: Any, where: str) -> Observations:
    """Like `as_array`, but also for imitation's DictObs, a dict of arrays, or a list of dicts."""
    value = without_dict_obs(value)
    if (
        isinstance(value, list | tuple | np.ndarray)
        and np.iterable(value)
        and any(isinstance(step, Mapping) for step in value[:1])
    ):
        if any(not isinstance(step, Mapping) or step.keys() != value[0].keys() for step in value):
            raise Refusal(f"{where} does not have the keys {list(value[0])} at every step")
        value = {key: [step[key] for step in value] for key in value[0]}
    if not isinstance(value, Mapping):
        return as_array(value, where)
    if not value:
        raise Refusal(f"{where} is a dict with no keys")
    return {key: as_array(array, f"{where}[{key!r}]") for key, array in value.items()}


def without_dict_obs(value: Any) -> Any:
    """imitation's DictObs as a dict. It is no mapping, and unpickled without imitation it has no methods."""
    return inner if isinstance(inner := getattr(value, "_d", None), dict) else value


def check_episode(episode: Episode, index: int, first: Episode) -> None:
    """Raise ValueError unless the episode has steps, is finite, and is laid out like the `first` of its set."""
    if len(episode) == 0:
        raise ValueError(f"episode {index}: acts is empty; an episode needs at least one step")
    fields, expected = episode.fields(), first.fields()
    if fields.keys() - {"rews"} != expected.keys() - {"rews"}:
        raise ValueError(f"episode {index} has the fields {list(fields)}, but episode 0 has {list(expected)}")
    for name, array in (fields | episode.extras()).items():
        where, shape = f"episode {index}: {name}", expected.get(name, array).shape[1:]
        if array.shape[1:] != shape:
            raise ValueError(f"{where} has steps of shape {array.shape[1:]}, expected {shape} throughout the set")
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            position = tuple(np.argwhere(~np.isfinite(array))[0])
            raise ValueError(f"{where} is {array[position]} at step {position[0]}; NaN and infinity are not allowed")
