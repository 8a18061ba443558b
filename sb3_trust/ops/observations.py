"""Treat an observation alike whether it is an array or a dict of arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch as th

#: An array or tensor, or a dict of them.
Obs = Any


def map_obs(function: Callable[..., Any], obs: Obs, *others: Obs) -> Obs:
    """Apply ``function`` to each array, with the matching arrays of ``others`` as further arguments."""
    if isinstance(obs, dict):
        return {key: function(part, *(other[key] for other in others)) for key, part in obs.items()}
    return function(obs, *others)


def obs_parts(obs: Obs) -> list[Any]:
    return list(obs.values()) if isinstance(obs, dict) else [obs]


def count_obs(obs: Obs) -> int:
    """The length of the first axis."""
    return len(obs_parts(obs)[0])


def index_obs(obs: Obs, index: Any) -> Obs:
    return map_obs(lambda part: part[index], obs)


def assign_obs(target: Obs, index: Any, obs: Obs) -> None:
    """``target[index] = obs``"""
    if isinstance(target, dict):
        for key, part in target.items():
            part[index] = obs[key]
    else:
        target[index] = obs


def concatenate_obs(batches: Sequence[Obs]) -> Obs:
    return map_obs(lambda *parts: np.concatenate(parts), *batches)


def flatten_steps(obs: Obs) -> Obs:
    """(n_steps, n_envs, ...) to (n_steps * n_envs, ...), without a copy where the array is contiguous."""
    return map_obs(lambda part: part.reshape(-1, *part.shape[2:]), obs)


def obs_to_torch(obs: Obs, device: th.device) -> Obs:
    """Tensors of the same dtypes, which share the arrays' memory on the CPU."""
    return map_obs(lambda part: th.as_tensor(part, device=device), obs)


def row_chunks(obs: Obs, max_elements: int = 2**26) -> list[slice]:
    """Slices of a batch, each small enough for a network's activations to fit in memory."""
    count = count_obs(obs)
    row_size = sum(int(np.prod(part.shape[1:])) for part in obs_parts(obs))
    rows = max(1, max_elements // max(row_size, 1))
    return [slice(start, min(start + rows, count)) for start in range(0, count, rows)]
