"""A stock MLP as an accelerator trains it: forwards and backwards in NumPy, into the weights' ``grad``."""

from typing import Any

import numpy as np
import torch as th

from sb3_trust.fast.numpy_mlp import NumpyMlp
from sb3_trust.fast.stack import StackedMlp
from sb3_trust.fast.stock import Layer


class Network:
    """A chain of layers, or a stack, that remembers its last call. It is valid until a ``Watch`` reports a change."""

    def __init__(self, layers: list[Layer] | StackedMlp) -> None:
        if isinstance(layers, StackedMlp):
            self.mlp, pairs = NumpyMlp.of_stack(layers), layers.layers
        else:
            self.mlp, pairs = NumpyMlp(layers), [(layer.linear.weight, layer.linear.bias) for layer in layers]
        self._weights = [weight for pair in pairs for weight in pair]
        self._arrays = [np.zeros(weight.shape, np.float32) for weight in self._weights]
        self._gradients = [*map(th.from_numpy, self._arrays)]
        self._kept: list[Any] = []

    def __call__(self, x: np.ndarray) -> np.ndarray:
        self._kept = []
        return self.mlp(x, self._kept)

    def backward(self, gradient: np.ndarray, to_input: bool = False) -> np.ndarray:
        """Set the weights' ``grad``, given the gradient at the first rows of the last output."""
        for weight, own in zip(self._weights, self._gradients, strict=True):
            weight.grad = own
        return self.mlp.backward(self._kept, gradient, self._arrays, to_input)

    def input_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """Take a gradient at the last output back to the input, and leave the weights' ``grad`` alone."""
        return self.mlp.backward(self._kept, gradient, None, to_input=True)
