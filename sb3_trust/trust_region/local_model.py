"""The policy near its present weights: surrogates, their gradients, and the KL's curvature."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.distributions import Distribution, kl_divergence
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_trust.common.guards import require_finite
from sb3_trust.common.observations import Obs, index_obs, obs_to_torch, row_chunks
from sb3_trust.common.on_policy import actions_to_torch
from sb3_trust.trust_region.fisher import GaussNewtonFisher


@dataclass(frozen=True)
class Trial:
    """What a change of the weights did, measured on the batch."""

    #: KL(old ‖ new) of the whole action, averaged over samples.
    joint_kl: float
    #: (n_signals,): the rise of each surrogate, mean(ratio · advantage).
    gains: np.ndarray


@dataclass(frozen=True)
class _Chunk:
    observations: Obs
    actions: th.Tensor
    advantages: th.Tensor
    distribution: Distribution
    log_probs: th.Tensor


def actor_parameters(policy: ActorCriticPolicy, obs: Obs, actions: np.ndarray) -> list[nn.Parameter]:
    """The parameters on which action probabilities depend, found from the graph and not by name."""
    trainable = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    distribution = policy.get_distribution(obs_to_torch(index_obs(obs, slice(1)), policy.device))
    log_prob = distribution.log_prob(actions_to_torch(actions[:1], policy.action_space, policy.device))
    if not log_prob.requires_grad:
        raise ValueError("The policy has no trainable parameter that affects its actions")
    gradients = th.autograd.grad(log_prob.sum(), trainable, allow_unused=True)
    return [parameter for parameter, gradient in zip(trainable, gradients, strict=True) if gradient is not None]


class LocalModel:
    """Vectors are flat, in the order of ``parameters``. The batch is worked through in chunks that fit in memory.

    :param advantages: (n_signals, n_samples)
    """

    def __init__(
        self, policy: ActorCriticPolicy, obs: Obs, actions: np.ndarray, advantages: np.ndarray, fast_path: bool
    ) -> None:
        self._policy, self._n_samples = policy, len(actions)
        self.parameters = actor_parameters(policy, obs, actions)
        self._origin = [parameter.detach().clone() for parameter in self.parameters]
        self._chunks: list[_Chunk] = []
        #: (n_signals, n_parameters)
        self.gradients = sum(
            (self._add_chunk(index_obs(obs, rows), actions[rows], advantages[:, rows]) for rows in row_chunks(obs)),
            start=th.zeros((), device=policy.device),
        )
        require_finite("gradient of the policy loss", self.gradients)
        self._gauss_newton = GaussNewtonFisher.of(policy, self.parameters, obs) if fast_path else None
        self._kept_kl_gradient: th.Tensor | None = None

    def fisher_product(self, vectors: th.Tensor) -> th.Tensor:
        """The products of (k, n_parameters) vectors with the Hessian of the joint KL."""
        return (self._gauss_newton or self._double_backward)(vectors)

    def bounded_below(self, step: np.ndarray, parameter: nn.Parameter, floor: float) -> np.ndarray:
        """The step, with its part for one parameter cut where it would fall below ``floor``."""
        lowest = [
            (floor - origin).clamp(max=0) if each is parameter else th.full_like(origin, -th.inf)
            for each, origin in zip(self.parameters, self._origin, strict=True)
        ]
        return np.maximum(step, _flat(lowest).cpu().numpy())

    def move(self, step: np.ndarray) -> None:
        """Set the weights to the original ones plus ``step``."""
        pieces = th.as_tensor(step).split([origin.numel() for origin in self._origin])
        for parameter, origin, piece in zip(self.parameters, self._origin, pieces, strict=True):
            parameter.detach().copy_(origin + piece.to(origin).view_as(origin))

    def restore(self) -> None:
        for parameter, origin in zip(self.parameters, self._origin, strict=True):
            parameter.detach().copy_(origin)

    @th.no_grad()
    def measure(self) -> Trial:
        kl, gains = 0.0, np.zeros(len(self.gradients))
        for chunk in self._chunks:
            distribution = self._policy.get_distribution(chunk.observations)
            kl += kl_divergence(chunk.distribution, distribution).sum().item()
            rise = th.expm1(distribution.log_prob(chunk.actions) - chunk.log_probs)
            gains += (chunk.advantages @ rise).cpu().numpy()
        return Trial(kl / self._n_samples, gains / self._n_samples)

    def _add_chunk(self, obs: Obs, actions: np.ndarray, advantages: np.ndarray) -> th.Tensor:
        """Keep a chunk's present distribution, and return its share of the gradients."""
        policy = self._policy
        observations = obs_to_torch(obs, policy.device)
        scored = actions_to_torch(actions, policy.action_space, policy.device)
        distribution = policy.get_distribution(observations)
        log_probs = distribution.log_prob(scored)
        weights = th.as_tensor(advantages).to(log_probs)
        gradients = [th.autograd.grad(log_probs, self.parameters, row, retain_graph=True) for row in weights]
        self._chunks.append(_Chunk(observations, scored, weights, _snapshot(distribution), log_probs.detach()))
        return th.stack([_flat(gradient) for gradient in gradients]) / self._n_samples

    def _double_backward(self, vectors: th.Tensor) -> th.Tensor:
        products = th.zeros_like(vectors)
        for chunk in self._chunks:
            gradient = self._kl_gradient(chunk) if self._kept_kl_gradient is None else self._kept_kl_gradient
            if len(self._chunks) == 1:
                self._kept_kl_gradient = gradient  # the graphs of several chunks would not fit in memory together
            for product, vector in zip(products, vectors, strict=True):
                product += _flat(th.autograd.grad(gradient, self.parameters, vector, retain_graph=True))
            del gradient
        return products

    def _kl_gradient(self, chunk: _Chunk) -> th.Tensor:
        kl = kl_divergence(chunk.distribution, self._policy.get_distribution(chunk.observations)).sum()
        return _flat(th.autograd.grad(kl / self._n_samples, self.parameters, create_graph=True))


def _snapshot(value: Any) -> Any:
    """A copy of a distribution without its graph. SB3 hands out one such object, which the next call overwrites."""
    if isinstance(value, th.Tensor):
        return value.detach().clone()
    if isinstance(value, list):
        return [_snapshot(item) for item in value]
    if isinstance(value, Distribution | th.distributions.Distribution):
        value = copy.copy(value)
        vars(value).update({name: _snapshot(part) for name, part in vars(value).items()})
    return value


def _flat(tensors: Sequence[th.Tensor]) -> th.Tensor:
    return th.cat([tensor.reshape(-1) for tensor in tensors])
