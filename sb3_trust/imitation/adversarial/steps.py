"""Steps of the expert, of a rollout and of a replay buffer, in one form."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3_trust.core.rollouts import Rollout
from sb3_trust.demos.expert import ExpertSteps
from sb3_trust.ops.observations import Obs, flatten_steps, index_obs, map_obs, obs_to_torch, row_chunks


@dataclass(frozen=True)
class Steps:
    """Tensors with one row a step. Observations are as the policy sees them."""

    observations: Obs
    #: (batch, dim), with Box actions rescaled to [-1, 1] as in a replay buffer
    actions: th.Tensor
    #: ``None`` where nothing reads them
    next_observations: Obs | None
    #: (batch,): true at a terminal state, and not at a time limit
    terminated: th.Tensor

    def __len__(self) -> int:
        return len(self.actions)

    def __getitem__(self, rows: slice | np.ndarray) -> "Steps":
        following = None if self.next_observations is None else index_obs(self.next_observations, rows)
        return Steps(index_obs(self.observations, rows), self.actions[rows], following, self.terminated[rows])

    def chunks(self) -> list["Steps"]:
        """The steps in parts that a network can take at once."""
        return [self[rows] for rows in row_chunks(self.observations, 2**24)]


def concatenate_steps(batches: Sequence[Steps]) -> Steps:
    def join(first: th.Tensor, *others: th.Tensor) -> th.Tensor:
        # A replay buffer gives a Discrete observation an axis that an env does not.
        return th.cat([first, *(other.reshape(-1, *first.shape[1:]).to(first.dtype) for other in others)])

    fields = zip(*(vars(batch).values() for batch in batches), strict=True)
    return Steps(*(None if parts[0] is None else map_obs(join, *parts) for parts in fields))  # type: ignore[arg-type]


def env_steps(
    obs: Obs, actions: np.ndarray, next_obs: Obs | None, terminated: np.ndarray, space: spaces.Space, device: th.device
) -> Steps:
    """:param actions: in the env's units. Those beyond a bound count as on it, or clipping would give a side away."""
    if isinstance(space, spaces.Box):
        width = np.where(space.high > space.low, space.high - space.low, 1)
        actions = np.clip(2 * (actions.reshape(-1, *space.shape) - space.low) / width - 1, -1, 1)
    return Steps(
        obs_to_torch(obs, device),
        th.as_tensor(actions.reshape(len(actions), -1), dtype=th.float32, device=device),
        None if next_obs is None else obs_to_torch(next_obs, device),
        th.as_tensor(terminated, device=device),
    )


def usable_rows(expert: ExpertSteps, with_next: bool) -> np.ndarray:
    """The numbers of the expert's steps that can be drawn. A terminal step needs no next observation."""
    if not with_next:
        return np.arange(len(expert))
    return np.flatnonzero(expert.has_next | expert.terminated) if expert.terminated.any() else expert.steps_with_next()


def expert_steps(expert: ExpertSteps, rows: np.ndarray, with_next: bool, device: th.device) -> Steps:
    next_obs = expert.next_observations(rows) if with_next else None
    return env_steps(
        expert.observations(rows),
        expert.actions[rows],
        next_obs,
        expert.terminated[rows],
        expert.env.action_space,
        device,
    )


def rollout_steps(
    rollout: Rollout, actions: np.ndarray, with_next: bool, space: spaces.Space, device: th.device
) -> Steps:
    """:param actions: the rollout's, as the env got them"""
    next_obs = flatten_steps(rollout.next_observations()) if with_next else None
    terminated = (rollout.dones & ~rollout.truncated).ravel()
    return env_steps(flatten_steps(rollout.observations), actions, next_obs, terminated, space, device)


def raw_rollout(rollout: Rollout, normalizer: VecNormalize | None) -> Rollout:
    """The rollout with its observations as they were before ``VecNormalize``."""
    if normalizer is None or not normalizer.norm_obs:
        return rollout
    raw = rollout.raw_observations
    if raw is None:  # SB3's own loop does not keep them, so the present statistics have to do
        raw = normalizer.unnormalize_obs(map_obs(_appended, rollout.observations, rollout.last_observations))
    return replace(
        rollout,
        observations=index_obs(raw, slice(-1)),
        last_observations=index_obs(raw, -1),
        final_observations=normalizer.unnormalize_obs(rollout.final_observations),
    )


def _appended(steps: np.ndarray, last: np.ndarray) -> np.ndarray:
    return np.concatenate([steps, last[None]])


def normalized(steps: Steps, normalizer: VecNormalize | None) -> Steps:
    """Raw steps under ``VecNormalize``'s present statistics."""
    if normalizer is None or not normalizer.norm_obs:
        return steps

    def apply(obs: Obs | None) -> Obs | None:
        arrays = None if obs is None else map_obs(lambda part: part.cpu().numpy(), obs)
        return None if arrays is None else obs_to_torch(normalizer.normalize_obs(arrays), steps.actions.device)

    return replace(steps, observations=apply(steps.observations), next_observations=apply(steps.next_observations))
