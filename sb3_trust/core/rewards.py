"""The interface through which an imitation algorithm gives rewards to the RL algorithm that it holds."""

from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_trust.core.replay import ReplayBatch
from sb3_trust.core.rollouts import Rollout
from sb3_trust.storage.files import PathOrStream


class RewardSource(Protocol):
    """What a learner finds in its ``_reward_source``. While it has one, the env's rewards are only logged."""

    def rollout_rewards(self, rollout: Rollout) -> np.ndarray:
        """The (n_steps, n_envs) rewards of a rollout, before the learner adds any time-limit bootstrap."""

    def replay_batches(self, buffer: ReplayBuffer, n_batches: int, batch_size: int) -> Iterator[ReplayBatch]:
        """The batches of one call to ``train``, with rewards that are already of about unit size."""

    def step_share(self) -> float:
        """The share of a full trust-region step that the rewards are reliable enough for."""

    def save(
        self, path: PathOrStream, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save the whole model, because the learner could not train on without the source of its rewards."""
