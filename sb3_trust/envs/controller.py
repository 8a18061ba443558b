"""A user's controller: a function, or an object that is called with one observation."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def reset_of(controller: Any) -> Callable[[], Any] | None:
    """What clears a controller's memory: its ``reset``, or that of the object whose method it is."""
    if isinstance(controller, partial):
        return reset_of(controller.func)
    owner = getattr(controller, "__self__", controller)
    if isinstance(owner, gym.Env | type):
        return None  # a rule that the env itself offers
    reset = getattr(owner, "reset", None)
    return reset if callable(reset) else None


def own_copy(controller: Any, env: gym.Env | None = None) -> Any:
    """A controller with a memory of its own. If it refers to ``env``, or to an env within that, so does the copy."""
    shared = {}
    while env is not None:
        shared[id(env)], env = env, env.env if isinstance(env, gym.Wrapper) else None
    try:
        return copy.deepcopy(controller, shared)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise TypeError(
            f"Each env needs a controller of its own, and {controller!r} cannot be copied ({error}). "
            "Give it a __deepcopy__ method."
        ) from error


def as_action(returned: Any, space: spaces.Space) -> np.ndarray:
    """What a controller returned for one observation, as an array of the space's shape. It is not yet clipped."""
    if isinstance(returned, tuple) and len(returned) == 2 and returned[1] is None:
        returned = returned[0]  # `predict` gives the action and a state
    action, shape = np.asarray(returned), space.shape or ()
    is_numeric = action.dtype.kind in "biuf" and action.size == math.prod(shape)
    if not is_numeric or (action.dtype.kind == "f" and not math.isfinite(action.sum())):
        raise ValueError(f"The controller returned {returned!r}, which is not one action of {space}")
    action = action.reshape(shape)
    if not isinstance(space, spaces.Box):
        if action.dtype.kind == "f" and (action % 1).any():
            raise ValueError(f"The controller returned {returned!r}: not one action of {space}, of whole numbers")
        if not space.contains(action.astype(space.dtype)):
            raise ValueError(f"The controller returned {returned!r}, which lies outside {space}")
    return action
