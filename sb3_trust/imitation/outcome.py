"""Notice a policy that has plainly failed to imitate, without the env's reward.

No loss shows such a failure, but the episodes' lengths often do: the policy falls over, or never reaches the goal.
"""

from collections.abc import Sequence

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_trust._alerts import warn
from sb3_trust.demos.expert import ExpertSteps

#: A shorter run is a trial of the set-up or the first slice of a longer one, and is not expected to have succeeded.
FEWEST_STEPS = 20_000
#: Lengths within this factor of a demonstrated one may be chance, or the policy's exploring.
_FACTOR = 3
_FEWEST_EPISODES, _MOST_EPISODES = 5, 20


def latest_lengths(lengths: Sequence[int], n_steps: int) -> np.ndarray:
    """The lengths of the last episodes, as far as they lie in the last quarter of a run of that many steps."""
    latest = np.array(lengths[::-1][:_MOST_EPISODES], int)
    return latest[latest.cumsum() <= n_steps / 4]


def warn_if_unlike_expert(model: BaseAlgorithm, expert: ExpertSteps) -> None:
    """Warn if most of the model's last episodes were far shorter, or far longer, than all the demonstrated ones."""
    own = latest_lengths([episode["l"] for episode in model.ep_info_buffer or ()], model.num_timesteps)
    if model.num_timesteps < FEWEST_STEPS or len(own) < _FEWEST_EPISODES:
        return
    typical, shortest, longest = np.median(own), expert.lengths.min(), expert.lengths.max()
    # A recording that was cut off says nothing of how long its episode would have been.
    all_ended = expert.terminated.sum() == len(expert.lengths)
    if typical * _FACTOR < shortest or (all_ended and typical > _FACTOR * longest):
        warn(
            f"The policy has probably not learnt to imitate: its last episodes took about {typical:.0f} steps, and "
            f"the demonstrated ones {shortest if shortest == longest else f'{shortest} to {longest}'}. Evaluate it "
            "in the env. More demonstrations help most, and then more steps."
        )
