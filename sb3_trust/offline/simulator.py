"""Episodes in the fitted plant: many at once for training and judging, and one at a time as a Gymnasium env."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_trust.offline.columns import column_bounds, from_rows, to_rows
from sb3_trust.offline.logs import Functions, call
from sb3_trust.offline.plant import N_MEMBERS, TRAINERS, Plant
from sb3_trust.offline.state import Learnt
from sb3_trust.ops.observations import index_obs

#: The ``info`` key that is 1 at a step which the logs do not cover.
UNKNOWN = "unknown"


@dataclass
class World:
    """What all simulations of one model share."""

    observation_space: spaces.Space
    action_space: spaces.Space
    keys: list[str]
    functions: Functions
    learnt: Learnt

    @property
    def plant(self) -> Plant:
        if self.learnt.plant is None:
            raise ValueError("There is no simulator yet: learn() fits it to the logs")
        return self.learnt.plant


class Step(NamedTuple):
    #: (n_episodes, 2 + n_keys): the reward, each cost, and whether the step is unknown
    signals: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


class Episodes:
    """Episodes that run side by side. Each follows one member throughout, and those of a member are neighbours."""

    def __init__(
        self, world: World, members: slice, n_each: int, rng: np.random.Generator, starts: np.ndarray | None = None
    ) -> None:
        self._world, self.plant, self._members, self._rng = world, world.plant, members, rng
        self._bounds = column_bounds(world.action_space)
        self.shape = (len(range(N_MEMBERS)[members]), n_each, -1)
        self._obs = self._starts(self.shape[0] * n_each) if starts is None else starts
        self._past, self._ages = self.plant.inputs.first_past(self._obs), np.zeros(len(self._obs), int)

    def _starts(self, count: int) -> np.ndarray:
        return self.plant.starts[self._rng.integers(len(self.plant.starts), size=count)]

    def __len__(self) -> int:
        return len(self._obs)

    def restart_ended(self, dones: np.ndarray) -> None:
        starts = self._starts(len(self))[dones]  # drawing for all keeps the random numbers of two policies in step
        self._obs[dones], self._past[dones], self._ages[dones] = starts, self.plant.inputs.first_past(starts), 0

    def observe(self) -> Any:
        return from_rows(self._world.observation_space, self._obs)

    def step(self, actions: np.ndarray) -> Step:
        world, plant, members, obs = self._world, self.plant, self._members, self._obs
        acts = to_rows(world.action_space, actions).clip(*self._bounds)
        inputs = plant.inputs(obs, acts, self._past).reshape(self.shape)
        self._past = plant.inputs.next_past(self._past, obs, acts)
        self._obs = plant.dynamics.sample(obs.reshape(self.shape), inputs, members, self._rng).reshape(obs.shape)
        self._ages += 1
        is_over = self._ages >= plant.horizon
        ends = (self._rng.random(len(obs)) < plant.end(inputs, members).ravel()) & ~is_over

        signals = np.empty((len(obs), len(plant.signals) + 1), np.float32)
        signals[:, -1] = plant.support.is_unknown(inputs).ravel()
        for index, (outcome, curve) in enumerate(zip(plant.signals, plant.curves, strict=True)):
            if index in world.functions:
                step = from_rows(world.observation_space, obs), from_rows(world.action_space, acts), self.observe()
                values = call(world.functions[index], *step)
            elif curve is not None:
                values = curve(np.hstack([obs, acts, self._obs]))
            else:
                signals[:, index] = outcome(inputs, members).ravel()
                continue
            # The next observation is that of an episode which goes on, so it cannot show what an end costs.
            signals[:, index] = np.where(ends, plant.final_signals[index], values)
        terminated = ends | (is_over & plant.stops_at_horizon)
        return Step(signals, terminated, is_over & ~terminated)


class Simulator(gym.Env):
    """The fitted plant as a Gymnasium env. ``info`` holds each cost, and ``"unknown"``."""

    def __init__(self, world: World, limits: dict[str, float]) -> None:
        limits = limits | {UNKNOWN: world.plant.tolerance * world.plant.horizon}
        self._world, self.metadata = world, {"render_modes": [], "cost_limit": limits}
        self.observation_space, self.action_space = world.observation_space, world.action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        member = int(self.np_random.integers(N_MEMBERS))
        self._episode = Episodes(self._world, slice(member, member + 1), 1, self.np_random)
        return index_obs(self._episode.observe(), 0), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        signals, terminated, truncated = self._episode.step(np.asarray(action)[None])
        reward, *costs = signals[0].tolist()
        info = dict(zip([*self._world.keys, UNKNOWN], costs, strict=True))
        return index_obs(self._episode.observe(), 0), reward, bool(terminated[0]), bool(truncated[0]), info


class SimulatorVecEnv(VecEnv):
    """The training members as a ``VecEnv`` that steps all its envs in one batch."""

    render_mode = None
    _N_EACH = 8

    def __init__(self, world: World) -> None:
        self.world, self._rng = world, np.random.default_rng()
        super().__init__(self._N_EACH * TRAINERS.stop, world.observation_space, world.action_space)

    def reset(self) -> Any:
        if self._seeds[0] is not None:
            self._rng = np.random.default_rng(self._seeds[0])
        self._reset_seeds()
        self._reset_options()
        self._episodes = Episodes(self.world, TRAINERS, self._N_EACH, self._rng)
        self._returns, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, int)
        return self._episodes.observe()

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        signals, terminated, truncated = self._episodes.step(self._actions)
        keys, dones = [*self.world.keys, UNKNOWN], terminated | truncated
        infos: list[dict[str, Any]] = [dict(zip(keys, costs, strict=True)) for costs in signals[:, 1:].tolist()]
        self._returns += signals[:, 0]
        self._lengths += 1
        if len(ended := np.flatnonzero(dones)):
            final = self._episodes.observe()
            for env in ended:
                infos[env]["terminal_observation"] = index_obs(final, env)
                infos[env]["TimeLimit.truncated"] = bool(truncated[env])
                infos[env]["episode"] = {"r": float(self._returns[env]), "l": int(self._lengths[env])}
            self._returns[ended] = self._lengths[ended] = 0
            self._episodes.restart_ended(dones)
        return self._episodes.observe(), signals[:, 0], dones, infos

    def close(self) -> None:
        pass

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        setattr(self, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        raise AttributeError(f"The simulator's envs have no method {method_name}")

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]
