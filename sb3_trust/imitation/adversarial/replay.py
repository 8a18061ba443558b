"""What a discriminator reads of an off-policy learner's replay buffer."""

import copy
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_trust.imitation.adversarial.steps import Steps, concatenate_steps

#: The share of a learner's steps that count as its latest.
_LATEST_SHARE = 0.1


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
