"""The distribution of the next observation.

A column follows the simplest law that the logs allow: a table on another column, as a tariff follows the hour; a linear
law with no error, as an order moves up a queue; or a linear law plus a mixture of logistic distributions, whose
weights, means and widths a network gives. The mixture is fitted to intervals, so it also learns a stock that stops at 0
and a counter that moves in whole steps.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch as th
from torch.nn.functional import logsigmoid

from sb3_trust.offline.columns import column_bounds, spread
from sb3_trust.offline.ensemble import Ensemble, Linear, Resamples
from sb3_trust.offline.logs import Logs

_N_COMPONENTS = 3
#: A column has levels, and takes no value between them, if it repeats each of its values this often on average.
_REPEATS = 20
#: The finest detail that is fitted, as a share of the linear law's error.
_RESOLUTION = 0.01
_LINEAR_ROWS = 50_000


def _nearest(levels: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.searchsorted((levels[1:] + levels[:-1]) / 2, values)


@dataclass(frozen=True)
class Table:
    """A column whose next value is a function of one column's present value."""

    column: int
    source: int
    keys: np.ndarray
    values: np.ndarray

    @classmethod
    def find(cls, obs: np.ndarray, next_obs: np.ndarray) -> list["Table"]:
        tables: dict[int, Table] = {}
        for source, present in enumerate(obs.T):
            keys, first, inverse = np.unique(present, return_index=True, return_inverse=True)
            if len(keys) * _REPEATS <= len(obs):
                for column in np.flatnonzero((next_obs[first][inverse] == next_obs).all(axis=0)).tolist():
                    tables.setdefault(column, cls(column, source, keys, next_obs[first, column]))
        return list(tables.values())


@dataclass(frozen=True)
class Range:
    """The values that a column can take: its levels if it has any, and otherwise all from ``low`` to ``high``."""

    levels: np.ndarray
    low: float
    high: float

    @classmethod
    def of(cls, values: np.ndarray, bounds: np.ndarray) -> "Range":
        levels, counts = np.unique(values, return_counts=True)
        if len(levels) * _REPEATS <= len(values):
            return cls(levels, float(levels[0]), float(levels[-1]))
        # Values pile up at a wall. The mere end of what was logged is none: clipping there would hide the way out.
        low = levels[0] if counts[0] >= _REPEATS else min(bounds[0], levels[0])
        high = levels[-1] if counts[-1] >= _REPEATS else max(bounds[1], levels[-1])
        return cls(levels[:0], float(low), float(high))

    def snap(self, values: np.ndarray) -> np.ndarray:
        return self.levels[_nearest(self.levels, values)] if len(self.levels) else values.clip(self.low, self.high)

    def interval(self, values: np.ndarray, unit: float) -> np.ndarray:
        """(2, n): how far below and above each value, in units, lie the numbers that ``snap`` would turn into it."""
        reach = np.full((2, len(values)), _RESOLUTION, np.float32)
        if len(self.levels) > 1:
            gaps, index = np.pad(np.diff(self.levels) / (2 * unit), 1), _nearest(self.levels, values)
            reach = np.maximum(reach, [gaps[index], gaps[index + 1]])
        return np.where([values <= self.low, values >= self.high], np.float32(1e3), reach)


