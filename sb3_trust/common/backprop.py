"""The backward pass of a stock MLP, or of a stack of them, by hand in NumPy."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch as th
from torch import nn

from sb3_trust.common.mlp import ACTIVATIONS, Layer


def flat_gradient(weights: Sequence[th.Tensor]) -> tuple[th.Tensor, dict[th.Tensor, th.Tensor]]:
    """One vector for all the weights' gradients, which clipping can take as a whole, and each weight's view of it."""
    flat = weights[0].new_zeros(sum(weight.numel() for weight in weights))
    parts = flat.split([weight.numel() for weight in weights])
    return flat, {weight: part.view_as(weight) for weight, part in zip(weights, parts, strict=True)}


class ArrayLayer(NamedTuple):
    """Views of a layer's live weights and gradients. A stack of networks has a leading axis."""

    #: (..., n_inputs, n_outputs)
    weight: np.ndarray
    #: (..., 1, n_outputs)
    bias: np.ndarray
    weight_grad: np.ndarray
    bias_grad: np.ndarray
    activation: type[nn.Module] | None


class BackpropMlp:
    """A chain of layers that remembers its last call, and writes its weights' gradients in place."""

    def __init__(self, layers: Sequence[ArrayLayer]) -> None:
        self._layers = layers
        self._product = np.dot if layers and layers[0].weight.ndim == 2 else np.matmul  # `dot` is called faster
        self._activations: list[np.ndarray] = []

    @classmethod
    def of(cls, layers: Sequence[Layer], grads: Mapping[th.Tensor, th.Tensor]) -> "BackpropMlp":
        """:param grads: for each weight and bias, the tensor that receives its gradient"""

        def arrays(weight: th.Tensor, bias: th.Tensor) -> tuple[np.ndarray, np.ndarray]:
            return weight.detach().numpy().T, bias.detach().numpy()[None]

        pairs = [(layer.linear.weight, layer.linear.bias, layer.activation) for layer in layers]
        return cls([ArrayLayer(*arrays(w, b), *arrays(grads[w], grads[b]), activation) for w, b, activation in pairs])

    def __call__(self, x: np.ndarray, remember: bool = True) -> np.ndarray:
        """(..., batch, n_inputs) float32 to (..., batch, n_outputs)."""
        activations = [x]
        for weight, bias, _, _, activation in self._layers:
            x = self._product(x, weight)
            x += bias
            if activation is not None:
                ACTIVATIONS[activation](x, x)
            activations.append(x)
        if remember:
            self._activations = activations
        return x

    def backward(self, gradient: np.ndarray, to_input: bool = False) -> np.ndarray:
        """Overwrite the weights' gradients.

        :param gradient: float32, at the first rows of the last remembered output, or at all of them
        :param to_input: whether to go on to the input, and return the gradient there
        """
        n_rows, activations = gradient.shape[-2], self._activations
        if n_rows < activations[0].shape[-2]:
            activations = [each[..., :n_rows, :] for each in activations]
        ones = np.ones((1, n_rows), np.float32)  # a product with it sums rows several times as fast as `sum`
        for index in reversed(range(len(self._layers))):
            weight, _, weight_grad, bias_grad, activation = self._layers[index]
            output = activations[index + 1]
            if activation is nn.Tanh:
                slope = output * output
                gradient = np.multiply(np.subtract(1, slope, out=slope), gradient, out=slope)
            elif activation is nn.ReLU:
                is_ours = index + 1 < len(self._layers)  # the caller's array must stay as it is
                gradient = np.multiply(gradient, output > 0, out=gradient if is_ours else None)
            np.matmul(activations[index].swapaxes(-1, -2), gradient, out=weight_grad)
            self._product(ones, gradient, out=bias_grad)
            if index or to_input:
                gradient = self._product(gradient, weight.swapaxes(-1, -2))
        return gradient

    def zero_gradient(self) -> None:
        for layer in self._layers:
            layer.weight_grad.fill(0)
            layer.bias_grad.fill(0)
