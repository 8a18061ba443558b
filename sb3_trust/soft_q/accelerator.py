"""DiscreteSAC's stock critic update, by hand in NumPy.

With small networks, autograd and torch's calls take most of an update's time. This takes the same step as the torch
losses and ``Descent`` do, and is used only while the losses, the networks and the optimizer are all stock.
"""

import math
from typing import Any

import numpy as np
import torch as th

from sb3_trust._guards import require_finite
from sb3_trust.fast import Watch
from sb3_trust.fast.optimizers import FusedAdam
from sb3_trust.ops.observations import Obs
from sb3_trust.soft_q.core import Transitions
from sb3_trust.soft_q.networks import NumpyNetwork
from sb3_trust.soft_q.policies import SoftQPolicy
from sb3_trust.units.scaling import Scaled, Scaling


class CriticAccelerator:
    """Serves critics that have a hidden layer, on batches without masks."""

    def __init__(self, policy: SoftQPolicy) -> None:
        self._critic, self._target = NumpyNetwork(policy.critic), NumpyNetwork(policy.critic_target)
        self._weights = [weight for layer in policy.critic.layers for weight in layer]
        self._keys = list(getattr(policy.critic.extractors[0], "extractors", ()))
        self._target_network, self._watch = policy.critic_target, Watch(policy.critic_target)
        self._first_layer = [Scaled(*policy.critic.layers[0], policy.critic.extractors[0])]
        # The gradients lie in one array, and so do the changes that Adam asks for.
        self._flat, self._gradients = _zeros_like(self._weights)
        self._flat_changes, changes = _zeros_like(outer := self._weights[:2] + self._weights[-2:])
        self._outer_weights = [weight.detach().numpy() for weight in outer]
        self._changes = {id(weight): change for weight, change in zip(outer, changes, strict=True)}
        self._arrays = [each.numpy() for each in self._gradients], [each.numpy() for each in changes]

    def serves(self, policy: SoftQPolicy) -> bool:
        """Whether the target critics are as they were. The caller watches the trained ones."""
        return policy.critic_target is self._target_network and not self._watch.changed()

    def adam(self, optimizer: th.optim.Optimizer) -> FusedAdam | None:
        """What takes the step, or ``None`` if a weight is frozen or the optimizer is not a stock Adam."""
        held = optimizer.param_groups[0]["params"]
        is_whole = {*map(id, held)} == {*map(id, self._weights)} and all(weight.requires_grad for weight in held)
        return FusedAdam.of(optimizer, self._weights) if is_whole and hasattr(th, "_fused_adam_") else None

    def backward(
        self, batch: Transitions, temperature: float, is_soft: bool, optimism: float, cloning: float, unit: float
    ) -> tuple[float, float]:
        """Find the gradient, and return the regression loss in raw units and the policy's mean entropy.

        The actions' axis comes before the batch's here, which makes sums over the actions quick.

        :param is_soft: whether the targets include the entropy
        """
        size = len(batch.rewards)
        following = self._target(self._features(batch.next_observations)).transpose(0, 2, 1).copy()
        following = following.min(0) if is_soft else following.sum(0) / len(following)
        probs, log_probs = _policy(following, temperature)
        next_values = (probs * (following - temperature * log_probs if is_soft else following)).sum(0)
        targets = batch.rewards.numpy() + batch.discounts.numpy() * next_values

        kept: list[Any] = []
        q = self._critic(self._features(batch.observations), kept).transpose(0, 2, 1).copy()
        is_taken = np.arange(q.shape[1])[:, None] == batch.actions.numpy()
        errors = (q - targets) * is_taken
        slopes = errors + (optimism / q.shape[1]) * (q - q.max(1, keepdims=True)) if optimism else errors
        if cloning:
            shown = slice(-batch.n_demonstrated, None)
            misses = _policy(q[..., shown].swapaxes(0, 1), temperature)[0].swapaxes(0, 1) - is_taken[:, shown]
            slopes = slopes.copy()
            slopes[..., shown] += (cloning * unit * size / batch.n_demonstrated) * misses
        self._critic.backward(kept, slopes * np.float32(1 / (size * unit**2)), self._arrays[0])
        probs, log_probs = _policy(q.min(0), temperature)
        return float(np.vdot(errors, errors)) / (2 * size), -float(np.vdot(probs, log_probs)) / size

    def step(self, adam: FusedAdam, scaling: Scaling, unit: float, max_norm: float | None) -> None:
        """Clip the gradient and step along it, in the coordinates of ``auto_scale``."""
        (gradients, changes), frames = self._arrays, scaling.frames(self._first_layer)
        if frames:
            gain, center = frames[0].gain.numpy(), frames[0].center.numpy()  # type: ignore[union-attr]
            gradients[0] -= center * gradients[1]
            gradients[0] *= gain
        for gradient in gradients[-2:]:
            gradient *= unit
        norm = math.sqrt(self._flat.dot(self._flat))
        if not math.isfinite(norm):
            require_finite("critic loss", norm)
        if max_norm is not None and norm > max_norm:
            self._flat *= max_norm / (norm + 1e-6)

        self._flat_changes.fill(0)
        with th.no_grad():
            adam.step(self._gradients, self._changes, by_kernel=True)
        if frames:
            changes[0] *= gain
            changes[1] -= center.T @ changes[0]
        for weight, change, factor in zip(self._outer_weights, changes, (1, 1, unit, unit), strict=True):
            weight += factor * change

    def _features(self, obs: Obs) -> np.ndarray:
        if not self._keys:
            return obs.numpy().reshape(len(obs), -1)
        return np.concatenate([obs[key].flatten(1).numpy() for key in self._keys], axis=1)


def _zeros_like(weights: list[th.Tensor]) -> tuple[np.ndarray, list[th.Tensor]]:
    """One flat array, and a view of it in the shape of each weight."""
    sizes = [weight.numel() for weight in weights]
    flat = weights[0].new_zeros(sum(sizes))
    return flat.numpy(), [part.view(weight.shape) for part, weight in zip(flat.split(sizes), weights, strict=True)]


def _policy(q: np.ndarray, temperature: float) -> tuple[np.ndarray, np.ndarray]:
    """softmax(q / T) over the first axis, and its logarithm."""
    logits = (q - q.max(0)) / temperature
    weights = np.exp(logits)
    total = weights.sum(0)
    return weights / total, logits - np.log(total)
