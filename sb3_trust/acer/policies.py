"""SB3's actor-critic policies, with a critic of actions."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import CategoricalDistribution, DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticCnnPolicy, ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.torch_layers import create_mlp
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_trust.core.actor_critic import actor_critic_layers, chain_layers
from sb3_trust.fast import unchanged
from sb3_trust.ops.observations import Obs, obs_to_torch
from sb3_trust.units.scaling import Scaled

__all__ = ["ACERCnnPolicy", "ACERMultiInputPolicy", "ACERPolicy", "CnnPolicy", "MlpPolicy", "MultiInputPolicy"]


class ACERPolicy(ActorCriticPolicy):
    """SB3's ``ActorCriticPolicy``, with the same arguments and the same actor.

    The critic is a duelling one: Q(s, a) = V(s) + A(s, a) − the mean of A under the policy. ``value_net`` gives V,
    as in SB3, and ``advantage_net`` gives A. For discrete actions it is a second head beside ``value_net``, with one
    output an action. For continuous ones it reads the critic's features and an action, through layers as wide as
    ``net_arch["vf"]`` (64 and 64 where that is empty).
    """

    def _build(self, lr_schedule: Schedule) -> None:
        if self.use_sde:
            raise ValueError("use_sde=True is not supported: ACER's importance weights need independent action noise")
        super()._build(lr_schedule)
        if isinstance(self.action_space, spaces.Discrete):
            *hidden, head = create_mlp(self.mlp_extractor.latent_dim_vf, int(self.action_space.n), [])
        else:
            widths = self.net_arch.get("vf") if isinstance(self.net_arch, dict) else self.net_arch
            n_inputs = self.features_dim + get_action_dim(self.action_space)
            *hidden, head = create_mlp(n_inputs, 1, widths or [64, 64], self.activation_fn)
        self.advantage_net = nn.Sequential(*hidden, head)
        if self.ortho_init:
            for layer in hidden:
                self.init_weights(layer, gain=np.sqrt(2))
            # Differences between actions steer the policy from the first update, so they start near zero.
            self.init_weights(head, gain=0.01)
        self.optimizer = self.optimizer_class(self.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"share_features_extractor": self.share_features_extractor}


class ACERCnnPolicy(ACERPolicy, ActorCriticCnnPolicy):
    """`ACERPolicy` for images."""


class ACERMultiInputPolicy(ACERPolicy, MultiInputActorCriticPolicy):
    """`ACERPolicy` for Dict observations."""


MlpPolicy = ACERPolicy
CnnPolicy = ACERCnnPolicy
MultiInputPolicy = ACERMultiInputPolicy


def split_features(policy: ACERPolicy, obs: Obs) -> tuple[th.Tensor, th.Tensor]:
    """The actor's features and the critic's, for a batch of arrays."""
    features = policy.extract_features(obs_to_torch(obs, policy.device))
    return features if isinstance(features, tuple) else (features, features)


def actor_outputs(policy: ACERPolicy, features: th.Tensor) -> th.Tensor:
    """The logits, or the means followed by the log standard deviations, with one row an observation."""
    latent, kind = policy.mlp_extractor.forward_actor(features), type(policy.action_dist)
    # Building SB3's distribution would take longer than running a small network.
    if unchanged(ACERPolicy, "_get_action_dist_from_latent")(policy):
        if kind is CategoricalDistribution:
            return policy.action_net(latent)
        if kind is DiagGaussianDistribution:
            return th.cat([policy.action_net(latent), policy.log_std.expand(len(latent), -1)], dim=1)
    distribution: Any = policy._get_action_dist_from_latent(latent)
    # SB3 keeps its last distribution, whose graph would stop the policy from being copied.
    pi, distribution.distribution = distribution.distribution, None
    return pi.logits if hasattr(pi, "logits") else th.cat([pi.mean, pi.stddev.log()], dim=1)


def scaled_layers(policy: ACERPolicy, advantage_unit: float | None, value_unit: float | None) -> list[Scaled]:
    """The first and last layers of the actor, of V and of A. Without ``auto_scale``, the units are ``None``."""
    layers = actor_critic_layers(policy, value_unit is not None, value_unit)
    if type(policy.advantage_net) is not nn.Sequential:
        return layers
    *body, head = policy.advantage_net
    # For discrete actions, A is a head on the critic's body, and so reads observations only if V's head does.
    peers = layers if body else layers[-1:]
    reads = any(layer.extractor is not None for layer in peers)
    return layers + chain_layers(policy.vf_features_extractor, body if reads else None, head, advantage_unit)