@dataclass(frozen=True)
class Dynamics:
    tables: list[Table]
    ranges: list[Range]
    #: Of each column's change.
    linear: Linear
    #: The columns that need the mixture, and the size of the linear law's error in each.
    noisy: np.ndarray
    units: np.ndarray
    #: (2, n_columns): the least and the greatest logged error of the linear law
    extremes: np.ndarray
    mixture: Ensemble
    #: Turns independent normal numbers into ones that vary together as the noisy columns' errors do.
    coupling: np.ndarray

    @classmethod
    def fit(cls, logs: Logs, inputs: np.ndarray, resamples: Resamples, effort: float) -> "Dynamics":
        """Fit the steps after which an episode went on."""
        usable = logs.has_next & ~logs.ends
        resamples, change = resamples.where(usable), logs.next_obs - logs.obs
        tables = Table.find(logs.obs[usable], logs.next_obs[usable])
        bounds = column_bounds(logs.observation_space).T
        ranges = [Range.of(*column) for column in zip(logs.next_obs[usable].T, bounds, strict=True)]

        samples = resamples.training_rows(min(usable.sum(), _LINEAR_ROWS))
        linear = Linear.fit(inputs, change, samples)
        errors = (change - Linear(linear.weights.mean(axis=0, keepdims=True))(inputs)[0])[usable]
        is_noisy = errors.std(axis=0) > 1e-4 * spread(logs.obs)
        is_noisy[[table.column for table in tables]] = False
        noisy, units = np.flatnonzero(is_noisy), errors.std(axis=0)[is_noisy]
        extremes = np.array([errors.min(axis=0), errors.max(axis=0)])

        reach = np.zeros((2, len(inputs), len(noisy)), np.float32)
        for index, column in enumerate(noisy):
            reach[..., index] = ranges[column].interval(logs.next_obs[:, column], units[index])
        targets, laws = change[:, noisy] / units, Linear(linear.weights[..., noisy] / units)

        def loss(outputs: th.Tensor, rows: np.ndarray) -> th.Tensor:
            errors = th.from_numpy(targets[rows] - laws(inputs[rows]))
            return -interval_log_prob(outputs, errors, *th.from_numpy(reach[:, rows])).sum(-1).mean(-1)

        start = np.repeat([[0, 0, 0], [-0.5, 0, 0.5], [-0.7, -1.5, -0.7]], len(noisy))
        mixture = Ensemble.fit(inputs, (64, 64), start, loss, resamples, effort if len(noisy) else 1e-9)
        dynamics = cls(tables, ranges, linear, noisy, units, extremes, mixture, np.eye(len(noisy), dtype=np.float32))
        rows = resamples.held_out_rows(1024)
        return dynamics._coupled(inputs[rows], change[rows])

    def _coupled(self, inputs: np.ndarray, change: np.ndarray) -> "Dynamics":
        if len(self.noisy) < 2:
            return self
        logits, means, log_widths = self._components(inputs, slice(None))
        errors = (change - self.linear(inputs))[..., self.noisy] / self.units
        shares = th.from_numpy(logits).softmax(-2).numpy()
        scores = (shares * np.tanh((errors[..., None, :] - means) / np.exp(log_widths) / 2)).sum(-2)
        scores = scores.reshape(-1, len(self.noisy))
        covariance = np.cov(scores.T) + 1e-4 * np.eye(len(self.noisy))
        root = np.linalg.cholesky(covariance)
        return replace(self, coupling=(root / np.linalg.norm(root, axis=1, keepdims=True)).T.astype(np.float32))

    def _components(self, inputs: np.ndarray, members: slice) -> np.ndarray:
        outputs = self.mixture(inputs, members).reshape(*inputs.shape[:-1], 3, _N_COMPONENTS, len(self.noisy))
        return np.moveaxis(outputs, -3, 0)

    def sample(self, obs: np.ndarray, inputs: np.ndarray, members: slice, rng: np.random.Generator) -> np.ndarray:
        """The next observations. Arrays are (n_members, batch, ...)."""
        logits, means, log_widths = self._components(inputs, members)
        normal = rng.standard_normal((2, *obs.shape[:-1], 1, len(self.noisy)), np.float32) @ self.coupling
        logistic = th.special.ndtr(th.from_numpy(normal)).logit(1e-6).numpy()
        errors = means + np.exp(log_widths.clip(_NARROWEST, _WIDEST)) * logistic
        chosen = (logits + rng.gumbel(size=errors.shape)).argmax(axis=-2, keepdims=True)
        expected = obs + self.linear(inputs, members)
        draws = np.stack([expected, expected])
        draws[..., self.noisy] += self.units * np.take_along_axis(errors, chosen, axis=-2)[..., 0, :]
        for column in self.noisy:
            draws[..., column] = self.ranges[column].snap(draws[..., column])
        # Logistic tails are longer than a bounded disturbance's, so an error beyond all logged ones is drawn once more.
        is_plausible = (self.extremes[0] <= draws[0] - expected) & (draws[0] - expected <= self.extremes[1])
        next_obs = np.where(is_plausible, *draws)
        for table in self.tables:
            next_obs[..., table.column] = table.values[_nearest(table.keys, obs[..., table.source])]
        for column, values in enumerate(self.ranges):
            next_obs[..., column] = values.snap(next_obs[..., column])
        return next_obs


#: Limits on the logarithm of a component's width, in units of the linear law's error.
_NARROWEST, _WIDEST = -6.0, 2.0


def interval_log_prob(outputs: th.Tensor, values: th.Tensor, below: th.Tensor, above: th.Tensor) -> th.Tensor:
    """The log-probability of [value − below, value + above] under a mixture of logistic distributions.

    :param outputs: (..., 3 × n_components × n_columns): the logits, the means and the logarithms of the widths
    :param values: (..., n_columns), as are the other arguments and the result
    """
    parts = outputs.reshape(*values.shape[:-1], 3, _N_COMPONENTS, values.shape[-1])
    logits, means, log_widths = parts.movedim((-3, -2), (0, 1)).contiguous()  # torch is slow along short last axes
    inverse = (-log_widths.clamp(_NARROWEST, _WIDEST)).exp()
    offsets = values - means
    # σ(b) − σ(a) = σ(b) σ(−a) (1 − exp(a − b))
    inside = logsigmoid((offsets + above) * inverse) + logsigmoid((below - offsets) * inverse)
    inside = inside + (-(-(below + above) * inverse).clamp(min=-30).expm1()).log()
    return (inside + logits.log_softmax(0)).logsumexp(0)
