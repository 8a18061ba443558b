"""What the logs cover. Safe logs do not show where the danger is, so a simulator is trusted only near them."""

from dataclasses import dataclass, replace

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_trust.offline.ensemble import Ensemble, Resamples
from sb3_trust.offline.inputs import Inputs
from sb3_trust.offline.logs import Logs

#: The share of held-out steps that count as unknown by their distance, and again by their range.
OUTSIDE = 0.005
_MOST_POINTS = 20_000
#: Most steps are near one of the first few points, and need not be compared with the rest.
_STAGES = (400, 2500)


@dataclass(frozen=True)
class Support:
    """A step is unknown if it is far from every logged one, or if a column is at the very edge of its logged range.

    The second test puts the border inside the logs, for a danger may begin just where they end.
    """

    #: Logged steps: the first columns of their inputs, which hold the observation and the action.
    points: np.ndarray
    radius: float
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def fit(cls, logs: Logs, inputs: Inputs, rng: np.random.Generator) -> "Support":
        points = np.concatenate([inputs.obs(logs.obs), inputs.acts(logs.acts)], axis=1)
        share = OUTSIDE / (2 * points.shape[1])
        low, high = np.quantile(points, [share, 1 - share], axis=0).astype(np.float32)
        is_held_out = (rng.permutation(len(logs.lengths)) % 5 == 0).repeat(logs.lengths)
        kept = points[rng.permutation(np.flatnonzero(~is_held_out))[:_MOST_POINTS]]
        held_out = rng.permutation(np.flatnonzero(is_held_out))[:2000]
        distances = np.concatenate([_distances(points[rows], kept) for rows in np.array_split(held_out, 20)])
        radius = np.quantile(distances, 1 - OUTSIDE)
        if isinstance(logs.action_space, spaces.Discrete):
            # A choice that is seldom made lies thinner. Steps of another choice are always more than 1 away.
            acts = logs.acts[held_out, 0]
            radius = max(radius, *(min(np.quantile(distances[acts == act], 1 - OUTSIDE), 1) for act in set(acts)))
        return cls(kept, float(radius) + 0.02, low, high)

    def is_unknown(self, inputs: np.ndarray) -> np.ndarray:
        """Map (..., n_inputs) to (...)."""
        points = inputs[..., : len(self.low)].reshape(-1, len(self.low))
        is_far = np.ones(len(points), bool)
        for logged in np.split(self.points, _STAGES):
            if len(logged) and is_far.any():
                is_far[is_far] = _distances(points[is_far], logged) > self.radius
        return (is_far | ((points < self.low) | (points > self.high)).any(axis=1)).reshape(inputs.shape[:-1])


def _distances(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    """From each point to the nearest of the others."""
    squares = -2 * points @ others.T
    squares += np.einsum("ij,ij->i", others, others)
    return np.sqrt((squares.min(axis=1) + np.einsum("ij,ij->i", points, points)).clip(0))


def varying_actions(logs: Logs, inputs: Inputs, resamples: Resamples, effort: float) -> np.ndarray:
    """For each column of the action, whether the logs vary it in ways that what came before does not explain.

    Otherwise nothing tells an action's effect from that of what led to it.
    """
    is_discrete = isinstance(logs.action_space, spaces.Discrete)
    targets = (logs.acts == np.unique(logs.acts)).astype(np.float32) if is_discrete else inputs.acts(logs.acts)

    def loss(outputs: th.Tensor, rows: np.ndarray) -> th.Tensor:
        wanted = th.from_numpy(targets[rows])
        return (-wanted * outputs.log_softmax(-1) if is_discrete else (outputs - wanted).abs()).mean((1, 2))

    def foretold(x: np.ndarray, resamples: Resamples) -> tuple[np.ndarray, np.ndarray]:
        network = Ensemble.fit(x, (64, 64), np.zeros(targets.shape[1]), loss, resamples, effort)
        rows = resamples.training_rows(8192)
        return network(x[rows])[0], targets[rows[0]]

    # The network misses a fixed rule too, slightly at many steps and widely near its switches. The shares allow for it.
    outputs, wanted = foretold(inputs.obs(logs.obs), resamples)
    if is_discrete:
        return np.array([np.mean(outputs.argmax(-1) != wanted.argmax(-1)) > 0.02])
    errors = np.abs(outputs - wanted)  # in standard deviations of the action
    varies = (np.mean(errors > 0.05, axis=0) > 0.35) | (np.mean(errors > 0.5, axis=0) > 0.07)
    # A PI controller answers one observation in many ways, but only because its integral follows a hidden load. Rare
    # surprises are enough here, since a step test holds its offset for long.
    has_past = (logs.ages > 0) | (logs.has_start.repeat(logs.lengths) & (not logs.is_endless))
    with_past = replace(inputs, remembers=True).of_logs(logs, with_action=False)
    errors = np.abs(np.subtract(*foretold(with_past, resamples.where(has_past))))
    return varies & ((np.mean(errors > 0.05, axis=0) > 0.35) | (np.mean(errors > 0.2, axis=0) > 0.005))
