"""Notice that a controller has a memory which nothing resets."""

import copy
import inspect
from collections import deque
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_trust.envs.controller import reset_of

#: A controller may act at its bounds for a while, whatever it remembers.
_STEPS_TO_REPLAY = 100
#: A controller may refer to a whole replay buffer.
_MOST_NUMBERS = 1000


class MemoryWatch:
    """Keeps what a controller held at first, and what it did in its first steps."""

    def __init__(self, controller: Any) -> None:
        self._controller, self._is_needed = controller, reset_of(controller) is None
        self._held = _numbers_kept_by(controller) if self._is_needed else {}
        self._steps: list[tuple[Any, np.ndarray]] = []

    def record(self, question: Any, action: np.ndarray) -> None:
        if self._is_needed and len(self._steps) < _STEPS_TO_REPLAY:
            self._steps.append(copy.deepcopy((question, action)))

    def changed(self) -> list[str]:
        """The variables that have changed."""
        held = _numbers_kept_by(self._controller) if self._is_needed and self._steps else {}
        return [name for name, numbers in held.items() if self._held.get(name) != numbers]

    def leak(self, ask: Callable[[Any], np.ndarray]) -> str | None:
        """The variable by which the controller now answers its first questions otherwise, if there is one.

        Noise alone is no memory, and neither is a record that the actions do not depend on. Asking costs calls of the
        controller, so it is done once.
        """
        if not (changed := self.changed()):
            return None
        self._is_needed = False
        return None if all(np.array_equal(ask(question), action) for question, action in self._steps) else changed[0]


def _numbers_kept_by(controller: Any) -> dict[str, list[bytes]]:
    """The real numbers in a controller's attributes or outer variables, which change if it has a memory."""
    owner = getattr(controller, "__self__", controller)
    if inspect.isfunction(owner):
        variables = inspect.getclosurevars(owner)
        kept = {**variables.globals, **variables.nonlocals}
    else:
        kept = dict(_parts_of(owner))
    return {name: numbers for name, value in kept.items() if (numbers := _numbers_in(value, depth=3))}


def _numbers_in(value: Any, depth: int) -> list[bytes]:
    if isinstance(value, float | np.floating | np.ndarray):
        return [np.asarray(value).flat[:_MOST_NUMBERS].tobytes()]
    return [number for part in _parts_of(value).values() for number in _numbers_in(part, depth - 1)] if depth else []


def _parts_of(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, gym.Env | type | ModuleType):
        return {}
    if isinstance(value, list | tuple | deque):
        return dict(zip(range(_MOST_NUMBERS), value, strict=False))
    return value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
