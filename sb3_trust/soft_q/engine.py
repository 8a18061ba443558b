"""Run and train a policy's networks through torch: checked and clipped gradients, the step and the targets."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_trust.common.guards import require_finite
from sb3_trust.common.observations import Obs, obs_to_torch
from sb3_trust.common.optimizers import fused
from sb3_trust.ops.soft_losses import Loss
from sb3_trust.soft_q.networks import StackedNetwork
from sb3_trust.soft_q.policies import BaseSoftPolicy


class Trace(NamedTuple):
    """A network's output, and the function that takes the output's gradient back to the parameters."""

    network: StackedNetwork
    output: np.ndarray
    backward: Callable[[np.ndarray], None]


class Engine:
    """The plain route, for any policy on any device. Outputs and their gradients pass as NumPy arrays.

    :param fuses: whether a stock Adam may take its steps in one kernel
    """

    def __init__(self, policy: BaseSoftPolicy, fuses: bool) -> None:
        self._policy = policy
        self._fuses = fuses
        networks = [network for network in policy.modules() if isinstance(network, StackedNetwork)]
        self._weights = {network: [parameter.detach() for parameter in network.parameters()] for network in networks}
        self._statistics = {network: list(network.buffers()) for network in networks}
        self._first_weight = next(policy.critic.parameters())

    def is_stale(self) -> bool:
        """Whether the weights have moved to other memory, as in ``load_from_vector``, so that a new engine is due."""
        return self._weights[self._policy.critic][0].data_ptr() != self._first_weight.data_ptr()

    def rollout_logits(self, obs: Obs) -> np.ndarray:
        """(n_envs, n_actions) logits for the envs' observations."""
        with th.no_grad():
            return self._policy._rollout_logits(obs_to_torch(obs, self._first_weight.device)).cpu().numpy()

    def start_training(self) -> None:
        self._policy.set_training_mode(True)
        self._policy.optimizer.zero_grad()

    def preprocess(self, obs: Obs) -> Any:
        """A batch's observations as ``evaluate`` and ``trace`` take them."""
        return self._policy._preprocess(obs)

    def evaluate(self, network: StackedNetwork, inputs: Any) -> np.ndarray:
        with th.no_grad():
            return network(inputs).cpu().numpy()

    def trace(self, network: StackedNetwork, inputs: Any) -> Trace:
        with th.enable_grad():
            output = network(inputs)
        return Trace(network, output.detach().cpu().numpy(), lambda slope: output.backward(output.new_tensor(slope)))

    def backward(self, name: str, trace: Trace, loss: Loss, max_grad_norm: float | None) -> float:
        """Give a network its loss's clipped gradient, for the next ``step``, and return the loss's value.

        :param name: what an error calls the loss
        """
        trace.backward(loss.gradient.reshape(trace.output.shape))
        value, norm = loss.value, self._gradient_norm(trace.network)
        if not math.isfinite(value + norm):
            require_finite(name, value + norm)
        if max_grad_norm is not None and norm > max_grad_norm:
            if len(trace.network.extractors) == 1:
                self._scale_gradient(trace.network, max_grad_norm / norm)
            else:
                self._clip_each_member(trace.network, max_grad_norm)
        return value

    def _gradient_norm(self, network: StackedNetwork) -> float:
        return _norm(_gradients(network.parameters()))

    def _scale_gradient(self, network: StackedNetwork, factor: float) -> None:
        for gradient in _gradients(network.parameters()):
            gradient.mul_(factor)

    def _clip_each_member(self, network: StackedNetwork, max_norm: float) -> None:
        """Members with batches of their own are separate learners: one's large gradient must not shrink another's."""
        stacked = _gradients(parameter for layer in network.layers for parameter in layer)
        for member, extractor in enumerate(network.extractors):
            gradients = [gradient[member] for gradient in stacked] + _gradients(extractor.parameters())
            if (norm := _norm(gradients)) > max_norm:
                for gradient in gradients:
                    gradient.mul_(max_norm / norm)

    def step(self) -> None:
        """Move the networks that have had ``backward`` since the last step."""
        with fused(self._policy.optimizer, self._fuses):
            self._policy.optimizer.step()
        self._policy.optimizer.zero_grad()

    def follow(self, follower: StackedNetwork, leader: StackedNetwork, rate: float) -> None:
        """Move one network's weights a share ``rate`` of the way to another's, and copy its batch statistics."""
        th._foreach_lerp_(self._weights[follower], self._weights[leader], rate)
        for statistic, source in zip(self._statistics[follower], self._statistics[leader], strict=True):
            statistic.copy_(source)


def _gradients(parameters: Iterable[th.Tensor]) -> list[th.Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def _norm(gradients: list[th.Tensor]) -> float:
    return th.stack([th.linalg.vector_norm(gradient) for gradient in gradients]).norm().item()
