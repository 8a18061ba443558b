"""A whole rollout as one flat batch."""

from dataclasses import dataclass

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_trust.ops.observations import Obs, flatten_steps, map_obs


@dataclass(frozen=True)
class Batch:
    """In ``advantages`` and ``returns``, (n_signals, n_samples), row 0 is the reward's and the others the costs'."""

    observations: Obs
    actions: np.ndarray
    advantages: np.ndarray
    returns: np.ndarray
    #: (n_samples, n_choices), where the model follows masks
    masks: np.ndarray | None = None


def whole_rollout(buffer: RolloutBuffer) -> Batch:
    """The buffer's samples, step by step, with the reward as the only signal."""

    def flat(array: np.ndarray) -> np.ndarray:
        if buffer.generator_ready:  # a callback has called `get`, which flattens env by env
            array = array.reshape(buffer.n_envs, buffer.buffer_size, *array.shape[1:]).swapaxes(0, 1)
        return flatten_steps(array)

    masks = getattr(buffer, "action_masks", None)
    return Batch(
        map_obs(flat, buffer.observations),
        flat(buffer.actions),
        flat(buffer.advantages).reshape(1, -1),
        flat(buffer.returns).reshape(1, -1),
        None if masks is None else flatten_steps(masks),
    )
