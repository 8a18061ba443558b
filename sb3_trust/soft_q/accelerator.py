"""The stock updates of DiscreteSAC and DistralSoftQ, by hand in NumPy.

With small networks, autograd and torch's calls take most of an update's time. These take the same steps as the torch
losses and ``Descent`` do, and are used only while the losses, the networks and the optimizer are all stock.

The actions' axis comes before the batch's here, which makes sums over the actions quick.
"""

import math
from typing import Any

import numpy as np
import torch as th

from sb3_trust._guards import require_finite
from sb3_trust.fast import Watch
from sb3_trust.fast.optimizers import FusedAdam
from sb3_trust.ops.observations import Obs
from sb3_trust.soft_q.networks import NumpyNetwork, StackedNetwork
from sb3_trust.soft_q.policies import BaseSoftPolicy
from sb3_trust.units.scaling import Scaled, Scaling


class NumpyDescent:
    """Runs and trains one network that has a hidden layer."""

    def __init__(self, network: StackedNetwork) -> None:
        self._network, self._keys = NumpyNetwork(network), list(getattr(network.extractors[0], "extractors", ()))
        self.weights = [weight for layer in network.layers for weight in layer]
        self.adam: Any = None
        self._first_layer = [Scaled(*network.layers[0], network.extractors[0])]
        # The gradients lie in one array, and so do the changes that Adam asks for.
        self._flat, self._gradients = _zeros_like(self.weights)
        self._flat_changes, changes = _zeros_like(outer := self.weights[:2] + self.weights[-2:])
        self._outer_weights = [weight.detach().numpy() for weight in outer]
        self._changes = {id(weight): change for weight, change in zip(outer, changes, strict=True)}
        self._arrays = [each.numpy() for each in self._gradients], [each.numpy() for each in changes]

    def __call__(self, obs: Obs) -> np.ndarray:
        """Preprocessed observations to (n_members, n_actions, batch)."""
        if self._keys:
            features = np.concatenate([obs[key].flatten(1).numpy() for key in self._keys], axis=1)
        else:
            features = obs.numpy().reshape(obs.shape[0], -1)
        self._kept: list[Any] = []
        return self._network(features, self._kept).transpose(0, 2, 1).copy()

    def backward(self, slopes: np.ndarray, scaling: Scaling, unit: Any = 1.0) -> None:
        """Find the gradient in the coordinates of ``auto_scale``, from a loss's slopes at the last output."""
        gradients, frames = self._arrays[0], scaling.frames(self._first_layer)
        self._network.backward(self._kept, slopes, gradients)
        inputs: Any = (frames[0].gain, frames[0].center) if frames else (None, None)
        self._unit, (self._gain, self._center) = unit, (None if each is None else each.numpy() for each in inputs)
        if self._center is not None:
            gradients[0] -= self._center * gradients[1]
        if self._gain is not None:
            gradients[0] *= self._gain
        for gradient in gradients[-2:]:
            gradient *= unit

    def step(self, name: str, max_norm: float | None, each_member: bool = False) -> None:
        """Check and clip the gradient, and step along it."""
        (gradients, changes), norm = self._arrays, math.sqrt(self._flat.dot(self._flat))
        if not math.isfinite(norm):
            require_finite(name, norm)
        if max_norm is not None and norm > max_norm:
            squares = (np.square(each).sum((1, 2), keepdims=True) for each in gradients)
            norms = np.sqrt(sum(squares)) if each_member else norm
            for gradient in gradients:
                gradient *= max_norm / np.maximum(norms + 1e-6, max_norm)
        self._flat_changes.fill(0)
        with th.no_grad():
            self.adam.step(self._gradients, self._changes, by_kernel=True)
        if self._gain is not None:
            changes[0] *= self._gain
        if self._center is not None:
            changes[1] -= self._center.T @ changes[0]
        for change in changes[2:]:
            change *= self._unit
        for weight, change in zip(self._outer_weights, changes, strict=True):
            weight += change


