"""The value functions of the costs, kept apart from the policy."""

import math
from dataclasses import replace

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import create_mlp
from torch import nn

from sb3_trust.core.actor_critic import chain_layers
from sb3_trust.fast import is_stock, only_flattens
from sb3_trust.ops.observations import Obs
from sb3_trust.trust_region.batch import Batch
from sb3_trust.trust_region.critics import Critic
from sb3_trust.units.scaling import Scaled


class CostCritics(nn.Module):
    """A network for each cost, shaped like the policy's critic, on a features extractor of their own.

    Each last layer starts at 0, so that a cost which has never been paid has advantages of exactly 0, and no say in the
    step.
    """

    def __init__(self, policy: ActorCriticPolicy, n_costs: int) -> None:
        super().__init__()
        self._observation_space, self._normalize_images = policy.observation_space, policy.normalize_images
        self.features_extractor = policy.make_features_extractor()
        sizes = policy.net_arch.get("vf", []) if isinstance(policy.net_arch, dict) else policy.net_arch
        self.networks = nn.ModuleList(
            nn.Sequential(*create_mlp(self.features_extractor.features_dim, 1, sizes, policy.activation_fn))
            for _ in range(n_costs)
        )
        if policy.ortho_init:
            self.apply(lambda module: policy.init_weights(module, gain=math.sqrt(2)))
        for head in self._heads():
            nn.init.zeros_(head.weight)
            nn.init.zeros_(head.bias)
        self.eval()

    def forward(self, obs: Obs) -> th.Tensor:
        """Expected discounted costs: (batch, n_costs)."""
        features = self.features_extractor(preprocess_obs(obs, self._observation_space, self._normalize_images))
        return th.cat([network(features) for network in self.networks], dim=1)

    def as_critic(self, optimizer: th.optim.Optimizer) -> Critic:
        flat = only_flattens(self.features_extractor) and is_stock(self, CostCritics)
        networks = [list(network.children()) for network in self.networks] if flat else None
        return Critic(self, [p for p in self.parameters() if p.requires_grad], optimizer, self._heads(), networks)

    def scaled_layers(self) -> list[Scaled]:
        chains = [list(network.children()) for network in self.networks]
        return [each for *body, head in chains for each in chain_layers(self.features_extractor, body, head, None)]

    def _heads(self) -> list[nn.Linear]:
        return [network[-1] for network in self.networks]  # type: ignore[index]


def with_costs(batch: Batch, advantages: np.ndarray, returns: np.ndarray) -> Batch:
    """The batch with the costs' rows under the reward's."""
    return replace(
        batch, advantages=np.vstack([batch.advantages, advantages]), returns=np.vstack([batch.returns, returns])
    )
