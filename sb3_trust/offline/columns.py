"""Observations and actions as rows of numbers."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_trust.ops.observations import Obs


def _parts(space: spaces.Space) -> dict[Any, Any]:
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}


def to_rows(space: spaces.Space, batch: Obs) -> np.ndarray:
    """A batch of the space's values as (batch, n_columns) float32."""
    parts = [batch[key] for key in _parts(space)] if isinstance(batch, dict) else [batch]
    return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1, dtype=np.float32)


def from_rows(space: spaces.Space, rows: np.ndarray) -> Any:
    """The inverse of ``to_rows``."""
    batch, start = {}, 0
    for key, part in _parts(space).items():
        values = rows[:, start : (start := start + math.prod(part.shape))]
        batch[key] = (values if part.dtype.kind == "f" else values.round()).astype(part.dtype).reshape(-1, *part.shape)
    return batch if isinstance(space, spaces.Dict) else batch[None]


def column_names(space: spaces.Space, name: str) -> list[str]:
    return [
        f"{name}{'' if key is None else [key]}{[index] if part.shape else ''}"
        for key, part in _parts(space).items()
        for index in range(math.prod(part.shape))
    ]


def column_bounds(space: spaces.Space) -> np.ndarray:
    """(2, n_columns): the lowest and the highest value that a Box allows. Other columns have no bounds here."""
    bounds = [
        (part.low, part.high)
        if isinstance(part, spaces.Box)
        else np.multiply.outer([-np.inf, np.inf], np.ones(part.shape))
        for part in _parts(space).values()
    ]
    return np.concatenate([np.reshape(pair, (2, -1)) for pair in bounds], axis=1, dtype=np.float32)


def is_categorical(space: spaces.Space) -> np.ndarray:
    """(n_columns,): whether a column's numbers only name cases."""
    return np.concatenate([np.full(math.prod(p.shape), not isinstance(p, spaces.Box)) for p in _parts(space).values()])


def spread(rows: np.ndarray) -> np.ndarray:
    """Each column's standard deviation, or 1 where it never changes."""
    return np.where(np.ptp(rows, axis=0) > 0, rows.std(axis=0, dtype=np.float64), 1).astype(np.float32)
