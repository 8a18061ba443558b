"""The one object that acts: in evaluation, ``certify``, ``export_onnx``, recording, DAgger and the command."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_trust.envs.controller import as_action, own_copy, reset_of
from sb3_trust.envs.controller_memory import MemoryWatch
from sb3_trust.ops.observations import Obs
from sb3_trust.units.inputs import PolicyInputs


class Moment(NamedTuple):
    """What a policy is shown at one step. Each array has a row for every env."""

    obs: Obs
    #: Which envs start an episode.
    starts: np.ndarray
    #: The envs whose actions count.
    rows: Sequence[int]
    masks: np.ndarray | None = None
    #: The further inputs of an exported file.
    given: dict[str, np.ndarray] | None = None


class Policy:
    """Turns observations into checked and clipped actions, and keeps each env's state apart.

    ``as_policy`` makes one from whatever a user passes.
    """

    #: What the user passed.
    source: Any
    #: ``None`` where the policy itself decides whether it acts at random.
    deterministic: bool | None = None
    #: What lay between the plant and the policy in training.
    inputs = PolicyInputs()
    takes_masks = False
    #: Whether it may have a memory that it cannot keep apart for several envs.
    has_one_memory = False
    #: Whether it takes the plant's raw observations and gives the plant's actions, whatever wraps the env.
    is_deployed = False
    #: The spaces that it was made for, where it has any.
    observation_space: spaces.Space | None = None
    action_space: spaces.Space | None = None

    @property
    def limits(self) -> dict[str, float]:
        """The cost limits that it was trained or certified for."""
        return dict(getattr(self.source, "cost_limits", None) or {})

    def fingerprint(self, inputs: PolicyInputs) -> str | None:
        """Changes with anything that changes how it acts behind ``inputs``; ``None`` where that cannot be told."""
        return None

    def leaked_memory(self) -> str | None:
        """The variable by which earlier episodes have changed how it acts, if nothing resets it."""
        return None

    def start(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        """Get ready to act in envs with these spaces."""
        self._space = action_space

    def __call__(self, moment: Moment) -> np.ndarray:
        """An action for every env, in the type and within the bounds of the action space."""
        space, actions = self._space, np.asarray(self._act(moment))
        shape = (len(moment.starts), *(space.shape or ()))
        if actions.shape != shape and actions.size != np.prod(shape):
            raise ValueError(f"The policy returned {actions!r}, which is not one action of {space} for each env")
        actions = actions.reshape(shape)
        if actions.dtype.kind == "f" and np.isnan(np.vdot(actions, actions)):
            raise ValueError("The policy's action is NaN")
        if isinstance(space, spaces.Box):
            actions = np.minimum(np.maximum(actions, space.low), space.high)
        return actions.astype(space.dtype, copy=False)

    def _act(self, moment: Moment) -> Any:
        raise NotImplementedError


class ControllerPolicy(Policy):
    """A function, or an object that is called with one observation. Its ``reset()`` is called before each episode."""

    def __init__(self, controller: Any) -> None:
        self.source, self.takes_masks = controller, asks_for_masks(controller)
        self.has_one_memory = reset_of(controller) is not None
        self._copies: dict[int, Any] = {}
        self._watch = MemoryWatch(controller)

    def leaked_memory(self) -> str | None:
        return self._watch.leak(lambda moment: self._ask(moment, moment.rows[0]))

    def _act(self, moment: Moment) -> np.ndarray:
        actions = {row: self._ask(moment, row) for row in moment.rows}
        self._watch.record(moment, actions[moment.rows[0]])
        return np.array([actions.get(row, actions[moment.rows[0]]) for row in range(len(moment.starts))])

    def _ask(self, moment: Moment, row: int) -> np.ndarray:
        controller = self.source
        # Only DAgger asks about several episodes at once.
        if self.has_one_memory and len(moment.rows) > 1:
            if row not in self._copies:
                self._copies[row] = own_copy(controller)
            controller = self._copies[row]
        if moment.starts[row] and (reset := reset_of(controller)):
            reset()
        options = {} if moment.masks is None or not self.takes_masks else {"action_masks": moment.masks[row]}
        return as_action(controller(row_of(moment.obs, row), **options), self._space)


def asks_for_masks(function: Any) -> bool:
    return "action_masks" in inspect.signature(function).parameters


def row_of(obs: Obs, row: int) -> Obs:
    """A copy of one env's observation."""
    if isinstance(obs, dict):
        return {key: row_of(part, row) for key, part in obs.items()}
    return tuple(row_of(part, row) for part in obs) if isinstance(obs, tuple) else obs[row].copy()
