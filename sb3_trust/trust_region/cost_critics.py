"""The value functions of the costs, kept apart from the policy."""

import math

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import create_mlp
from torch import nn

from sb3_trust.common.mlp import has_hooks, only_flattens
from sb3_trust.common.observations import Obs
from sb3_trust.trust_region.critics import Critic

#: How much of a cost's scale each update replaces.
_SCALE_RATE = 0.3
#: A typical return in the network's unit: well above the jitter that Adam leaves in an output, yet within easy reach.
_TYPICAL = 4.0


class CostCritics(nn.Module):
    """A network for each cost, shaped like the policy's critic, on a features extractor of their own.

    Each network works in units of its cost's typical return, so that it learns alike whatever the cost's unit. Its last
    layer starts at 0, so that a cost which has never been paid has advantages of exactly 0, and no say in the step.
    """

    scales: th.Tensor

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
        self.register_buffer("scales", th.zeros(n_costs))
        self.eval()

    def forward(self, obs: Obs) -> th.Tensor:
        """Expected discounted costs: (batch, n_costs)."""
        return self._unscaled(obs) * self.scales

    def rescale(self, returns: np.ndarray) -> np.ndarray:
        """Move the units towards the size of these (n_costs, n_samples) returns, and return them in the new units.

        The last layers change to match, so that predictions stay as they were (van Hasselt et al. 2016).
        """
        old = self.scales.cpu().numpy().astype(np.float64)
        squares = np.square(returns, dtype=np.float64).mean(axis=1) / _TYPICAL**2
        new = np.sqrt(np.where(old > 0, (1 - _SCALE_RATE) * old**2 + _SCALE_RATE * squares, squares))
        divisors = np.where(new > 0, new, 1.0)
        for head, factor in zip(self._heads(), old / divisors, strict=True):
            head.weight.detach().mul_(factor)
            head.bias.detach().mul_(factor)
        self.scales.copy_(th.as_tensor(new))
        return returns / divisors[:, None]

    def as_critic(self, optimizer: th.optim.Optimizer) -> Critic:
        """For ``fit_critics``, with the targets that ``rescale`` returns."""
        flat = only_flattens(self.features_extractor) and not has_hooks(self)
        networks = [list(network.children()) for network in self.networks] if flat else None
        return Critic(self._unscaled, [p for p in self.parameters() if p.requires_grad], optimizer, networks)

    def _unscaled(self, obs: Obs) -> th.Tensor:
        features = self.features_extractor(preprocess_obs(obs, self._observation_space, self._normalize_images))
        return th.cat([network(features) for network in self.networks], dim=1)

    def _heads(self) -> list[nn.Linear]:
        return [network[-1] for network in self.networks]  # type: ignore[index]
