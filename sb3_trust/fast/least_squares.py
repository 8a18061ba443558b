"""Fit equally shaped MLPs by least squares as one stack, with the backward pass and Adam written out.

This is an accelerator for the squared error alone: a minibatch of a small network costs less to compute than autograd
spends on bookkeeping. The weights and Adam's moments are copied in at the start and written back at the end, so that
the modules and optimizers hold what the plain route would leave, and hold nothing new if the fit fails.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch as th
from torch import nn

from sb3_trust.fast.numpy_mlp import ACTIVATIONS
from sb3_trust.fast.optimizers import is_stock_adam
from sb3_trust.fast.stock import Layer
from sb3_trust.ops.coordinates import Frame

Network = tuple[list[Layer], th.optim.Optimizer]

_MOMENTS = ("exp_avg", "exp_avg_sq")
#: Each multiplies a gradient by an activation's slope, given the activation's output.
_SLOPES: dict[type[nn.Module], Callable[..., object]] = {
    nn.Tanh: th.ops.aten.tanh_backward.grad_input,
    nn.ReLU: partial(th.ops.aten.threshold_backward.grad_input, threshold=0),
}


@dataclass(frozen=True)
class _Plan:
    """The operations of one minibatch size, bound once to the memory that they read and write."""

    inputs: np.ndarray
    forward: list[Callable[[], object]]
    #: (n_networks, n_rows): what ``forward`` leaves, and the loss's gradient in it, where ``backward`` starts.
    values: np.ndarray
    signal: np.ndarray
    backward: list[Callable[[], object]]


def _parameters(layers: list[Layer]) -> list[nn.Parameter]:
    return [parameter for layer in layers for parameter in layer.linear.parameters()]


def _adam_settings(optimizer: th.optim.Optimizer, parameter: th.Tensor) -> tuple[float, ...]:
    group = optimizer.param_groups[0]
    return float(optimizer.state.get(parameter, {}).get("step", 0)), group["lr"], *group["betas"], group["eps"]


class StackedFit:
    """Least squares for networks with one output each.

    :param frames: the coordinates in which first and last layers are trained
    """

    @staticmethod
    def can_stack(networks: Sequence[Network]) -> bool:
        if not all(is_stock_adam(optimizer) for _, optimizer in networks):
            return False
        for layers, optimizer in networks:
            if not set(map(id, _parameters(layers))) <= set(map(id, optimizer.param_groups[0]["params"])):
                return False
        shapes = {tuple((layer.linear.weight.shape, layer.activation) for layer in layers) for layers, _ in networks}
        settings = {_adam_settings(optimizer, p) for layers, optimizer in networks for p in _parameters(layers)}
        return len(shapes) == len(settings) == 1

    def __init__(self, networks: Sequence[Network], frames: Sequence[Frame]) -> None:
        layers, optimizer = networks[0]
        given = {id(frame.weight): frame for frame in frames}
        linears = [[layer.linear for layer in layers] for layers, _ in networks]
        self._frames = [
            [given.get(id(each.weight)) or Frame(each.weight, each.bias, 1.0, None, None) for each in chain]
            for chain in linears
        ]
        starts = {
            id(tensor): start
            for chain in self._frames
            for frame in chain
            for tensor, start in zip(frame[:2], frame.standardized(), strict=True)
        }
        self._activations = [layer.activation for layer in layers]
        self._step, self._rate, *self._betas, self._eps = _adam_settings(optimizer, layers[0].linear.weight)
        columns = list(zip(*(_parameters(layers) for layers, _ in networks), strict=True))
        optimizers = [optimizer for _, optimizer in networks]
        # Each flat tensor holds all networks' first weight, then their first bias, and so on.
        self._slots = [slot for column in columns for slot in zip(column, optimizers, strict=True)]
        self._weights = th.cat([starts[id(parameter)].flatten() for parameter, _ in self._slots])
        self._start = self._weights.clone()
        self._moments = [
            th.cat([owner.state.get(p, {}).get(name, th.zeros_like(p)).flatten() for p, owner in self._slots])
            for name in _MOMENTS
        ]
        self._gradient = th.zeros_like(self._weights)

        def stacks(flat: th.Tensor) -> list[np.ndarray]:
            """Weights as (n_networks, n_outputs, n_inputs), and biases as (n_networks, 1, n_outputs)."""
            pieces = flat.split([len(column) * column[0].numel() for column in columns])
            return [piece.view(len(c), -1, c[0].shape[-1]).numpy() for piece, c in zip(pieces, columns, strict=True)]

        weights, gradients = stacks(self._weights), stacks(self._gradient)
        self._layers = list(zip(weights[::2], weights[1::2], gradients[::2], gradients[1::2], strict=True))

    def fit(self, features: th.Tensor, goals: th.Tensor, orders: Sequence[th.Tensor], batch_size: int) -> th.Tensor:
        """Take an Adam step for each minibatch, and return each network's sum of squared errors in its unit.

        If any of those is not finite, nothing has moved.

        :param features: (n_samples, n_inputs)
        :param goals: (n_networks, n_samples)
        :param orders: a permutation of the samples for each epoch
        """
        squared_errors = th.zeros(len(goals))
        plans: dict[int, _Plan] = {}
        features = th.stack([chain[0].standardize_inputs(features) for chain in self._frames])
        goals = goals / th.tensor([[chain[-1].unit or 1.0] for chain in self._frames])
        with th.inference_mode(), np.errstate(all="ignore"):
            for order in orders:
                inputs, targets = features.index_select(1, order).numpy(), goals[:, order].numpy()
                for start in range(0, len(order), batch_size):
                    x, y = inputs[:, start : start + batch_size], targets[:, start : start + batch_size]
                    size = y.shape[1]
                    plan = plans.get(size) or plans.setdefault(size, self._plan(*x.shape[1:]))
                    plan.inputs[:] = x
                    for operation in plan.forward:
                        operation()
                    np.subtract(plan.values, y, out=y)  # the targets become the errors
                    np.multiply(y, 2 / size, out=plan.signal)
                    for operation in plan.backward:
                        operation()
                    self._adam()
                squared_errors += th.as_tensor(targets).square().sum(dim=1)
        if not all(result.isfinite().all() for result in (squared_errors, self._weights, *self._moments)):
            return squared_errors.fill_(th.nan)
        if orders:
            self._write_back()
        return squared_errors

    def _plan(self, n_rows: int, n_inputs: int) -> _Plan:
        x = inputs = np.empty((len(self._layers[0][0]), n_rows, n_inputs), np.float32)
        ones = np.ones((1, n_rows), np.float32)
        forward: list[Callable[[], object]] = []
        backward: list[Callable[[], object]] = []
        below = None
        for (weight, bias, weight_gradient, bias_gradient), activation in zip(
            self._layers, self._activations, strict=True
        ):
            y, signal = np.empty((2, len(weight), n_rows, weight.shape[1]), np.float32)
            forward += [partial(np.matmul, x, weight.swapaxes(1, 2), y), partial(np.add, y, bias, y)]
            steps: list[Callable[[], object]] = []
            if activation is not None:
                forward.append(partial(ACTIVATIONS[activation], y, y))
                at_output, output = th.from_numpy(signal), th.from_numpy(y)
                steps.append(partial(_SLOPES[activation], at_output, output, grad_input=at_output))
            steps.append(partial(np.matmul, signal.swapaxes(1, 2), x, weight_gradient))
            steps.append(partial(np.matmul, ones, signal, bias_gradient))
            if below is not None:
                steps.append(partial(np.multiply if weight.shape[1] == 1 else np.matmul, signal, weight, below))
            backward, x, below = steps + backward, y, signal
        return _Plan(inputs, forward, x[..., 0], signal[..., 0], backward)

    def _adam(self) -> None:
        (first, second), (beta1, beta2), gradient = self._moments, self._betas, self._gradient
        self._step += 1
        first.lerp_(gradient, 1 - beta1)
        second.lerp_(gradient.mul_(gradient), 1 - beta2)
        correction = math.sqrt(1 - beta2**self._step)
        denominator = np.sqrt(second.numpy(), out=gradient.numpy())
        denominator += self._eps * correction
        self._weights.addcdiv_(first, gradient, value=-self._rate * correction / (1 - beta1**self._step))

    @th.no_grad()
    def _write_back(self) -> None:
        sizes = [parameter.numel() for parameter, _ in self._slots]
        pieces = [flat.split(sizes) for flat in (self._weights - self._start, *self._moments)]
        changes = {}
        for (parameter, optimizer), change, *moments in zip(self._slots, *pieces, strict=True):
            changes[id(parameter)] = change.view_as(parameter)
            optimizer.state[parameter] = {
                "step": th.tensor(self._step),
                **{name: moment.view_as(parameter).clone() for name, moment in zip(_MOMENTS, moments, strict=True)},
            }
        for frame in (frame for chain in self._frames for frame in chain):
            frame.move_(changes[id(frame.weight)], changes[id(frame.bias)])
