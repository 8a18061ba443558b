"""The likelihood that an ``ActorCriticPolicy`` gives to actions as the env got them."""

from dataclasses import dataclass

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import CategoricalDistribution, DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel

from sb3_trust.core.actor_critic import masked
from sb3_trust.core.on_policy import actions_to_torch
from sb3_trust.fast import is_stock
from sb3_trust.ops.clipped_gaussian import clipped_log_prob
from sb3_trust.ops.observations import Obs, index_obs, obs_to_torch


@dataclass(frozen=True)
class Samples:
    """A batch of steps, as tensors on the policy's device."""

    observations: Obs
    #: (batch,) if Discrete, and otherwise (batch, dim)
    actions: th.Tensor
    #: For Box actions: +1 on the upper bound, -1 on the lower, and 0 between them.
    side: th.Tensor | None = None
    #: Which actions were allowed, where that is known and wanted.
    masks: th.Tensor | None = None

    @classmethod
    def of(cls, policy: ActorCriticPolicy, obs: Obs, actions: np.ndarray, masks: np.ndarray | None = None) -> "Samples":
        space, device, side = policy.action_space, policy.device, None
        if isinstance(space, spaces.Box) and policy.squash_output:
            actions = policy.scale_action(actions)
        elif isinstance(space, spaces.Box):
            side = actions_to_torch((actions >= space.high).astype(np.float32) - (actions <= space.low), space, device)
        allowed = None if masks is None else th.as_tensor(masks, device=device)
        return cls(obs_to_torch(obs, device), actions_to_torch(actions, space, device), side, allowed)

    def __getitem__(self, rows: th.Tensor | slice) -> "Samples":
        parts = (None if part is None else part[rows] for part in (self.side, self.masks))
        return Samples(index_obs(self.observations, rows), self.actions[rows], *parts)


def actor_outputs(policy: ActorCriticPolicy, obs: Obs) -> th.Tensor:
    """The means of a Gaussian policy, or the logits of a categorical one before the softmax."""
    features = BaseModel.extract_features(policy, obs, policy.pi_features_extractor)
    return policy.action_net(policy.mlp_extractor.forward_actor(features))


def log_probs(policy: ActorCriticPolicy, batch: Samples, fast_path: bool) -> th.Tensor:
    """log π(a|s), of shape (batch,). An action on a bound of its Box has the Gaussian's whole mass beyond the bound."""
    kind = type(policy.action_dist)
    # For a small network, building and checking SB3's distribution takes longer than the rest.
    if (
        fast_path
        and batch.masks is None
        and kind in (CategoricalDistribution, DiagGaussianDistribution)
        and is_stock(policy)
    ):
        outputs = actor_outputs(policy, batch.observations)
        if batch.side is None:
            return outputs.log_softmax(1).gather(1, batch.actions[:, None])[:, 0]
        return clipped_log_prob(outputs, policy.log_std.exp(), batch.actions, batch.side)
    distribution = masked(policy.get_distribution(batch.observations), batch.masks)
    normal = getattr(distribution, "distribution", None)
    if batch.side is not None and isinstance(normal, th.distributions.Normal):
        return clipped_log_prob(normal.mean, normal.stddev, batch.actions, batch.side)
    return distribution.log_prob(batch.actions)
