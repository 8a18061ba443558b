"""Members that each learn from their own resample of the episodes, so that they differ where the logs are thin."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch as th

from sb3_trust.fast import Network, StackedMlp
from sb3_trust.units.descent import Descent

#: Each member's mean loss, from the (n_members, batch, n_outputs) outputs at the (n_members, batch) rows.
Loss = Callable[[th.Tensor, np.ndarray], th.Tensor]

_BATCH_SIZE = 128
_LEARNING_RATE = 1e-2
_N_CHECKS, _PATIENCE, _CHECKED_ROWS = 10, 3, 4096


@dataclass(frozen=True)
class Resamples:
    """A bootstrap over episodes. Each member is checked on the episodes that it did not draw."""

    #: (n_members, n_episodes): how often each member drew each episode
    counts: np.ndarray
    lengths: np.ndarray
    #: (n_steps,): the steps that may be used at all
    usable: np.ndarray
    rng: np.random.Generator

    @classmethod
    def draw(cls, n_members: int, lengths: np.ndarray, is_whole: np.ndarray, rng: np.random.Generator) -> "Resamples":
        chances = np.ones((n_members, len(lengths)))
        # Even of very few episodes, each member must miss a whole one.
        chances[np.arange(n_members), np.resize(rng.permutation(np.flatnonzero(is_whole)), n_members)] = 0
        counts = rng.multinomial(len(lengths), chances / chances.sum(axis=1, keepdims=True))
        return cls(counts, lengths, np.ones(lengths.sum(), bool), rng)

    def where(self, usable: np.ndarray) -> "Resamples":
        return replace(self, usable=usable)

    def first(self, n_members: int) -> "Resamples":
        return replace(self, counts=self.counts[:n_members])

    def training_rows(self, n_rows: int) -> np.ndarray:
        """(n_members, n_rows), in random order."""
        return self._rows(self.counts, n_rows)

    def held_out_rows(self, n_rows: int) -> np.ndarray:
        return self._rows(self.counts == 0, n_rows)

    def _rows(self, counts: np.ndarray, n_rows: int) -> np.ndarray:
        steps = np.arange(len(self.usable))
        pools = (steps.repeat(drawn.repeat(self.lengths) * self.usable) for drawn in counts)
        return np.stack([np.resize(self.rng.permutation(pool), n_rows) for pool in pools])


def _least_squares(design: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.linalg.lstsq(design, targets, rcond=1e-4)[0]


@dataclass(frozen=True)
class Linear:
    """Each member's linear law."""

    #: (n_members, n_inputs + 1, n_outputs), with the offsets last
    weights: np.ndarray

    @classmethod
    def fit(
        cls, inputs: np.ndarray, targets: np.ndarray, samples: np.ndarray, solve: Callable = _least_squares
    ) -> "Linear":
        """:param samples: (n_members, n_rows): the rows that each member fits"""
        laws = [solve(np.column_stack([inputs[rows], np.ones(len(rows))]), targets[rows]) for rows in samples]
        return cls(np.array(laws, np.float32))

    def __call__(self, x: np.ndarray, members: slice = slice(None)) -> np.ndarray:
        return x @ self.weights[members, :-1] + self.weights[members, -1:]


@dataclass(frozen=True)
class Ensemble:
    """A ReLU network for each member, with the weights and biases of a ``StackedMlp``."""

    weights: list[np.ndarray]
    biases: list[np.ndarray]

    def __call__(self, x: np.ndarray, members: slice = slice(None)) -> np.ndarray:
        """Map (n_members, batch, n_inputs) to (n_members, batch, n_outputs)."""
        for index, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = (np.maximum(x, np.zeros_like(x)) if index else x) @ weight[members]
            x += bias[members]
        return x

    @classmethod
    def fit(
        cls,
        inputs: np.ndarray,
        sizes: Sequence[int],
        start: np.ndarray,
        loss: Loss,
        resamples: Resamples,
        effort: float,
    ) -> "Ensemble":
        """Train with Adam, and keep the members as they were when together they did best on held-out episodes.

        :param sizes: of the hidden layers
        :param start: (n_outputs,): what the untrained networks give
        :param effort: the number of gradient steps, over the square root of the number of rows
        """
        n_members, n_rows = len(resamples.counts), len(inputs)
        stack = StackedMlp(n_members, [inputs.shape[1], *sizes, len(start)])
        stack.zero_outputs()
        stack.biases[-1].data += th.as_tensor(start, dtype=th.float32)
        network, weights = Network(stack), [weight.detach() for weight in stack.parameters()]
        optimizer = th.optim.Adam(stack.parameters())
        descend = Descent(optimizer, [], fast_path=True)
        n_steps = math.ceil(effort * math.sqrt(n_rows) / _N_CHECKS)
        held_out = resamples.held_out_rows(min(max(_CHECKED_ROWS, n_rows // 20), n_rows))
        # The mean of the weights since the last check is free of most of the gradients' noise.
        means, best = ([weight.clone() for weight in weights] for _ in range(2))
        losses = [loss(th.from_numpy(cls._of(best)(inputs[held_out])), held_out).sum().item()]
        for check in range(_N_CHECKS):
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - check / _N_CHECKS)
            for step, rows in enumerate(np.split(resamples.training_rows(n_steps * _BATCH_SIZE), n_steps, axis=1)):
                outputs = th.from_numpy(network(inputs[rows])).requires_grad_()
                network.backward(th.autograd.grad(loss(outputs, rows).sum(), outputs)[0].numpy())
                descend.step("simulator's loss")
                for mean, weight in zip(means, weights, strict=True):
                    mean.lerp_(weight, 1 / (step + 1))
            losses.append(loss(th.from_numpy(cls._of(means)(inputs[held_out])), held_out).sum().item())
            if losses[-1] == min(losses):
                best = [mean.clone() for mean in means]
            elif min(losses[-_PATIENCE:]) > min(losses):
                break
        return cls._of(best)

    @classmethod
    def _of(cls, parameters: list[th.Tensor]) -> "Ensemble":
        arrays = [parameter.numpy() for parameter in parameters]
        return cls(arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :])
