"""Run a stock MLP through NumPy views of its live weights. For a few rows, torch's calls cost more than their sums."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_trust.fast.stack import StackedMlp
from sb3_trust.fast.stock import Layer

Encoder = Callable[[Any], np.ndarray]

#: NumPy takes the maximum of two arrays several times as fast as that of an array and a number.
_zeros = lru_cache(maxsize=32)(partial(np.zeros, dtype=np.float32))

ACTIVATIONS: dict[type[nn.Module] | None, Callable[[np.ndarray, np.ndarray], object]] = {
    nn.Tanh: np.tanh,
    nn.ReLU: lambda x, out: np.maximum(x, _zeros(x.shape), out=out),
}


class NumpyMlp:
    """A chain of layers that follows in-place changes of the weights: optimizer steps and ``load_state_dict``.

    Build a new one when a ``Watch`` on the module reports a change.

    :param layers: ``Linear`` layers, or the weight, the bias and the activation's type of each layer of a stack
    :param layer_norm: whether a LayerNorm without gain or bias comes before each activation
    """

    def __init__(
        self, layers: Iterable[Layer | tuple[th.Tensor, th.Tensor, type[nn.Module] | None]], layer_norm: bool = False
    ) -> None:
        self._layer_norm = layer_norm
        #: Each layer's weight as (..., n_inputs, n_outputs), its bias as (..., 1, n_outputs), and its activation.
        self._layers = [
            (each.linear.weight.detach().numpy().T, each.linear.bias.detach().numpy()[None], each.activation)
            if isinstance(each, Layer)
            else (each[0].detach().numpy(), each[1].detach().numpy(), each[2])
            for each in layers
        ]
        self._is_stack = any(weight.ndim == 3 for weight, *_ in self._layers)
        self._product = np.matmul if self._is_stack else np.ndarray.dot  # `dot` is called faster

    @classmethod
    def of_stack(cls, stack: StackedMlp) -> "NumpyMlp":
        activations: list[Any] = [*map(type, stack.activations), None]
        return cls([(*layer, each) for layer, each in zip(stack.layers, activations, strict=True)], stack.layer_norm)

    def __call__(self, x: np.ndarray, kept: list[Any] | None = None) -> np.ndarray:
        """(..., batch, n_inputs) float32 to (..., batch, n_outputs).

        :param kept: an empty list, which receives what ``backward`` needs of each layer
        """
        for weight, bias, activation in self._layers:
            y, norm = self._product(x, weight), None
            y += bias
            if activation is not None:
                if self._layer_norm:
                    y, norm = _normalize(y)
                ACTIVATIONS[activation](y, y)
            if kept is not None:
                kept.append((x, y, norm))
            x = y
        return x

    def backward(
        self, kept: list[Any], gradient: np.ndarray, into: Sequence[np.ndarray] | None, to_input: bool = False
    ) -> np.ndarray:
        """Take a float32 gradient at the output back through the layers.

        Without LayerNorm, it may be the gradient at only the first rows.

        :param into: arrays that receive the gradients of the first weight, the first bias, the second weight and so on,
            in the shapes that torch gives those, or ``None`` if they are not wanted
        :param to_input: whether to go on to the input, and return the gradient there
        """
        n_rows, last = gradient.shape[-2], len(self._layers) - 1
        # A product with it sums rows several times as fast as `sum` does.
        ones = np.ones((1, n_rows) if self._is_stack else n_rows, np.float32)
        for index in range(last, -1, -1):
            (weight, _, activation), (x, y, norm) = self._layers[index], kept[index]
            if n_rows < x.shape[-2]:
                x, y = x[..., :n_rows, :], y[..., :n_rows, :]
            if activation is not None:
                slope = y > 0 if activation is nn.ReLU else 1 - y * y
                gradient = np.multiply(gradient, slope, out=None if index == last else gradient)
            if norm is not None:
                gradient = _normalize_backward(gradient, *norm)
            if into is not None:
                left, right = (x, gradient) if self._is_stack else (gradient, x)
                np.matmul(left.swapaxes(-1, -2), right, out=into[2 * index])
                np.matmul(ones, gradient, out=into[2 * index + 1])
            if index or to_input:
                # A matrix product over one column is several times as slow as a plain one.
                product = np.multiply if weight.shape[-1] == 1 else self._product
                gradient = product(gradient, np.ascontiguousarray(weight.swapaxes(-1, -2)))
        return gradient


def _normalize(x: np.ndarray) -> tuple[np.ndarray, tuple[th.Tensor, ...]]:
    """LayerNorm, and what its backward pass needs. torch's kernels for it make fewer passes than NumPy could."""
    inputs = th.from_numpy(x)
    outputs, mean, inverse_std = th.native_layer_norm(inputs, x.shape[-1:], None, None, 1e-5)
    return outputs.numpy(), (inputs, mean, inverse_std)


def _normalize_backward(gradient: np.ndarray, inputs: th.Tensor, mean: th.Tensor, inverse_std: th.Tensor) -> np.ndarray:
    arguments = (th.from_numpy(gradient), inputs, gradient.shape[-1:], mean, inverse_std, None, None)
    return th.ops.aten.native_layer_norm_backward.default(*arguments, (True, False, False))[0].numpy()


def feature_encoder(space: spaces.Space, normalize_images: bool = True) -> Encoder:
    """What SB3's preprocessing and a flattening extractor make of a batch: (batch, n_features) float32."""
    if isinstance(space, spaces.Dict):
        parts = {key: feature_encoder(part, normalize_images) for key, part in space.spaces.items()}
        return lambda obs: np.concatenate([encode(obs[key]) for key, encode in parts.items()], axis=1)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.atleast_1d(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        part_of_column = np.repeat(np.arange(len(sizes)), sizes)
        value_of_column = np.concatenate([np.arange(size) for size in sizes])

        def one_hot(obs: np.ndarray) -> np.ndarray:
            hot = obs.reshape(len(obs), -1)[:, part_of_column] == value_of_column
            if np.count_nonzero(hot) != obs.size:
                raise ValueError(f"The observation {obs} lies outside its space, {space}")
            return hot.astype(np.float32)

        return one_hot
    if normalize_images and is_image_space(space):
        return lambda obs: obs.reshape(len(obs), -1) / np.float32(255)
    return lambda obs: obs.reshape(len(obs), -1).astype(np.float32, copy=False)
