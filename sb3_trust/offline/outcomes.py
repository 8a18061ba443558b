"""What a step brings on average: its reward, each of its costs, and the chance that it ends the episode."""

from dataclasses import dataclass

import numpy as np
import torch as th
from torch.nn.functional import softplus

from sb3_trust.offline.ensemble import Ensemble, Linear, Resamples

_LINEAR_ROWS = 200_000
#: The prior's precision for each slope of a rare event's rate. Without one, a few events would give infinite slopes.
_PRIOR = 0.5
_AT_FLOOR = 0.02
#: The share of a cost's variance that a curve may leave unexplained, and the parts into which its range is cut.
_CURVE_ERROR, _BINS = 0.03, 4000


@dataclass(frozen=True)
class Outcome:
    """The mean of one number, given a step's inputs. It follows a linear law, and a network adds what that misses.

    From a few breakdowns a network alone learns only their overall rate, and so would call any policy as safe as the
    logs. The linear law sees that they came with high wear.
    """

    offset: float
    unit: float = 0.0
    #: For a number that mostly stays at ``offset``, as a cost stays at 0: how many times it did not. Otherwise 0.
    n_events: float = 0.0
    #: ``None`` if the number never changes.
    linear: Linear | None = None
    network: Ensemble | None = None

    @classmethod
    def fit(
        cls, inputs: np.ndarray, values: np.ndarray, resamples: Resamples, effort: float, is_cost: bool = False
    ) -> "Outcome":
        """:param values: (n_steps,), with NaN where there is none"""
        resamples, known = resamples.where(~np.isnan(values)), values[~np.isnan(values)].astype(np.float64)
        offset = float(np.quantile(known, 0.5, method="lower")) if len(known) else 0.0
        # A cost that is paid at most steps still has a floor, below which no simulated step may go.
        if is_cost and np.mean(known == known.min()) > _AT_FLOOR:
            offset = float(known.min())
        events = known[known != offset] - offset
        if not len(events):
            return cls(offset)
        is_sparse = offset in (known.min(), known.max())
        unit = float(events.mean() if is_sparse else known.std())
        targets = ((values - offset) / unit).astype(np.float32)[:, None]
        samples = resamples.training_rows(min(len(known), _LINEAR_ROWS))
        linear = (
            Linear.fit(inputs, targets, samples, _poisson_regression)
            if is_sparse
            else Linear.fit(inputs, targets, samples)
        )

        def loss(outputs: th.Tensor, rows: np.ndarray) -> th.Tensor:
            outputs, wanted = outputs + th.from_numpy(linear(inputs[rows])), th.from_numpy(targets[rows])
            if not is_sparse:
                return (outputs - wanted).square().mean((1, 2))
            # Poisson's deviance is least at the mean too, and weighs an error in a rare event by its relative size.
            means = softplus(outputs) + 1e-9
            return (means - wanted * means.log()).mean((1, 2))

        n_events = float(events.sum() ** 2 / np.square(events).sum()) if is_sparse else 0.0
        return cls(offset, unit, n_events, linear, Ensemble.fit(inputs, (32, 32), np.zeros(1), loss, resamples, effort))

    def __call__(self, inputs: np.ndarray, members: slice) -> np.ndarray:
        """Map (n_members, batch, n_inputs) to (n_members, batch)."""
        if self.linear is None or self.network is None:
            return np.full(inputs.shape[:-1], self.offset, np.float32)
        outputs = (self.linear(inputs, members) + self.network(inputs, members))[..., 0]
        return self.offset + self.unit * (np.logaddexp(outputs, 0) if self.n_events else outputs)


@dataclass(frozen=True)
class Curve:
    """A cost that one column of the step fixes, as a temperature fixes the discomfort.

    A network would round off the edge at which such a cost begins, and that is just where a policy wants to be.
    """

    #: Among the observation, the action and the next observation, side by side.
    column: int
    #: (2, n_knots): the column's values in rising order, and the cost at each
    knots: np.ndarray

    @classmethod
    def find(cls, steps: np.ndarray, costs: np.ndarray) -> "Curve | None":
        least, best = _CURVE_ERROR * costs.var(), None
        for column, values in enumerate(steps.T):
            order = np.argsort(values, kind="stable")
            x, y = values[order], costs[order]
            # Every other point is foretold from its neighbours.
            misses = [np.interp(x[odd::2], x[1 - odd :: 2], y[1 - odd :: 2]) - y[odd::2] for odd in (0, 1)]
            if (error := np.square(np.concatenate(misses)).mean()) < least:
                least, best = error, cls(column, _knots(x, y))
        return best

    def __call__(self, steps: np.ndarray) -> np.ndarray:
        return np.interp(steps[:, self.column], *self.knots)


def _knots(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The mean of ``y`` in each bin. A cost that still rises at an end of the logs goes on rising."""
    bins = np.unique(np.rint((x - x[0]) / (x[-1] - x[0]) * _BINS), return_inverse=True)[1]
    x, y = (np.bincount(bins, each) / np.bincount(bins) for each in (x, y))
    inner = min(2, len(x) - 1)
    below, above = (
        (x[end] + _BINS * (x[end] - x[near]), y[end] + _BINS * max(y[end] - y[near], 0))
        for end, near in [(0, inner), (-1, -1 - inner)]
    )
    return np.column_stack([below, [x, y], above])


def _poisson_regression(design: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The weights w for which softplus(design · w) is the targets' likeliest rate, by Fisher scoring."""
    counts, weights = targets[:, 0], np.zeros(design.shape[1])
    prior = np.append(np.full(len(weights) - 1, _PRIOR), 1e-3)
    weights[-1] = np.log(np.expm1(counts.mean() + 0.1 / len(counts)))
    for _ in range(25):
        scores = design @ weights
        means, slopes = np.logaddexp(scores, 0) + 1e-12, np.exp(-np.logaddexp(-scores, 0))
        gradient = design.T @ (slopes * (counts / means - 1)) - prior * weights
        step = np.linalg.solve((design.T * (slopes**2 / means)) @ design + np.diag(prior), gradient)
        weights += step / max(np.abs(step).max(), 1)
        if gradient @ step < 0.01:
            break
    return weights[:, None]
