"""One gradient step on a torch loss: in standardised coordinates, checked, clipped and, where possible, fused."""

import math
from collections.abc import Sequence
from typing import Any

import torch as th

from sb3_trust._guards import require_finite
from sb3_trust.fast.optimizers import FusedAdam, standing_in
from sb3_trust.ops.coordinates import Frame


class Descent:
    """Steps one optimizer. Make a new one for each ``train()``, since a callback may change anything in between.

    :param frames: the coordinates of the layers that ``auto_scale`` trains in other units than their own
    :param max_norm: the gradient's norm is clipped to this, after each entry has been clipped to ``max_value``
    :param only: move just these of the optimizer's weights
    """

    def __init__(
        self,
        optimizer: th.optim.Optimizer,
        frames: Sequence[Frame] = (),
        fast_path: bool = True,
        max_norm: float | None = None,
        max_value: float | None = None,
        only: Sequence[th.Tensor] | None = None,
    ) -> None:
        self._optimizer, self._fast_path, self._max_norm, self._max_value = optimizer, fast_path, max_norm, max_value
        self._held = [weight for group in optimizer.param_groups for weight in group["params"]]
        wanted = set(map(id, self._held if only is None else only))
        #: What ``backward`` differentiates with respect to.
        self.weights = [weight for weight in self._held if weight.requires_grad and id(weight) in wanted]
        self._ids = set(map(id, self.weights))
        self._frames = [frame for frame in frames if id(frame.weight) in self._ids]
        self._adam: FusedAdam | None = None

    def __call__(self, loss: th.Tensor, name: str = "loss") -> float:
        """Take a step down the loss, and return its value.

        :param name: what an error calls the loss
        """
        value = loss.item()
        if not math.isfinite(value):
            require_finite(name, value)
        self.backward(loss)
        self.step(name)
        return value

    def along_gradients(self, loss: float, name: str) -> float:
        """The same for a loss whose gradient an accelerator has put in the weights' ``grad``, in raw units."""
        if not math.isfinite(loss):
            require_finite(name, loss)
        self.adopt_gradients()
        self.step(name)
        return loss

    def backward(self, loss: th.Tensor, retain_graph: bool = False) -> None:
        """Replace the weights' ``grad`` by the loss's gradient in standardised coordinates."""
        for weight in self._held:
            weight.grad = None
        if self.weights and loss.requires_grad:
            loss.backward(inputs=self.weights, retain_graph=retain_graph)
        self.adopt_gradients()

    def adopt_gradients(self) -> None:
        """Take the weights' ``grad``, which has just been set in raw units, into standardised coordinates."""
        for weight in self._held:
            if id(weight) not in self._ids:
                weight.grad = None
        for frame in self._frames:
            if (gradient := frame.weight.grad) is not None:
                frame.pull_(gradient, frame.bias.grad if id(frame.bias) in self._ids else None)

    @th.no_grad()
    def step(self, name: str = "loss") -> None:
        """Check and clip the weights' ``grad``, and step along it."""
        weights = [weight for weight in self.weights if weight.grad is not None]
        gradients: list[Any] = [weight.grad for weight in weights]
        if not weights:
            return
        self._clip(gradients, name)
        frames = [frame for frame in self._frames if frame.weight.grad is not None]
        if self._adam is None or [*map(id, self._adam.weights)] != [*map(id, weights)]:
            self._adam = FusedAdam.of(self._optimizer, weights)
        if self._adam is None or not all(map(th.Tensor.is_contiguous, gradients)):
            changes = self._any_step(frames)
        else:
            # Adam's step does not depend on the weights, so it can be taken from 0.
            changes = {id(each): th.zeros_like(each) for frame in frames for each in (frame.weight, frame.bias)}
            self._adam.step(gradients, changes, by_kernel=self._fast_path)
        for frame in frames:
            frame.move_(changes[id(frame.weight)], changes[id(frame.bias)])

    def _clip(self, gradients: list[th.Tensor], name: str) -> None:
        norm = _norm(gradients)
        if not math.isfinite(norm):
            require_finite(f"gradient of the {name}", norm)
        if self._max_value is not None:
            norm = _norm([gradient.clamp_(-self._max_value, self._max_value) for gradient in gradients])
        if self._max_norm is not None and norm > self._max_norm:
            for gradient in gradients:
                gradient.mul_(self._max_norm / (norm + 1e-6))

    def _any_step(self, frames: Sequence[Frame]) -> dict[int, th.Tensor]:
        """Let any optimizer step on the standardised weights, and return the changes that it made to them."""
        tensors = [each for frame in frames for each in (frame.weight, frame.bias)]
        starts = dict(zip(map(id, tensors), (each for frame in frames for each in frame.standardized()), strict=True))
        with standing_in(tensors, {key: start.clone() for key, start in starts.items()}):
            self._optimizer.step()
            return {id(tensor): tensor.data - starts[id(tensor)] for tensor in tensors}


def _norm(gradients: list[th.Tensor]) -> float:
    return th.linalg.vector_norm(th.cat([*map(th.ravel, gradients)])).item()
