"""Start an on-policy learner near the expert, and leave it noise enough to explore from there."""

import math
from typing import Any

import numpy as np
import torch as th

from sb3_trust._guards import restored_on_error
from sb3_trust.demos.expert import ExpertSteps
from sb3_trust.imitation.adversarial.likelihood import log_probs
from sb3_trust.imitation.adversarial.steps import expert_steps

_EPOCHS, _BATCH_SIZE, _MOST_STEPS = 50, 128, 1000
#: The noise that a Gaussian policy keeps, in half-widths of the Box. A new policy's would drown the cloned actions.
_NOISE = 0.3
#: The weight of the entropy of other policies, which would otherwise become too certain for RL to correct.
_ENTROPY_WEIGHT = 0.2


def pretrain(learner: Any, expert: ExpertSteps) -> None:
    """Fit the learner's policy to the demonstrated actions by their likelihood, with an optimizer of its own."""
    policy, normalizer = learner.policy, learner.get_vec_normalize_env()
    if normalizer is not None and normalizer.norm_obs and normalizer.training:
        expert.update_statistics(normalizer)
    learner._scaling.resume(learner._scaled_layers(), normalizer)
    for rows in expert.chunks(np.arange(len(expert))):
        learner._observe(expert.observations(rows))

    log_std = getattr(policy, "log_std", None)
    optimizer = th.optim.Adam([weight for weight in policy.parameters() if weight is not log_std])
    descend = learner._descent(optimizer)
    n_steps = min(math.ceil(_EPOCHS * len(expert) / _BATCH_SIZE), _MOST_STEPS)
    policy.set_training_mode(False)
    with restored_on_error(policy.parameters()):
        for step in range(n_steps):
            optimizer.param_groups[0]["lr"] = 3e-3 * (1 - step / n_steps)
            steps = expert_steps(expert, np.random.randint(len(expert), size=_BATCH_SIZE), False, learner.device)
            loss = -log_probs(learner, steps).mean()
            if log_std is None and (entropy := policy.get_distribution(steps.observations).entropy()) is not None:
                loss = loss - _ENTROPY_WEIGHT * entropy.mean()
            descend(loss, "pretraining loss")
    if log_std is not None and log_std.requires_grad and "log_std_init" not in learner.policy_kwargs:
        log_std.detach().add_(math.log(_NOISE / (learner._first_noise if learner.auto_scale else 1)))
    learner._scaling.pause(learner._scaled_layers())
