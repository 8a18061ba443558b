"""An off-policy learner's batches, with rewards that are computed as they are drawn."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_trust.core.demo_replay import batches_at_once, demonstration_buffer, mixed_batches
from sb3_trust.core.replay import ReplayBatch, RewardFunction, TrustReplayBuffer, as_batch
from sb3_trust.demos.expert import ExpertSteps
from sb3_trust.imitation.adversarial.steps import Steps, concatenate_steps

#: The share of a learner's steps that count as its latest.
_LATEST_SHARE = 0.1


class RewardedReplay:
    """Draws from a learner's replay buffer and, where asked, from the demonstrations too."""

    def __init__(self, learner: Any, expert: ExpertSteps) -> None:
        self.expert, self._learner = expert, learner
        self._shown: TrustReplayBuffer | None = None

    def batches(
        self, buffer: Any, n_batches: int, n_own: int, n_shown: int, own: RewardFunction, shown: RewardFunction
    ) -> Iterator[ReplayBatch]:
        """Batches of ``n_own`` of the learner's steps and ``n_shown`` of the expert's, each side with its rewards."""
        normalizer = self._learner.get_vec_normalize_env()
        # One large sample is much quicker than many small ones, but another kind of buffer may order its samples.
        most = batches_at_once(buffer, n_own + n_shown) if _takes_rewards(buffer) else 1
        for start in range(0, n_batches, most):
            count = min(most, n_batches - start)
            extra = self._demonstrations().sample(count * n_shown, normalizer, shown) if n_shown else None
            yield from mixed_batches(_sample(buffer, count * n_own, normalizer, own), extra, count)

    def _demonstrations(self) -> TrustReplayBuffer:
        if self._shown is None:
            self._shown = demonstration_buffer(self._learner, self.expert, rewards=False)
        return self._shown


def _takes_rewards(buffer: Any) -> bool:
    return type(buffer).sample is TrustReplayBuffer.sample


def _sample(buffer: Any, size: int, normalizer: VecNormalize | None, reward_fn: RewardFunction) -> ReplayBatch:
    if _takes_rewards(buffer):
        return buffer.sample(size, normalizer, reward_fn)
    if getattr(buffer, "n_steps", 1) != 1:
        raise ValueError(f"n_steps must be 1 with a {type(buffer).__name__}, which would sum the env's rewards")
    batch = as_batch(buffer.sample(size, normalizer))
    rewards = reward_fn(batch.observations, batch.actions, batch.next_observations, batch.dones[:, 0] > 0)
    return batch._replace(rewards=rewards[:, None])


def single_steps(buffer: Any, size: int, normalizer: VecNormalize | None, with_next: bool) -> Steps:
    """A sample of single steps, even from a buffer that gives returns of several."""
    buffer = copy.copy(buffer)
    buffer.n_steps = 1
    batch = buffer.sample(size, normalizer)
    following = batch.next_observations if with_next else None
    return Steps(batch.observations, batch.actions, following, batch.dones[:, 0] > 0)


def judged_steps(buffer: Any, size: int, normalizer: VecNormalize | None, with_next: bool) -> Steps:
    """The learner's side of a discriminator's round, in random order. Half are among its latest steps.

    In the whole buffer, a new way to fool the discriminator would long be too rare to be worth correcting. Another
    kind of buffer than ours has no latest steps to offer, and gives its usual sample.
    """
    latest = copy.copy(buffer)
    latest.recent_share = _LATEST_SHARE
    sides = ((buffer, size // 2), (latest, size - size // 2))
    parts = [single_steps(source, count, normalizer, with_next) for source, count in sides if count]
    return concatenate_steps(parts)[np.random.permutation(size)]


def terminal_rate(buffer: Any) -> float:
    """The share of a buffer's steps that are terminal."""
    size = buffer.size()
    return float((buffer.dones[:size] > buffer.timeouts[:size]).mean())
