"""Schedules are stored as their values, because a function in a file is code."""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import numpy as np

_PROGRESS = np.arange(1001) / 1000


class StoredSchedule:
    """Interpolates between values at evenly spaced points, from no progress remaining to all of it."""

    def __init__(self, values: Any) -> None:
        values = np.array(values, dtype=np.float64, ndmin=1)
        self.values = values[:1] if (values == values[0]).all() else values

    @classmethod
    def of(cls, schedule: Callable[[float], float]) -> "StoredSchedule":
        return cls([float(schedule(progress)) for progress in _PROGRESS.tolist()])

    @classmethod
    def linear(cls, start: float, end: float, end_fraction: float = 1.0) -> "StoredSchedule":
        return cls(np.interp(1 - _PROGRESS, [0, end_fraction], [start, end]))

    def __call__(self, progress_remaining: float) -> float:
        last = len(self.values) - 1
        return float(np.interp(progress_remaining * last, np.arange(last + 1), self.values))

    def __repr__(self) -> str:
        return f"StoredSchedule(from {self(1):g} to {self(0):g})"


def with_stored_schedules(attributes: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """``attributes`` with the schedules under ``names`` as their values, in dicts of arguments too."""
    stored = dict(attributes)
    for name, value in attributes.items():
        if name in names and callable(value):
            # One that fails on a part of its range must not cost the user the model. It is stored as code.
            with suppress(ArithmeticError, LookupError, ValueError):
                stored[name] = StoredSchedule.of(value)
        elif name.endswith("_kwargs") and isinstance(value, dict):
            stored[name] = with_stored_schedules(value, names)
    return stored
