"""Train equally shaped MLPs as one stack, with the backward pass and Adam written out.

A minibatch of a small network costs less to compute than autograd and ``torch.optim`` spend on bookkeeping. The weights
and Adam's moments are copied in at the start and written back at the end, so that the modules and optimizers hold what
the plain route would leave, and hold nothing new if the fit fails.
"""

import math
from collections.abc import Sequence

import torch as th
from torch import nn

from sb3_trust.common.guards import require_finite
from sb3_trust.common.mlp import Layer
from sb3_trust.common.optimizers import is_stock_adam

Network = tuple[list[Layer], th.optim.Optimizer]

_MOMENTS = ("exp_avg", "exp_avg_sq")
_MINUS_ONE = th.tensor(-1.0, device="cpu")


def _parameters(layers: list[Layer]) -> list[nn.Parameter]:
    return [parameter for layer in layers for parameter in layer.linear.parameters()]


def _adam_settings(optimizer: th.optim.Optimizer, parameter: nn.Parameter) -> tuple[float, ...]:
    group = optimizer.param_groups[0]
    return float(optimizer.state.get(parameter, {}).get("step", 0)), group["lr"], *group["betas"], group["eps"]


class StackedFit:
    """Least squares for networks with one output each."""

    @staticmethod
    def can_stack(networks: Sequence[Network]) -> bool:
        if not all(is_stock_adam(optimizer) for _, optimizer in networks):
            return False
        shapes = {tuple((layer.linear.weight.shape, layer.activation) for layer in layers) for layers, _ in networks}
        settings = {_adam_settings(optimizer, p) for layers, optimizer in networks for p in _parameters(layers)}
        return len(shapes) == len(settings) == 1

    def __init__(self, networks: Sequence[Network]) -> None:
        layers, optimizer = networks[0]
        self._activations = [layer.activation for layer in layers]
        self._step, self._rate, *self._betas, self._eps = _adam_settings(optimizer, layers[0].linear.weight)
        columns = list(zip(*(_parameters(layers) for layers, _ in networks), strict=True))
        optimizers = [optimizer for _, optimizer in networks]
        # Each flat tensor holds all networks' first weight, then their first bias, and so on.
        self._slots = [slot for column in columns for slot in zip(column, optimizers, strict=True)]
        self._weights = th.cat([parameter.detach().flatten() for parameter, _ in self._slots])
        self._moments = [
            th.cat([owner.state.get(p, {}).get(name, th.zeros_like(p)).flatten() for p, owner in self._slots])
            for name in _MOMENTS
        ]
        self._gradient, self._scratch = th.zeros_like(self._weights), th.zeros_like(self._weights)

        def stacks(flat: th.Tensor) -> list[th.Tensor]:
            """Weights as (n_networks, n_outputs, n_inputs), and biases as (n_networks, 1, n_outputs)."""
            pieces = flat.split([len(column) * column[0].numel() for column in columns])
            return [piece.view(len(c), -1, c[0].shape[-1]) for piece, c in zip(pieces, columns, strict=True)]

        weights, gradients = stacks(self._weights), stacks(self._gradient)
        self._forward = list(zip([w.mT for w in weights[::2]], weights[1::2], self._activations, strict=True))
        self._backward = list(zip(weights[::2], gradients[::2], gradients[1::2], self._activations, strict=True))[::-1]

    def fit(self, features: th.Tensor, goals: th.Tensor, orders: Sequence[th.Tensor], batch_size: int) -> th.Tensor:
        """Take an Adam step for each minibatch, and return each network's sum of squared errors.

        :param features: (n_samples, n_inputs)
        :param goals: (n_networks, n_samples)
        :param orders: a permutation of the samples for each epoch
        """
        squared_errors = th.zeros(len(goals))
        with th.inference_mode():
            for order in orders:
                inputs = features[order].expand(len(goals), -1, -1).split(batch_size, dim=1)
                targets = goals[:, order, None].split(batch_size, dim=1)
                errors = [self._descend(x, y) for x, y in zip(inputs, targets, strict=True)]
                squared_errors += th.cat(errors, dim=1).square().sum(dim=(1, 2))
        for result in (squared_errors, self._weights, *self._moments):
            require_finite("value loss", result)
        if orders:
            self._write_back()
        return squared_errors

    def _descend(self, x: th.Tensor, goals: th.Tensor) -> th.Tensor:
        outputs = [x]
        for weight, bias, activation in self._forward:
            if activation is nn.Tanh:
                # tanh(z) = 2 sigmoid(2 z) − 1, which torch computes three times as fast.
                x = th.baddbmm(bias, x, weight, beta=2, alpha=2).sigmoid_()
                th.add(_MINUS_ONE, x, alpha=2, out=x)
            else:
                x = th.baddbmm(bias, x, weight)
                x = x.relu_() if activation is nn.ReLU else x
            outputs.append(x)
        errors = x - goals
        signal = errors * (2 / errors.shape[1])
        for weight, weight_gradient, bias_gradient, activation in self._backward:
            output = outputs.pop()
            if activation is nn.Tanh:
                signal = th.ops.aten.tanh_backward.default(signal, output)
            elif activation is nn.ReLU:
                signal = th.ops.aten.threshold_backward.default(signal, output, 0)
            th.bmm(signal.mT, outputs[-1], out=weight_gradient)
            th.sum(signal, dim=1, keepdim=True, out=bias_gradient)
            if len(outputs) > 1:
                signal = signal * weight if weight.shape[1] == 1 else th.bmm(signal, weight)
        self._adam()
        return errors

    def _adam(self) -> None:
        (first, second), (beta1, beta2), gradient = self._moments, self._betas, self._gradient
        self._step += 1
        first.lerp_(gradient, 1 - beta1)
        second.lerp_(gradient.square_(), 1 - beta2)
        correction = math.sqrt(1 - beta2**self._step)
        denominator = th.sqrt(second, out=self._scratch).add_(self._eps * correction)
        self._weights.addcdiv_(first, denominator, value=-self._rate * correction / (1 - beta1**self._step))

    def _write_back(self) -> None:
        sizes = [parameter.numel() for parameter, _ in self._slots]
        pieces = [flat.split(sizes) for flat in (self._weights, *self._moments)]
        for (parameter, optimizer), weight, *moments in zip(self._slots, *pieces, strict=True):
            parameter.detach().copy_(weight.view_as(parameter))
            optimizer.state[parameter] = {
                "step": th.tensor(self._step),
                **{name: moment.view_as(parameter).clone() for name, moment in zip(_MOMENTS, moments, strict=True)},
            }
