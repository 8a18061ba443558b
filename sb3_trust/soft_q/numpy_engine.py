"""The fast path: stock MLPs on the CPU run, forwards and backwards, through NumPy views of their live weights.

With small networks a torch call costs more than its arithmetic, and autograd more again.
"""

import math

import numpy as np
import torch as th
from torch import nn

from sb3_trust.common.backprop import ArrayLayer, BackpropMlp, flat_gradient
from sb3_trust.common.mlp import feature_encoder, has_hooks, only_flattens
from sb3_trust.common.observations import Obs, map_obs
from sb3_trust.common.optimizers import can_fuse, step_by_kernel
from sb3_trust.soft_q.engine import Engine, Trace
from sb3_trust.soft_q.networks import StackedNetwork
from sb3_trust.soft_q.policies import BaseSoftPolicy


def make_engine(policy: BaseSoftPolicy, fast_path: bool, is_stock_class: bool) -> Engine:
    if fast_path and is_stock_class and not has_hooks(policy) and all(map(_is_stock, policy.children())):
        return NumpyEngine(policy)
    return Engine(policy, fuses=fast_path)


def _is_stock(network: nn.Module) -> bool:
    return (
        type(network) is StackedNetwork
        and all(map(only_flattens, network.extractors))
        and {type(activation) for activation in network.activations} in ({nn.ReLU}, {nn.Tanh}, set())
        and {(p.device.type, p.dtype, p.requires_grad) for p in network.parameters()}
        in ({("cpu", th.float32, True)}, {("cpu", th.float32, False)})
    )


class NumpyNetwork:
    """A stock ``StackedNetwork``. Its gradients lie in one array, which ``backward`` overwrites."""

    def __init__(self, network: StackedNetwork) -> None:
        self._n_batches = len(network.extractors)
        self._dueling = network.dueling
        self.parameters = [parameter for layer in network.layers for parameter in layer]
        flat, grads = flat_gradient(self.parameters)
        self.flat_gradient, self.gradients = flat.numpy(), list(grads.values())
        self._gradient_arrays = [gradient.numpy() for gradient in self.gradients]
        activations = [*map(type, network.activations), None]
        self._mlp = BackpropMlp(
            [
                ArrayLayer(w.detach().numpy(), b.detach().numpy(), grads[w].numpy(), grads[b].numpy(), activation)
                for (w, b), activation in zip(network.layers, activations, strict=True)
            ]
        )
        n_actions = self.parameters[-1].shape[-1] - self._dueling
        # Q = V + A − mean(A) is A + (V, A) · shift.
        self._shift = np.array([[1.0], *[[-1 / n_actions]] * n_actions], dtype=np.float32)

    def __call__(self, x: np.ndarray, remember: bool = False) -> np.ndarray:
        """(batch, n_features) to (n_members, batch, n_actions). ``backward`` follows the last remembered call."""
        x = self._mlp(x.reshape(self._n_batches, -1, x.shape[-1]), remember)
        return x[..., 1:] + x @ self._shift if self._dueling else x

    def backward(self, gradient: np.ndarray) -> None:
        if self._dueling:
            through_shift = (gradient @ np.ones_like(self._shift[1:])) * self._shift.T
            through_shift[..., 1:] += gradient
            gradient = through_shift
        self._mlp.backward(gradient)

    def clip_each_member(self, max_norm: float) -> None:
        squares = sum(np.einsum("mij,mij->m", gradient, gradient) for gradient in self._gradient_arrays)
        scales = max_norm / np.maximum(np.sqrt(squares), max_norm)
        for gradient in self._gradient_arrays:
            gradient *= scales[:, None, None]


class NumpyEngine(Engine):
    """Computes what ``Engine`` does, for a policy whose networks are all stock."""

    def __init__(self, policy: BaseSoftPolicy) -> None:
        super().__init__(policy, fuses=True)
        self._views = {network: NumpyNetwork(network) for network in policy.children()}  # type: ignore[arg-type]
        self._encode = feature_encoder(policy.observation_space, policy.normalize_images)
        self._logits = policy._rollout_logits_in_numpy(self._views.__getitem__)
        self._traced: list[NumpyNetwork] = []
        self._steps_directly = can_fuse(policy.optimizer)

    def rollout_logits(self, obs: Obs) -> np.ndarray:
        return self._logits(self._encode(obs))

    def start_training(self) -> None:
        self._traced.clear()

    def preprocess(self, obs: Obs) -> np.ndarray:
        return self._encode(map_obs(th.Tensor.numpy, obs))

    def evaluate(self, network: StackedNetwork, inputs: np.ndarray) -> np.ndarray:
        return self._views[network](inputs)

    def trace(self, network: StackedNetwork, inputs: np.ndarray) -> Trace:
        view = self._views[network]
        self._traced.append(view)
        return Trace(network, view(inputs, remember=True), view.backward)

    def _gradient_norm(self, network: StackedNetwork) -> float:
        gradient = self._views[network].flat_gradient
        return math.sqrt(gradient.dot(gradient))

    def _scale_gradient(self, network: StackedNetwork, factor: float) -> None:
        self._views[network].flat_gradient *= factor

    def _clip_each_member(self, network: StackedNetwork, max_norm: float) -> None:
        self._views[network].clip_each_member(max_norm)

    def step(self) -> None:
        views, self._traced = [view for view in self._traced if view.parameters[0].requires_grad], []
        parameters = [parameter for view in views for parameter in view.parameters]
        gradients = [gradient for view in views for gradient in view.gradients]
        if not (self._steps_directly and step_by_kernel(self._policy.optimizer, parameters, gradients)):
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            super().step()
