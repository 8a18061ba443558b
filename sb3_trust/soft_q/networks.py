"""Several networks of one shape, run and trained as one batch."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_trust.common.mlp import only_flattens
from sb3_trust.common.observations import Obs, count_obs, index_obs


class StackedNetwork(nn.Module):
    """Features extractors and ``n_members`` MLPs, each with one output an action.

    With one extractor, every member reads the same batch of observations. With one extractor a member, the batch is
    split evenly, in order, and each member reads its own part.

    :param dueling: whether an output is a state value plus an advantage of mean zero (Wang et al. 2016)
    """

    def __init__(
        self,
        extractors: Sequence[BaseFeaturesExtractor],
        n_members: int,
        net_arch: Sequence[int],
        n_actions: int,
        activation_fn: type[nn.Module],
        dueling: bool = False,
    ) -> None:
        super().__init__()
        self.n_members = n_members
        self.dueling = dueling
        self.extractors = nn.ModuleList(extractors)
        self.activations = nn.ModuleList(activation_fn() for _ in net_arch)
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for n_in, n_out in pairwise([extractors[0].features_dim, *net_arch, n_actions + dueling]):
            bound = 1 / math.sqrt(n_in)  # as nn.Linear
            self.weights.append(th.empty(n_members, n_in, n_out).uniform_(-bound, bound))
            self.biases.append(th.empty(n_members, 1, n_out).uniform_(-bound, bound))
        # Plain lists, because indexing a torch container costs as much as a small layer.
        self.layers = list(zip(self.weights, self.biases, strict=True))
        self._extractors = list(extractors)
        self._flattens = only_flattens(extractors[0])

    def zero_outputs(self) -> None:
        for parameter in self.layers[-1]:
            nn.init.zeros_(parameter)

    def forward(self, obs: Obs, member: int | None = None) -> th.Tensor:
        """Preprocessed observations to (n_members, batch, n_actions); with ``member``, to (1, batch, n_actions)."""
        if member is None:
            x, chosen = self._features(obs), slice(None)
        else:
            x, chosen = self._extractors[member % len(self._extractors)](obs)[None], slice(member, member + 1)
        for (weight, bias), activation in zip(self.layers, [*self.activations, None], strict=True):
            x = th.baddbmm(bias[chosen], x, weight[chosen])
            if activation is not None:
                x = activation(x.flatten(0, 1)).view_as(x)
        return x[..., :1] + x[..., 1:] - x[..., 1:].mean(-1, keepdim=True) if self.dueling else x

    def _features(self, obs: Obs) -> th.Tensor:
        if len(self._extractors) == 1:
            return self._extractors[0](obs).expand(self.n_members, -1, -1)
        size = count_obs(obs) // self.n_members
        if self._flattens:
            return self._extractors[0](obs).view(self.n_members, size, -1)
        parts = (index_obs(obs, slice(index * size, (index + 1) * size)) for index in range(self.n_members))
        return th.stack([extractor(part) for extractor, part in zip(self._extractors, parts, strict=True)])
