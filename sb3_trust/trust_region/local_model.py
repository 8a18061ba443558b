"""The policy near its present weights: surrogates, their gradients, and the KL's curvature."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch as th
from stable_baselines3.common.distributions import Distribution, kl_divergence
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_trust._guards import require_finite
from sb3_trust.core.actor_critic import masked, without_graph
from sb3_trust.core.on_policy import actions_to_torch
from sb3_trust.fast.fisher import GaussNewtonFisher
from sb3_trust.ops.coordinates import Frame
from sb3_trust.ops.observations import Obs, index_obs, obs_to_torch, row_chunks
from sb3_trust.trust_region.batch import Batch

#: Maps a distribution, (batch,) probability ratios and (n_signals, batch) advantages to (n_signals, batch) surrogates.
Surrogates = Callable[[Distribution, th.Tensor, th.Tensor], th.Tensor]


@dataclass(frozen=True)
class Trial:
    """What a change of the weights did, measured on the batch."""

    #: KL(old ‖ new) of the whole action, averaged over samples.
    joint_kl: float
    #: (n_signals,): the rise of each surrogate's mean.
    gains: np.ndarray


@dataclass(frozen=True)
class _Chunk:
    observations: Obs
    actions: th.Tensor
    advantages: th.Tensor
    masks: th.Tensor | None
    distribution: Distribution
    log_probs: th.Tensor
    surrogates: th.Tensor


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
    """Vectors are flat, in the order of ``parameters`` and in the coordinates of ``frames``.

    The batch is worked through in chunks that fit in memory.

    :param n_curving: how many of the samples, drawn at random, measure the curvature
    """

    def __init__(
        self,
        policy: ActorCriticPolicy,
        batch: Batch,
        surrogates: Surrogates,
        frames: Sequence[Frame],
        fast_path: bool,
        n_curving: int | None = None,
    ) -> None:
        self._policy, self._surrogates, self._n_samples = policy, surrogates, len(batch.actions)
        self.parameters = actor_parameters(policy, batch.observations, batch.actions)
        self._origin = [parameter.detach().clone() for parameter in self.parameters]
        self._frames = [frame for frame in frames if any(frame.weight is each for each in self.parameters)]
        self._batch = batch
        self._masks = masks = None if batch.masks is None else th.as_tensor(batch.masks, device=policy.device)
        chunks, shares = zip(*map(self._chunk, row_chunks(batch.observations)), strict=True)
        self._chunks = self._curving = chunks
        observations = batch.observations
        if n_curving is not None and n_curving < self._n_samples:
            rows = np.random.permutation(self._n_samples)[:n_curving]
            self._curving, observations = (self._chunk(rows)[0],), index_obs(observations, rows)
            masks = self._curving[0].masks
        #: (n_signals, n_parameters)
        self.gradients = self._convert(th.stack(shares).sum(dim=0), Frame.pull_)
        require_finite("gradient of the policy loss", self.gradients)
        self._gauss_newton = GaussNewtonFisher.of(policy, self.parameters, observations, masks) if fast_path else None
        self._kept_kl_gradient: th.Tensor | None = None

    def fisher_product(self, vectors: th.Tensor) -> th.Tensor:
        """The products of (k, n_parameters) vectors with the Hessian of the joint KL."""
        product = self._gauss_newton or self._double_backward
        return self._convert(product(self._convert(vectors.clone(), Frame.push_)), Frame.pull_)

    def _convert(self, vectors: th.Tensor, convert_: Callable[[Frame, th.Tensor, th.Tensor], None]) -> th.Tensor:
        """Apply one of the frames' methods to (k, n_parameters) vectors, in place."""
        if self._frames:
            pieces = vectors.split([origin.numel() for origin in self._origin], dim=1)
            parts = {
                id(p): piece.unflatten(1, p.shape) for p, piece in zip(self.parameters, pieces, strict=True) if p.ndim
            }
            for frame in self._frames:
                bias = parts.get(id(frame.bias))
                frozen = vectors.new_zeros(len(vectors), *frame.bias.shape) if bias is None else bias
                convert_(frame, parts[id(frame.weight)], frozen)
        return vectors

    def bounded_below(self, step: np.ndarray, parameter: nn.Parameter, floor: float) -> np.ndarray:
        """The step, with its part for one parameter cut where it would fall below ``floor``."""
        lowest = [
            (floor - origin).clamp(max=0) if each is parameter else th.full_like(origin, -th.inf)
            for each, origin in zip(self.parameters, self._origin, strict=True)
        ]
        return np.maximum(step, _flat(lowest).cpu().numpy())

    def move(self, step: np.ndarray) -> None:
        """Set the weights to the original ones plus ``step``."""
        vector = th.tensor(step[None], dtype=self.gradients.dtype).to(self.gradients.device)
        pieces = self._convert(vector, Frame.push_)[0].split([origin.numel() for origin in self._origin])
        for parameter, origin, piece in zip(self.parameters, self._origin, pieces, strict=True):
            parameter.detach().copy_(origin + piece.view_as(origin))

    def restore(self) -> None:
        for parameter, origin in zip(self.parameters, self._origin, strict=True):
            parameter.detach().copy_(origin)

    @th.no_grad()
    def measure(self) -> Trial:
        kl, gains = 0.0, np.zeros(len(self.gradients))
        for chunk in self._chunks:
            distribution = self._distribution(chunk.observations, chunk.masks)
            kl += kl_divergence(chunk.distribution, distribution).sum().item()
            ratios = th.exp(distribution.log_prob(chunk.actions) - chunk.log_probs)
            rise = self._surrogates(distribution, ratios, chunk.advantages) - chunk.surrogates
            gains += rise.sum(dim=1).cpu().numpy()
        return Trial(kl / self._n_samples, gains / self._n_samples)

    def _distribution(self, obs: Obs, masks: th.Tensor | None) -> Distribution:
        return masked(self._policy.get_distribution(obs), masks)

    def _chunk(self, rows: slice | np.ndarray) -> tuple[_Chunk, th.Tensor]:
        """Some samples with their present distribution, and their share of the gradients."""
        policy, batch, masks = self._policy, self._batch, None if self._masks is None else self._masks[rows]
        observations = obs_to_torch(index_obs(batch.observations, rows), policy.device)
        actions = actions_to_torch(batch.actions[rows], policy.action_space, policy.device)
        distribution = self._distribution(observations, masks)
        log_probs = distribution.log_prob(actions)
        advantages = th.as_tensor(batch.advantages[:, rows], dtype=log_probs.dtype).to(policy.device)
        surrogates = self._surrogates(distribution, th.exp(log_probs - log_probs.detach()), advantages)
        gradients = [th.autograd.grad(row.sum(), self.parameters, retain_graph=True) for row in surrogates]
        kept = without_graph(distribution), log_probs.detach(), surrogates.detach()
        share = th.stack([_flat(gradient) for gradient in gradients]) / self._n_samples
        return _Chunk(observations, actions, advantages, masks, *kept), share

    def _double_backward(self, vectors: th.Tensor) -> th.Tensor:
        products = th.zeros_like(vectors)
        for chunk in self._curving:
            gradient = self._kl_gradient(chunk) if self._kept_kl_gradient is None else self._kept_kl_gradient
            if len(self._curving) == 1:
                self._kept_kl_gradient = gradient  # the graphs of several chunks would not fit in memory together
            for product, vector in zip(products, vectors, strict=True):
                product += _flat(th.autograd.grad(gradient, self.parameters, vector, retain_graph=True))
            del gradient
        return products

    def _kl_gradient(self, chunk: _Chunk) -> th.Tensor:
        kl = kl_divergence(chunk.distribution, self._distribution(chunk.observations, chunk.masks)).sum()
        n_samples = sum(len(each.actions) for each in self._curving)
        return _flat(th.autograd.grad(kl / n_samples, self.parameters, create_graph=True))


def _flat(tensors: Sequence[th.Tensor]) -> th.Tensor:
    return th.cat([tensor.reshape(-1) for tensor in tensors])