class Accelerator:
    """A policy's networks in NumPy. The caller watches the trained ones, and this their followers."""

    def __init__(self, policy: BaseSoftPolicy) -> None:
        self.is_ready = False
        self.critic, *self.others = map(NumpyDescent, policy.trained_networks())
        self.target, self._followers = NumpyDescent(policy.critic_target), policy.followers_of(policy.critic)
        self._watches = [*map(Watch, self._followers)]
        self._following = {id(each): [w for layer in each.layers for w in layer] for each in self._followers}

    @staticmethod
    def suits(policy: BaseSoftPolicy) -> bool:
        networks = *policy.trained_networks(), *policy.followers_of(policy.critic)
        return hasattr(th, "_fused_adam_") and all(len(each.layers) > 1 and each.is_stock() for each in networks)

    def serves(self, policy: BaseSoftPolicy) -> bool:
        return policy.followers_of(policy.critic) == self._followers and not any(map(Watch.changed, self._watches))

    def adopt(self, optimizer: th.optim.Optimizer, frozen: int) -> None:
        """Take up the optimizer. It must be a stock Adam that has begun, with no weight that the user has frozen.

        :param frozen: how many of the last networks the algorithm itself does not train
        """
        descents, held = [self.critic, *self.others], optimizer.param_groups[0]["params"]
        for each in (trained := descents[: len(descents) - frozen]):
            each.adam = FusedAdam.of(optimizer, each.weights)
        is_whole = {*map(id, held)} == {id(weight) for each in descents for weight in each.weights}
        self.is_ready = is_whole and all(w.requires_grad for w in held) and all(each.adam for each in trained)

    @th.no_grad()
    def follow(self, follower: StackedNetwork, rate: float) -> None:
        th._foreach_lerp_(self._following[id(follower)], self.critic.weights, rate)


def critic_slopes(
    q: np.ndarray, batch: Any, next_values: np.ndarray, optimism: float, holds_best: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The errors of the actions taken, and the slopes of each row's regression and optimism losses. All are like q."""
    targets = batch.rewards.numpy() + batch.discounts.numpy() * next_values
    errors = (q - targets[..., None, :]) * is_taken(batch.actions, q.shape[1])
    if batch.known is not None:
        errors *= batch.known.numpy()
    if not optimism:
        return errors, errors
    if (allowed := transposed(batch.masks)) is None:
        gaps, weight = q - q.max(1, keepdims=True), optimism / q.shape[1]
        is_best = gaps == 0
    else:
        gaps, weight = (q - np.where(allowed, q, -np.inf).max(1, keepdims=True)) * allowed, optimism / allowed.sum(0)
        is_best = (gaps == 0) & allowed
    if not holds_best:
        gaps -= is_best * (gaps.sum(1, keepdims=True) / is_best.sum(1, keepdims=True, dtype=np.float32))
    return errors, errors + np.float32(weight) * gaps


def transposed(masks: th.Tensor | None) -> np.ndarray | None:
    return None if masks is None else masks.numpy().T


def is_taken(actions: th.Tensor, n_actions: int) -> np.ndarray:
    return np.arange(n_actions)[:, None] == actions.numpy()[..., None, :]


def softmax(logits: np.ndarray, allowed: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The probabilities of (..., n_actions, batch) logits, and their logarithms, which stay finite under a mask."""
    logits = logits if allowed is None else np.where(allowed, logits, np.float32(-1e30))
    logits = logits - logits.max(-2, keepdims=True)
    weights = np.exp(logits)
    total = weights.sum(-2, keepdims=True)
    return weights / total, logits - np.log(total)


def _zeros_like(weights: list[th.Tensor]) -> tuple[np.ndarray, list[th.Tensor]]:
    """One flat array, and a view of it in the shape of each weight."""
    sizes = [weight.numel() for weight in weights]
    flat = weights[0].new_zeros(sum(sizes))
    return flat.numpy(), [part.view(weight.shape) for part, weight in zip(flat.split(sizes), weights, strict=True)]
