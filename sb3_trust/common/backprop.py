"""The backward pass of a stock MLP, by hand in NumPy."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch as th
from torch import nn

from sb3_trust.common.mlp import Layer, NumpyMlp


class BackpropMlp:
    """A `NumpyMlp` that remembers its last call, and writes its weights' gradients in place.

    :param grads: for each weight and bias, the tensor that receives its gradient
    """

    def __init__(self, layers: Sequence[Layer], grads: Mapping[th.Tensor, th.Tensor]) -> None:
        self._forwards = [NumpyMlp([layer]) for layer in layers]
        self._layers = [
            (
                layer.linear.weight.detach().numpy(),
                grads[layer.linear.weight].numpy(),
                grads[layer.linear.bias].numpy(),
                layer.activation,
            )
            for layer in layers
        ]
        self._activations: list[np.ndarray] = []

    def __call__(self, x: np.ndarray) -> np.ndarray:
        self._activations = [x]
        for forward in self._forwards:
            self._activations.append(forward(self._activations[-1]))
        return self._activations[-1]

    def backward(self, gradient: np.ndarray, to_input: bool = False) -> np.ndarray:
        """Overwrite the weights' gradients.

        :param gradient: float32, at the first ``len(gradient)`` rows of the last call's output
        :param to_input: whether to go on to the input, and return the gradient there
        """
        n_rows = len(gradient)
        ones = np.ones(n_rows, np.float32)  # a product with it sums rows several times as fast as `sum`
        for index in reversed(range(len(self._layers))):
            weight, weight_grad, bias_grad, activation = self._layers[index]
            output = self._activations[index + 1][:n_rows]
            if activation is nn.Tanh:
                slope = output * output
                gradient = np.multiply(np.subtract(1, slope, out=slope), gradient, out=slope)
            elif activation is nn.ReLU:
                gradient = gradient * (output > 0)
            np.dot(gradient.T, self._activations[index][:n_rows], out=weight_grad)
            np.dot(ones, gradient, out=bias_grad)
            if index or to_input:
                gradient = np.dot(gradient, weight)
        return gradient

    def zero_gradient(self) -> None:
        for _, weight_grad, bias_grad, _ in self._layers:
            weight_grad.fill(0)
            bias_grad.fill(0)
