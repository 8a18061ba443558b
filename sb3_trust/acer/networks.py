"""A stock policy's networks in NumPy, forwards and backwards."""

from typing import NamedTuple

import numpy as np
import torch as th
from torch import nn

from sb3_trust.acer.policies import ACERPolicy
from sb3_trust.fast import Network, feature_encoder, stock_layers
from sb3_trust.fast.numpy_mlp import Encoder


class Networks(NamedTuple):
    """Valid until a ``Watch`` on the policy reports a change."""

    encode: Encoder
    log_std: th.Tensor | None
    actor: Network
    critic_body: Network
    value_head: Network
    advantage: Network

    @classmethod
    def of(cls, policy: ACERPolicy) -> "Networks | None":
        """:param policy: one that ``is_stock``"""
        chains = [policy.mlp_extractor.policy_net, policy.mlp_extractor.value_net, policy.advantage_net]
        if any(type(chain) is not nn.Sequential for chain in chains):
            return None
        parts = [
            stock_layers(each) for each in ([*chains[0], policy.action_net], chains[1], [policy.value_net], chains[2])
        ]
        linears = [layer.linear for part in parts for layer in part or ()]
        # The gradients of a weight that is used twice would have to be added up.
        if None in parts or len({id(linear.weight) for linear in linears}) < len(linears):
            return None
        encode = feature_encoder(policy.observation_space, policy.normalize_images)
        return cls(encode, getattr(policy, "log_std", None), *map(Network, parts))  # type: ignore[arg-type]

    def actor_outputs(self, features: np.ndarray) -> np.ndarray:
        """The logits, or the means followed by the log standard deviations."""
        outputs = self.actor(features)
        if self.log_std is None:
            return outputs
        return np.concatenate([outputs, self.log_std.detach().numpy()[None].repeat(len(outputs), axis=0)], axis=1)
