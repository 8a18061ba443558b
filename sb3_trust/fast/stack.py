"""Several networks of one shape, run and trained as one batch."""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import torch as th
from torch import nn


class StackedMlp(nn.Module):
    """``n_members`` MLPs. A layer's weight is (n_members, n_inputs, n_outputs), and its bias (n_members, 1, n_outputs).

    :param sizes: the widths of the input, of each hidden layer and of the output
    :param layer_norm: whether a LayerNorm without gain or bias comes before each activation
    """

    def __init__(
        self, n_members: int, sizes: Sequence[int], activation_fn: type[nn.Module] = nn.ReLU, layer_norm: bool = False
    ) -> None:
        super().__init__()
        self.n_members, self.layer_norm = n_members, layer_norm
        self.activations = nn.ModuleList(activation_fn() for _ in sizes[2:])
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for n_in, n_out in pairwise(sizes):
            bound = 1 / math.sqrt(n_in)  # as nn.Linear
            self.weights.append(th.empty(n_members, n_in, n_out).uniform_(-bound, bound))
            self.biases.append(th.empty(n_members, 1, n_out).uniform_(-bound, bound))

    @property
    def layers(self) -> list[tuple[Any, Any]]:
        """Each layer's weight and bias."""
        weights, biases = self._modules["weights"], self._modules["biases"]
        assert weights is not None and biases is not None
        # Indexing a torch container costs as much as a small layer. Pruning and parametrizations need it, though.
        with suppress(KeyError):
            names = map(str, range(weights._size))  # type: ignore[arg-type]
            return [(weights._parameters[name], biases._parameters[name]) for name in names]
        return list(zip(self.weights, self.biases, strict=True))

    def zero_outputs(self) -> None:
        for parameter in self.layers[-1]:
            nn.init.zeros_(parameter)

    def forward(self, x: th.Tensor, members: slice | None = None) -> th.Tensor:
        """Map (batch, n_inputs) for all members, or (n_members, batch, n_inputs), to (n_members, batch, n_outputs).

        :param members: run only these
        """
        activations: list[Any] = [*self._modules["activations"], None]  # type: ignore[misc]
        for (weight, bias), activation in zip(self.layers, activations, strict=True):
            if members is not None:
                weight, bias = weight[members], bias[members]
            x = th.baddbmm(bias, x if x.ndim == 3 else x.expand(weight.shape[0], -1, -1), weight)
            if activation is None:
                break
            if self.layer_norm:
                x = th.layer_norm(x, [int(weight.shape[-1])])  # ONNX needs the width as a constant
            # Other activations, such as PReLU, may expect (batch, width).
            x = activation(x) if type(activation) in (nn.ReLU, nn.Tanh) else activation(x.flatten(0, 1)).view_as(x)
        return x
