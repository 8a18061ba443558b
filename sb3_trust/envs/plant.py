"""What ``History``, ``Shield`` and ``Residual`` share.

However they are stacked, they work as one: each sees the plant's own observation, the outermost one turns the policy's
action into the plant's, and each remembers the action that the plant took.
"""

import copy
import math
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_trust.envs.stages import Stage
from sb3_trust.envs.widening import Widening, flat
from sb3_trust.envs.wrappers import StepResult
from sb3_trust.envs.wrapping import RECORD, Wrapping

#: While the wrappers are bypassed, each ``info`` has a ``PlantView`` here.
PLANT_KEY = "sb3_trust_plant"
_DOWN = np.array([-np.inf], np.float32)


class PlantView(NamedTuple):
    """What a policy that acts beneath the wrappers sees."""

    obs: Any
    #: The further inputs of an exported file.
    given: dict[str, np.ndarray]
    #: Why a shield would allow no action here, if it would allow none.
    problem: str


class PlantWrapper(gym.Wrapper):
    """A wrapper that an exported file can repeat. A subclass's constructor ends by calling ``_install``."""

    def __init__(self, env: gym.Env) -> None:
        name = type(self).__name__
        if not isinstance(env, gym.Env):
            raise TypeError(f"{name} wraps one Gymnasium env, not {env!r}. Wrap each env before you vectorise them.")
        super().__init__(env)
        self._inner = _next_plant_wrapper(env, name)
        #: The env beneath all of these wrappers.
        self._plant: gym.Env = env if self._inner is None else self._inner._plant
        self._takes_plant_actions = self._is_bypassed = False
        #: Why no action may be taken at the present observation, if none may.
        self._problem = ""

    def _install(self, stage: Stage, low: np.ndarray, high: np.ndarray) -> None:
        """:param low: the least that the stage shows, as ``high`` is the most"""
        self._stage = stage
        #: These wrappers up to this one, the innermost first.
        self._stack: list[PlantWrapper] = [*(self._inner._stack if self._inner else ()), self]
        self._acting = sorted((each for each in self._stack if each._stage.turn >= 0), key=lambda w: w._stage.turn)
        stages = [wrapper._stage for wrapper in self._stack]
        if any(each.name == stage.name for each in stages[:-1]):
            raise ValueError(f"The env already has a {stage.name}. Give that one all the settings.")
        self._widen = Widening(self.env.observation_space, stage.key, low, high)
        self.observation_space = self._widen.space
        wrapping = Wrapping(self._plant.observation_space, self._plant.action_space, stages)
        self.action_space, record = wrapping.outer_action_space, wrapping.to_json()
        self.metadata = {**self.env.metadata, RECORD: record}
        setattr(self.observation_space, RECORD, record)

    def _start(self) -> None:
        """An episode starts."""
        self._state = np.zeros(self._stage.state_size, np.float32)

    def _ask(self, plant_obs: Any) -> dict[str, np.ndarray]:
        """The stage's inputs."""
        return {}

    def _flatten(self, plant_obs: Any) -> np.ndarray | None:
        """The observation, if the stage reads it."""
        return None

    def _apply(self, action: np.ndarray) -> np.ndarray:
        if self._problem:
            raise ValueError(self._problem)
        return self._stage.act(np, action, self._shown)

    def _undo(self, action: np.ndarray) -> np.ndarray:
        """The action that ``_apply`` would turn into this one."""
        return action

    def _report(self, info: dict[str, Any], done: bool) -> dict[str, Any]:
        return info

    def _observe(self, obs: Any) -> Any:
        self._plant_obs: Any = obs if self._inner is None else self._inner._plant_obs
        self._given, self._flat_obs = self._ask(self._plant_obs), self._flatten(self._plant_obs)
        self._shown = self._stage.show(np, self._flat_obs, self._state, self._given)
        return self._widen(obs, self._shown)

    def _remember(self, plant_action: Any) -> None:
        if len(self._state):
            taken = flat(self._plant.action_space, plant_action).astype(np.float32, copy=False)
            self._state = self._stage.remember(np, self._flat_obs, taken, self._shown)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        self._start()
        return self._observe(obs), self._with_plant(info)

    def step(self, action: Any) -> StepResult:
        if self._acting and not (self._takes_plant_actions or self._is_bypassed):
            action = self._for_plant(action)
        self._remember(action)
        if self._inner is None:
            obs, reward, terminated, truncated, info = self.env.step(action)
        else:
            self._inner._takes_plant_actions = True
            try:
                obs, reward, terminated, truncated, info = self.env.step(action)
            finally:
                self._inner._takes_plant_actions = False
        obs = self._observe(obs)
        return obs, reward, terminated, truncated, self._with_plant(self._report(info, terminated or truncated))

    def _for_plant(self, action: Any) -> np.ndarray:
        space: Any = self._plant.action_space
        vector = np.asarray(action, np.float32).ravel()
        if vector.size != space.low.size or math.isnan(vector.dot(vector)):
            raise ValueError(f"{action!r} is not one action of {self.action_space}")
        for wrapper in self._acting:
            vector = wrapper._apply(vector)
        return vector.reshape(space.shape).astype(space.dtype, copy=False)

    def bypass(self, is_bypassed: bool) -> None:
        """While it is bypassed, ``step`` hands its action to the plant as it is. ``certify`` uses this."""
        self._is_bypassed = is_bypassed

    def _with_plant(self, info: dict[str, Any]) -> dict[str, Any]:
        if not self._is_bypassed:
            return info
        given = {name: value for wrapper in self._stack for name, value in wrapper._given.items()}
        problem = "".join(wrapper._problem for wrapper in self._stack)
        return {**info, PLANT_KEY: PlantView(self._plant_obs, given, problem)}

    def as_wrapped(self, observations: Sequence[Any], actions: Sequence[Any]) -> tuple[list[Any], np.ndarray]:
        """An episode of the bare plant, as a policy on the wrapped one would have seen it and acted in it.

        An action that lies further from a controller's than ``Residual`` allows comes back beyond ±1.
        """
        twins: list[PlantWrapper] = []
        for wrapper in self._stack:
            twins.append(twin := wrapper._twin())
            twin._inner = twins[-2] if len(twins) > 1 else None
            twin._start()
        seen, taken = [], []
        for step, obs in enumerate(observations):
            for twin in twins:
                obs = twin._observe(obs)
            seen.append(obs)
            if step < len(actions):
                action = actions[step]
                for twin in twins:
                    action = twin._undo(action)
                    twin._remember(actions[step])
                taken.append(action)
        return seen, np.array(taken)

    def _twin(self) -> "PlantWrapper":
        """A copy that can follow another episode without disturbing this one."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin


def _next_plant_wrapper(env: gym.Env, name: str) -> PlantWrapper | None:
    between = None
    while isinstance(env, gym.Wrapper) and not isinstance(env, PlantWrapper):
        spaces_differ = (env.observation_space, env.action_space) != (env.env.observation_space, env.env.action_space)
        if spaces_differ or isinstance(env, gym.ObservationWrapper | gym.ActionWrapper):
            between = env
        env = env.env
    if not isinstance(env, PlantWrapper):
        return None
    if between is not None:
        raise ValueError(
            f"{type(between).__name__} changes observations or actions, so it cannot lie between {name} and "
            f"{type(env).__name__}. Put it beneath both."
        )
    return env


def users_function(name: str, given: Any) -> Callable[..., Any]:
    """A function, or its import path, as an RL Zoo file gives it."""
    if isinstance(given, str):
        try:
            given = pkgutil.resolve_name(given)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"{name} is {given!r}, which cannot be imported: {error}") from error
    if not callable(given):
        raise TypeError(f"{name} must be a function of one observation, or the import path of one, not {given!r}")
    return given


def call_with(function: Callable[[Any], Any], obs: Any) -> Any:
    """An env may write its next observation into the same array, and a function may keep or change what it gets."""
    return function(obs.copy() if isinstance(obs, np.ndarray) else copy.deepcopy(obs))


def action_bounds(space: spaces.Space, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The flat float32 bounds of the actions that ``Shield`` and ``Residual`` can serve."""
    if not isinstance(space, spaces.Box):
        raise ValueError(
            f"{name} needs Box actions, not {space}. To rule out discrete actions, give the env action masks and "
            "train with use_masking=True."
        )
    if not (space.is_bounded() and np.issubdtype(space.dtype, np.floating)):
        raise ValueError(f"{name} needs real-valued actions with finite bounds, not {space}")
    return 0 - rounded_down(-space.low.ravel()), rounded_down(space.high.ravel())


def per_action(name: str, value: Any, space: Any) -> np.ndarray:
    """One distance for all actions, or one for each, as flat float32. None need exceed the actions' range."""
    array = np.asarray(value)
    if array.dtype.kind not in "iuf" or array.size not in (1, space.low.size) or not (array >= 0).all():
        raise ValueError(f"{name} must be a number of at least 0, or one for each action of {space}, not {value!r}")
    span = space.high.ravel().astype(float) - space.low.ravel()
    return rounded_down(np.minimum(array.ravel(), span))


def rounded_down(values: np.ndarray) -> np.ndarray:
    """As float32, and never more than the values, so that rounding cannot break a rule."""
    near = values.astype(np.float32)
    return np.nextafter(near, _DOWN, out=near, where=near > values)
