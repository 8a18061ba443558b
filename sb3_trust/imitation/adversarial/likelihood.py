"""Ask any learner's policy how likely some steps' actions are, and what its entropy bonus is worth."""

from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3 import SAC
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_trust.imitation.adversarial.steps import Steps
from sb3_trust.ops.clipped_gaussian import clipped_log_prob
from sb3_trust.ops.observations import Obs


def log_probs(learner: Any, steps: Steps) -> th.Tensor:
    """(batch,) values of log π(a|s). A Box action's density is that of the action rescaled to [-1, 1]."""
    policy, space, obs, actions = learner.policy, learner.action_space, steps.observations, steps.actions
    if isinstance(learner, OffPolicyAlgorithm) and isinstance(space, spaces.Discrete):
        return policy.logits(obs).log_softmax(1).gather(1, actions.long())[:, 0]
    if isinstance(learner, SAC):
        mean, log_std, kwargs = policy.actor.get_action_dist_params(obs)
        return policy.actor.action_dist.proba_distribution(mean, log_std, **kwargs).log_prob(actions)
    distribution = policy.get_distribution(obs)
    if not isinstance(space, spaces.Box) or policy.squash_output:
        return distribution.log_prob(actions[:, 0] if isinstance(space, spaces.Discrete) else actions)
    low, high = (actions.new_tensor(bound.ravel()) for bound in (space.low, space.high))
    normal, half_width = distribution.distribution, th.where(high > low, (high - low) / 2, 0.5)
    side = (actions >= 1).float() - (actions <= -1).float()
    return clipped_log_prob((normal.mean - low) / half_width - 1, normal.stddev / half_width, actions, side)


@th.no_grad()
def entropy_bonus(learner: Any, obs: Obs) -> float:
    """What a soft learner adds to a step's reward, on average: its temperature times its entropy. 0 for the others.

    The absorbing state must earn it too, or the bonus alone would pay for staying alive.
    """
    if hasattr(learner, "_entropy_bonus"):
        return learner._entropy_bonus(obs)
    if isinstance(learner, SAC):
        temperature = learner.ent_coef_tensor if learner.log_ent_coef is None else learner.log_ent_coef.exp()
        return float(-temperature * learner.actor.action_log_prob(obs)[1].mean())
    return 0.0
