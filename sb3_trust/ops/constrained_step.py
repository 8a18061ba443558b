"""The steps of TRPO, CPO and PCPO, in coordinates where the trust region is the ball |y| ≤ radius.

Throughout, g is the reward's gradient, and constraint j is cⱼ + bⱼᵀy ≤ 0. A constraint whose b is 0 is skipped, since
no step changes it. Everything is float64.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from sb3_trust.ops.projection import project


class StepCase(IntEnum):
    #: TRPO's step already meets every constraint.
    UNCONSTRAINED = 0
    #: At least one constraint binds.
    CONSTRAINED = 1
    #: No step in the region meets them all, so the step only lowers the worst violation.
    RECOVERY = 2


@dataclass(frozen=True)
class Step:
    vector: np.ndarray
    case: StepCase


def natural_step(g: np.ndarray, radius: float) -> np.ndarray:
    """Maximise gᵀy over the ball."""
    length = np.linalg.norm(g)
    return radius * g / length if length > 0 else np.zeros_like(g)


def constrained_step(g: np.ndarray, b: np.ndarray, c: np.ndarray, radius: float) -> Step:
    """Maximise gᵀy over the ball, subject to c + b y ≤ 0.

    The optimality conditions y = (g − bᵀν) / λ with ν ≥ 0 say that y is the projection of g / λ onto the constraints.
    Its length grows with 1 / λ, so a search on that one number finds the λ at which y reaches the ball's surface.
    If it never does, as when g is parallel to b, λ goes to 0 and y is the shortest of the best steps.

    :param g: (n,)
    :param b: (m, n)
    :param c: (m,)
    """
    normals, offsets = _unit_constraints(b, c)
    free = natural_step(g, radius)
    if np.all(offsets + normals @ free <= 0):
        return Step(free, StepCase.UNCONSTRAINED)
    shortest = _within(project(np.zeros_like(g), normals, offsets), radius)
    if shortest is None:
        return Step(recovery_step(b, c, radius), StepCase.RECOVERY)
    best = _bisect(lambda log_t: _within(project(np.exp(log_t) * free, normals, offsets), radius), -20.0, 14.0)
    return Step(shortest if best is None else best, StepCase.CONSTRAINED)


def recovery_step(b: np.ndarray, c: np.ndarray, radius: float) -> np.ndarray:
    """Minimise the worst scaled violation, max over j of (cⱼ + bⱼᵀy) / |bⱼ|, over the ball.

    With one constraint that is −radius · b / |b|.
    """
    normals, offsets = _unit_constraints(b, c)
    origin, excess = np.zeros(b.shape[1]), offsets - offsets.max()
    best = _bisect(lambda fall: _within(project(origin, normals, excess + fall), radius), 0.0, radius)
    return origin if best is None else best


def projected_step(free: np.ndarray, b: np.ndarray, c: np.ndarray) -> Step | None:
    """PCPO's step: the point nearest to TRPO's that meets the constraints, or ``None`` if no point does."""
    vector = project(free, *_unit_constraints(b, c))
    if vector is None:
        return None
    return Step(vector, StepCase.UNCONSTRAINED if vector is free else StepCase.CONSTRAINED)


def worst_scaled_violation(b: np.ndarray, c: np.ndarray) -> float:
    """The distance to the furthest constraint that is broken; negative if none is."""
    return float(_unit_constraints(b, c)[1].max(initial=-np.inf))


def _unit_constraints(b: np.ndarray, c: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.linalg.norm(b, axis=1)
    moves = lengths > 0
    return b[moves] / lengths[moves, None], c[moves] / lengths[moves]


def _within(vector: np.ndarray | None, radius: float) -> np.ndarray | None:
    return vector if vector is not None and np.linalg.norm(vector) <= radius * (1 + 1e-12) else None


def _bisect(solve: Callable[[float], np.ndarray | None], low: float, high: float) -> np.ndarray | None:
    """The solution at the highest argument that has one, given that those with one lie below those without."""
    best = solve(high)
    if best is not None:
        return best
    for _ in range(36):
        middle = (low + high) / 2
        solution = solve(middle)
        if solution is None:
            high = middle
        else:
            low, best = middle, solution
    return best
