"""Replay demonstrations beside a learner's own steps."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_trust.core.replay import (
    ReplayBatch,
    RewardFunction,
    TrustReplayBuffer,
    as_batch,
    choose_buffer_class,
    map_batches,
)
from sb3_trust.ops.observations import assign_obs, map_obs, obs_parts
from sb3_trust.units.normalization import undoable_normalizer

#: The most numbers that the observations of batches which are handled together may hold.
_MOST_ELEMENTS = 2**21


def demonstration_buffer(
    model: Any, expert: Any, rewards: bool = True, cost_keys: Sequence[str] = ()
) -> TrustReplayBuffer:
    """A full buffer of an expert's steps, which gives the same kind of samples as the model's own.

    :param model: an off-policy algorithm that has an env
    :param expert: ``ExpertSteps`` for that env
    :param rewards: whether to read the demonstrated rewards. Otherwise they are 0.
    :param cost_keys: the costs to read
    """
    # A terminal step needs no next observation.
    steps = np.flatnonzero(expert.has_next | expert.terminated) if expert.terminated.any() else expert.steps_with_next()
    space = model.action_space
    buffer_class: Any = choose_buffer_class(None, model.observation_space)
    buffer = buffer_class(len(steps), model.observation_space, space, device=model.device)
    buffer.full, buffer.n_steps, buffer.gamma = True, model.n_steps, model.gamma
    buffer.normalizes_observations = is_raw = undoable_normalizer(model) is not None
    assign_obs(buffer.observations, np.s_[:, 0], _as_stored(expert.observations(steps, not is_raw), buffer))
    assign_obs(buffer.next_observations, np.s_[:, 0], _as_stored(expert.next_observations(steps, not is_raw), buffer))
    actions = expert.actions[steps]
    if isinstance(space, spaces.Box):
        actions = 2 * (actions - space.low) / (space.high - space.low) - 1
    buffer.actions[:, 0] = actions.reshape(len(steps), -1)

    is_last = np.isin(steps + 1, np.cumsum(expert.lengths))
    ends = is_last | ~np.isin(steps + 1, steps)
    buffer.dones[:, 0], buffer.timeouts[:, 0] = ends, ends & ~expert.terminated[steps]
    if rewards:
        buffer.rewards[:, 0] = expert.rewards()[steps]
    if cost_keys:
        buffer.costs, buffer.cost_keys = expert.costs(cost_keys)[steps, None], tuple(cost_keys)
    if isinstance(space, spaces.Discrete) and model.use_masking:
        # Demonstrations hold no masks, so only the action that was taken is known to be valid. An episode's last step
        # has no next action. Unless it is terminal, an empty mask leaves it out of the critics' loss.
        taken = np.eye(int(space.n), dtype=bool)[expert.actions.ravel()]
        following = np.where(is_last[:, None], expert.terminated[steps, None], taken[(steps + 1) % len(taken)])
        buffer.action_masks, buffer.next_action_masks = taken[steps, None], following[:, None]
    return buffer


def _as_stored(obs: Any, buffer: TrustReplayBuffer) -> Any:
    """A buffer gives a Discrete observation an axis of length 1."""
    return map_obs(lambda stored, part: part.reshape(-1, *stored.shape[2:]), buffer.observations, obs)


def mixed_batches(own: ReplayBatch, shown: ReplayBatch | None, n_batches: int) -> Iterator[ReplayBatch]:
    """Deal both samples out into ``n_batches`` batches. The demonstrated rows come last in each."""
    if shown is None:
        return _split(own, n_batches)
    own, shown = as_batch(own), as_batch(shown)
    n_shown = len(shown.rewards) // n_batches

    def join(*parts: th.Tensor) -> th.Tensor:
        dealt = [part.to(parts[0].dtype).reshape(n_batches, -1, *parts[0].shape[1:]) for part in parts]
        return th.cat(dealt, dim=1).flatten(0, 1)

    if own.action_masks is not None and shown.action_masks is None:
        everything = own.action_masks.new_ones(len(shown.rewards), own.action_masks.shape[1])
        shown = shown._replace(action_masks=everything, next_action_masks=everything)
    return (batch._replace(n_demonstrated=n_shown) for batch in _split(map_batches(join, own, shown), n_batches))


def _split(samples: ReplayBatch, n_batches: int) -> Iterator[ReplayBatch]:
    if n_batches == 1:
        yield samples
        return
    chunks = map_batches(partial(th.chunk, chunks=n_batches), samples)
    for index in range(n_batches):
        yield map_batches(lambda parts: parts[index], chunks)  # noqa: B023 (it is called at once)


def batches_at_once(buffer: ReplayBuffer, batch_size: int) -> int:
    """How many batches are small enough to be handled together."""
    size = sum(part[0, 0].size for part in obs_parts(buffer.observations))
    return max(1, _MOST_ELEMENTS // (size * batch_size))


def draw_batches(
    own: ReplayBuffer,
    shown: TrustReplayBuffer | None,
    share: float,
    n_batches: int,
    batch_size: int,
    normalizer: VecNormalize | None,
    rewards: tuple[RewardFunction, RewardFunction] | tuple[None, None] = (None, None),
) -> Iterator[ReplayBatch]:
    """Batches of which a ``share`` comes from demonstrations, if there are any.

    One large sample is much quicker than many small ones. Other buffers than ours may order a sample, or expect to be
    told its errors, so they are asked for one batch at a time.

    :param rewards: what gives each side's rewards, in place of the stored ones
    """
    n_shown = 0 if shown is None else int(share * batch_size)
    most = batches_at_once(own, batch_size) if _is_ours(own) else 1
    for start in range(0, n_batches, most):
        count = min(most, n_batches - start)
        samples = _sample(own, count * (batch_size - n_shown), normalizer, rewards[0])
        extra = _sample(shown, count * n_shown, normalizer, rewards[1]) if n_shown else None
        yield from mixed_batches(samples, extra, count)


def _is_ours(buffer: Any) -> bool:
    return type(buffer).sample is TrustReplayBuffer.sample


def _sample(buffer: Any, size: int, normalizer: VecNormalize | None, reward_fn: RewardFunction | None) -> ReplayBatch:
    if reward_fn is None:
        return buffer.sample(size, env=normalizer)
    if _is_ours(buffer):
        return buffer.sample(size, normalizer, reward_fn)
    if getattr(buffer, "n_steps", 1) != 1:
        raise ValueError(f"n_steps must be 1 with a {type(buffer).__name__}, which would sum the env's rewards")
    batch = as_batch(buffer.sample(size, normalizer))
    rewards = reward_fn(batch.observations, batch.actions, batch.next_observations, batch.dones[:, 0] > 0)
    return batch._replace(rewards=rewards[:, None])
