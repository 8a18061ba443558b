"""Demonstrations as flat transitions that fit an env."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from sb3_trust.core.masks import choice_sizes
from sb3_trust.demos.demonstrations import Demonstrations
from sb3_trust.demos.expert.casting import cast_to_space, has_shape_of
from sb3_trust.demos.expert.views import ObservationView
from sb3_trust.demos.expert.wrapped import as_wrapped
from sb3_trust.ops.observations import Obs, map_obs, row_chunks


class ExpertSteps:
    """The steps of all episodes in a row. Methods take an array of step numbers.

    :param from_this_env: whether the env itself gave the observations, so that their range needs no check
    :raises ValueError: if the demonstrations do not fit the env
    """

    #: Whether the model's ``auto_scale`` has seen the observations.
    is_observed = False

    def __init__(self, demonstrations: Demonstrations, env: VecEnv, from_this_env: bool = False) -> None:
        self.demonstrations, self.env = demonstrations, env
        demonstrations = as_wrapped(demonstrations, env)
        self._view = ObservationView(demonstrations, env)
        if not from_this_env:
            self._view.warn_if_far_outside()
        shape = demonstrations[0].acts.shape[1:]
        if not has_shape_of(env.action_space, shape):
            raise ValueError(
                f"episode 0: acts has steps of shape {shape}, but the env's action space {env.action_space} "
                f"has the shape {env.action_space.shape}"
            )
        #: (n_steps, *action_space.shape), in the env's units and dtype, and within its bounds
        self.actions = cast_to_space([episode.acts for episode in demonstrations], env.action_space, "acts", True)
        #: (n_episodes,)
        self.lengths = np.array([len(episode) for episode in demonstrations])
        self._rows = np.arange(len(self)) + np.repeat(np.arange(len(self.lengths)), self.lengths)

        last_steps = np.cumsum(self.lengths) - 1
        limit = episode_limit(env)
        #: (n_steps,): the step ended its episode in a true terminal state, and not at a time limit
        self.terminated = np.zeros(len(self), bool)
        self.terminated[last_steps] = [
            episode.terminal and not (len(episode) >= limit if episode.truncated is None else episode.truncated)
            for episode in demonstrations
        ]
        #: (n_steps,): the observation after the step is known
        self.has_next = np.ones(len(self), bool)
        self.has_next[last_steps] = [episode.has_final_obs for episode in demonstrations]
        masks: list[Any] = [episode.action_masks for episode in demonstrations]
        #: (n_steps, n_choices): the actions that were allowed, if every episode says
        self.action_masks = None if any(mask is None for mask in masks) else np.concatenate(masks)
        #: Whether most steps come with their neighbours. Shuffled transitions do not.
        self.in_order = 2 * sum(len(episode) == 1 and not episode.terminal for episode in demonstrations) <= len(self)
        if self._view.stacks_frames and not self.in_order:
            raise ValueError(
                "VecFrameStack needs each step's earlier frames, but the demonstrations are single steps in no known "
                "order. Give whole episodes, or observations that are already stacked."
            )

    def __len__(self) -> int:
        return len(self.actions)

    def observations(self, steps: np.ndarray, normalize: bool = True) -> Obs:
        """What the policy would have seen before these steps, under `VecNormalize`'s present statistics.

        :param normalize: False leaves `VecNormalize` out, as a replay buffer does
        """
        return self._view(self._rows[steps], normalize)

    def next_observations(self, steps: np.ndarray, normalize: bool = True) -> Obs:
        """What it would have seen after them. Only meaningful where `has_next`."""
        return self._view(self._rows[steps] + 1, normalize)

    def rewards(self) -> np.ndarray:
        """(n_steps,): the env's raw rewards, for the algorithms that learn from them."""
        for index, episode in enumerate(self.demonstrations):
            if episode.rews is None:
                raise ValueError(
                    f"episode {index} has no rewards, and this algorithm learns from those of the demonstrations. "
                    "Give the episodes rews, or the table a reward column."
                )
        return np.concatenate([episode.rews for episode in self.demonstrations], dtype=np.float32)  # type: ignore[misc]

    def costs(self, keys: Sequence[str]) -> np.ndarray:
        """(n_steps, n_keys). A cost that was not recorded is an error, because 0 would pass the expert as safe."""
        columns = []
        for index, episode in enumerate(self.demonstrations):
            costs = episode.costs or {}
            if missing := [key for key in keys if key not in costs]:
                raise ValueError(
                    f"episode {index} has no costs under {missing} (it has {list(costs) or 'none'}). Record them with "
                    "record_demonstrations(..., cost_keys=...), give the episodes costs={key: ...}, or name a "
                    "table's cost columns with load_demonstrations(..., columns={'costs': [...]})."
                )
            columns.append(np.array([costs[key] for key in keys], np.float32).reshape(len(keys), len(episode)).T)
        return np.concatenate(columns)

    def allowed_actions(self, steps: np.ndarray) -> np.ndarray:
        """The steps' masks, which allow everything where none were recorded."""
        if self.action_masks is None:
            return np.ones((len(steps), sum(choice_sizes(self.env.action_space))), bool)
        return self.action_masks[steps]

    def check_masks(self) -> None:
        """Raise ValueError if the masks, where there are any, do not fit the env or forbid an action that was taken."""
        if self.action_masks is None:
            return
        sizes = choice_sizes(self.env.action_space)
        if self.action_masks.shape[1:] != (sum(sizes),):
            raise ValueError(
                f"episode 0: action_masks has steps of shape {self.action_masks.shape[1:]}, but the env's action space "
                f"{self.env.action_space} needs ({sum(sizes)},)"
            )
        taken = self.actions.reshape(len(self), -1) + np.cumsum([0, *sizes[:-1]])
        if not (allowed := np.take_along_axis(self.action_masks, taken, 1).all(axis=1)).all():
            step = allowed.argmin()
            episode = self._rows[step] - step
            raise ValueError(
                f"episode {episode}: the expert's action {self.actions[step]} at step "
                f"{step - self.lengths[:episode].sum()} is one that its action mask forbids"
            )

    def steps_with_next(self) -> np.ndarray:
        """The steps that an algorithm can use if it needs next observations."""
        if not self.has_next.any():
            raise ValueError(
                "This algorithm needs each step's next observation, and the demonstrations have none. "
                "Give whole episodes, or transitions with next_obs."
            )
        return np.flatnonzero(self.has_next)

    def chunks(self, steps: np.ndarray) -> list[np.ndarray]:
        """`steps` in parts whose observations a network can take at once."""
        one = self.observations(steps[:1])
        everything = map_obs(lambda part: np.broadcast_to(part, (len(steps), *part.shape[1:])), one)
        return [steps[rows] for rows in row_chunks(everything, 2**24)]

    def update_statistics(self, normalizer: VecNormalize) -> None:
        """Let `VecNormalize` see the demonstrated observations, as if the env had produced them."""
        for steps in self.chunks(np.arange(len(self))):
            obs = self._view.beneath(normalizer, self._rows[steps])
            map_obs(lambda statistics, part: statistics.update(part.astype(np.float64)), normalizer.obs_rms, obs)


def episode_limit(env: VecEnv) -> float:
    """The number of steps at which the env truncates its episodes; infinite if it does not say."""
    limits = []
    if isinstance(env.unwrapped, DummyVecEnv):
        # A TimeLimit around an env that was not registered has no spec to show itself in.
        layer = env.unwrapped.envs[0]
        while isinstance(layer, gym.Wrapper):
            limits.append(vars(layer).get("_max_episode_steps"))
            layer = layer.env
    with suppress(AttributeError, NotImplementedError):
        limits.append(env.get_attr("spec", 0)[0].max_episode_steps)
    return min(filter(None, limits), default=np.inf)
