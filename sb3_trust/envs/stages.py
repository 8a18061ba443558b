"""The arithmetic of ``History``, ``Shield`` and ``Residual``, written once for the env and for the exported file.

``xp`` is NumPy in the env, where arrays are flat, and torch in an export, where they have a batch axis in front.
All are float32. A state is all zeros when an episode starts, and its first entry is 1 from then on.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

Array = Any
_EPSILON = float(np.finfo(np.float32).eps)


def within(xp: Any, value: Array, low: Array, high: Array) -> Array:
    return xp.minimum(xp.maximum(value, low), high)


def _started(xp: Any, *parts: Array) -> Array:
    state = xp.concatenate([parts[0][..., :1], *parts], -1)
    state[..., 0] = 1
    return state


@dataclass
class Stage:
    """What one wrapper does at each step: it shows the policy more, changes its action, and remembers."""

    #: The wrapper's name.
    name: ClassVar[str]
    #: Where a Dict observation gains what it shows.
    key: ClassVar[str]
    #: Stages act in this order however they are wrapped, so that a shield has the last word. Negative ones do not act.
    turn: ClassVar[int]

    @property
    def state_size(self) -> int:
        return 0

    @property
    def inputs(self) -> tuple[str, ...]:
        """What the user's function computes, and so an exported file must be given."""
        return ()

    def show(self, xp: Any, obs: Array, state: Array, given: dict[str, Array]) -> Array:
        raise NotImplementedError

    def act(self, xp: Any, action: Array, shown: Array) -> Array:
        raise NotImplementedError

    def remember(self, xp: Any, obs: Array, action: Array, shown: Array) -> Array:
        """The next state, once the plant has taken ``action`` at ``obs``."""
        return shown[..., :0]


@dataclass
class Window(Stage):
    """Shows the plant's last observations and actions in pairs, the newest first, and then the observation's change.

    Where a plant moves little in a step, that is a tiny difference of two inputs, which a network is slow to find.
    """

    name, key, turn = "History", "history", -1

    lags: int
    obs_size: int
    #: What stands for the actions before the first step.
    idle: Array

    @property
    def state_size(self) -> int:
        return 1 + self.lags * (self.obs_size + len(self.idle))

    def show(self, xp: Any, obs: Array, state: Array, given: dict[str, Array]) -> Array:
        # An episode starts as if the plant had stood still. Zeros could lie far outside the observations' range.
        started = state[..., :1]
        window = xp.where(started > 0, state[..., 1:], xp.concatenate([obs, started + self.idle] * self.lags, -1))
        return xp.concatenate([window, obs - window[..., : self.obs_size]], -1)

    def remember(self, xp: Any, obs: Array, action: Array, shown: Array) -> Array:
        return _started(xp, obs, action, shown[..., : (self.lags - 1) * (self.obs_size + len(self.idle))])


@dataclass
class Range(Stage):
    """Shows the least and the most that the next action may be, and clips it to them."""

    name, key, turn = "Shield", "action_range", 1

    #: The bounds of the plant's action space.
    low: Array
    high: Array
    has_bounds: bool
    max_change: Array | None

    def __post_init__(self) -> None:
        # The lower and the upper end of the range are computed side by side.
        signs = np.repeat(np.array([-1, 1], np.float32), len(self.low))
        if self.max_change is not None:
            self.sizes = np.tile(self.max_change, 2)
            self.changes = signs * self.sizes
        self.steps_back, self.everywhere = signs * _EPSILON, np.append(self.low, self.high)

    @property
    def state_size(self) -> int:
        return 0 if self.max_change is None else 1 + len(self.low)

    @property
    def inputs(self) -> tuple[str, ...]:
        return ("low", "high") if self.has_bounds else ()

    def show(self, xp: Any, obs: Array, state: Array, given: dict[str, Array]) -> Array:
        low, high = self.low, self.high
        if self.has_bounds:
            low, high = xp.maximum(given["low"], low), xp.minimum(given["high"], high)
        if self.max_change is None:
            return xp.concatenate([low, high], -1)
        before = xp.concatenate([state[..., 1:]] * 2, -1)
        reach = before + self.changes
        # Where rounding has carried the sum too far, it steps back to the next float.
        reach = xp.where(abs(reach - before) > self.sizes, reach - self.steps_back * abs(reach), reach)
        low, high = xp.concatenate([low, low], -1), xp.concatenate([high, high], -1)
        # An episode's first action can reach anywhere. Clipping the reach to the bounds lets the bounds win.
        return within(xp, xp.where(state[..., :1] > 0, reach, self.everywhere), low, high)

    def act(self, xp: Any, action: Array, shown: Array) -> Array:
        return within(xp, action, shown[..., : len(self.low)], shown[..., len(self.low) :])

    def remember(self, xp: Any, obs: Array, action: Array, shown: Array) -> Array:
        return shown[..., :0] if self.max_change is None else _started(xp, action)


@dataclass
class Deviation(Stage):
    """Shows a controller's action, and takes an action from −1 to 1 as a share of ``max_deviation`` beside it."""

    name, key, turn = "Residual", "base_action", 0

    #: The bounds of the plant's action space.
    low: Array
    high: Array
    max_deviation: Array

    @property
    def inputs(self) -> tuple[str, ...]:
        return ("base_action",)

    def show(self, xp: Any, obs: Array, state: Array, given: dict[str, Array]) -> Array:
        return within(xp, given["base_action"], self.low, self.high)

    def act(self, xp: Any, action: Array, shown: Array) -> Array:
        deviation = within(xp, action * self.max_deviation, -self.max_deviation, self.max_deviation)
        return within(xp, shown + deviation, self.low, self.high)


STAGES: dict[str, type[Stage]] = {stage.name: stage for stage in (Window, Range, Deviation)}
