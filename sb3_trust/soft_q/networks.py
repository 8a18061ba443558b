"""The critics, actors and distilled policies of the soft Q-learners."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_trust.fast import NumpyMlp, StackedMlp, is_stock, only_flattens
from sb3_trust.fast.numpy_mlp import ACTIVATIONS
from sb3_trust.ops.observations import Obs, count_obs, index_obs


class StackedNetwork(StackedMlp):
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
        layer_norm: bool = False,
    ) -> None:
        sizes = [extractors[0].features_dim, *net_arch, n_actions + dueling]
        super().__init__(n_members, sizes, activation_fn, layer_norm)
        self.dueling = dueling
        # The extractors go first, because a saved optimizer knows the parameters only by their order.
        stack = {name: self._modules.pop(name) for name in list(self._modules)}
        self.extractors = nn.ModuleList(extractors)
        self._modules.update(stack)

    def forward(self, obs: Obs, member: int | None = None) -> th.Tensor:  # type: ignore[override]
        """Preprocessed observations to (n_members, batch, n_actions); with ``member``, to (1, batch, n_actions)."""
        extractors: list[Any] = list(self.extractors)
        if member is None:
            x = super().forward(self._features(obs, extractors))
        else:
            x = super().forward(extractors[member % len(extractors)](obs), slice(member, member + 1))
        if not self.dueling:
            return x
        value, advantages = x.split_with_sizes([1, x.shape[-1] - 1], -1)
        return advantages + (value - advantages.mean(-1, keepdim=True))

    def _features(self, obs: Obs, extractors: list[Any]) -> th.Tensor:
        if len(extractors) == 1:
            return extractors[0](obs)
        size = count_obs(obs) // self.n_members
        if only_flattens(extractors[0]):
            return extractors[0](obs).view(self.n_members, size, -1)
        parts = (index_obs(obs, slice(index * size, (index + 1) * size)) for index in range(self.n_members))
        return th.stack([extractor(part) for extractor, part in zip(extractors, parts, strict=True)])

    def clip_each_member(self, max_norm: float) -> None:
        """Clip each member's gradient by itself, so that one's large gradient does not shrink another's."""
        stacked = [weight.grad for layer in self.layers for weight in layer if weight.grad is not None]
        squares = th.cat([each.flatten(1) for each in stacked], 1).square().sum(1).tolist() if stacked else None
        for member, extractor in enumerate(self.extractors):
            own = [] if only_flattens(extractor) else [w.grad for w in extractor.parameters() if w.grad is not None]
            norm = math.sqrt((squares[member] if squares else 0) + sum(each.square().sum().item() for each in own))
            if norm > max_norm:
                for gradient in (*own, *(each[member] for each in stacked)):
                    gradient.mul_(max_norm / norm)

    def is_stock(self) -> bool:
        """Whether a ``NumpyNetwork`` computes what ``forward`` does."""
        usual = all(map(only_flattens, self.extractors)) and all(type(each) in ACTIVATIONS for each in self.activations)
        return usual and is_stock(self, StackedNetwork, nn.ParameterList)


class NumpyNetwork:
    """A stock ``StackedNetwork``, run through NumPy views of its live weights."""

    def __init__(self, network: StackedNetwork) -> None:
        self._mlp = NumpyMlp.of_stack(network)
        self._n_batches, n_actions = len(network.extractors), network.layers[-1][1].shape[-1] - 1
        #: Q = V + A − mean(A) is A + (V, A) · shift.
        self._shift = np.array([[1], *[[-1 / n_actions]] * n_actions], np.float32) if network.dueling else None

    def __call__(self, x: np.ndarray, kept: list[Any] | None = None) -> np.ndarray:
        """(batch, n_features) to (n_members, batch, n_actions).

        :param kept: an empty list, which receives what ``backward`` needs
        """
        x = self._mlp(x.reshape(self._n_batches, -1, x.shape[-1]), kept)
        return x if self._shift is None else x[..., 1:] + x @ self._shift

    def backward(self, kept: list[Any], slopes: np.ndarray, into: list[np.ndarray]) -> None:
        """From a loss's (n_members, n_actions, batch) slopes at the output, write each weight's and bias's gradient."""
        if self._shift is not None:
            at_output, slopes = slopes, self._shift * slopes.sum(1, keepdims=True)
            slopes[:, 1:] += at_output
        self._mlp.backward(kept, slopes.transpose(0, 2, 1).copy(), into)
