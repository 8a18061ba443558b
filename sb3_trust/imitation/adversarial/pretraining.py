"""Start an on-policy learner near the expert, and leave it noise enough to explore from there."""

import math
from typing import Any

import numpy as np
import torch as th

from sb3_trust.demos.cloning import clone
from sb3_trust.demos.expert import ExpertSteps
from sb3_trust.imitation.adversarial.likelihood import log_probs
from sb3_trust.imitation.adversarial.steps import expert_steps

_EPOCHS, _BATCH_SIZE, _MOST_STEPS = 50, 128, 1000
#: The noise that a Gaussian policy keeps, in half-widths of the Box. A new policy's would drown the cloned actions.
_NOISE = 0.3
#: The weight of the entropy of other policies, which would otherwise become too certain for RL to correct.
_ENTROPY_WEIGHT = 0.2


def pretrain(learner: Any, expert: ExpertSteps) -> None:
    """Fit the learner's policy to the demonstrated actions by their likelihood. Call it outside ``learn()``."""
    policy, log_std = learner.policy, getattr(learner.policy, "log_std", None)

    def loss(rows: np.ndarray) -> th.Tensor:
        steps = expert_steps(expert, rows, False, learner.device)
        entropy = policy.get_distribution(steps.observations).entropy() if log_std is None else None
        return -log_probs(learner, steps).mean() - (0.0 if entropy is None else _ENTROPY_WEIGHT * entropy.mean())

    learner._scaling.resume(learner._scaled_layers(), learner.get_vec_normalize_env())
    policy.set_training_mode(False)
    n_batches = min(math.ceil(_EPOCHS * len(expert) / _BATCH_SIZE), _MOST_STEPS)
    clone(learner, expert, loss, (each for each in policy.parameters() if each is not log_std), n_batches, _BATCH_SIZE)
    if log_std is not None and log_std.requires_grad and "log_std_init" not in learner.policy_kwargs:
        log_std.detach().add_(math.log(_NOISE / (learner._first_noise if learner.auto_scale else 1)))
    learner._scaling.pause(learner._scaled_layers())
