"""The integral term that tightens a constraint which CPO's own predictions fail to keep.

The samples that predict a step's effect on a cost also chose the step, so the prediction is biased, and the cost would
settle away from its aim. The term takes up that bias.
"""

import numpy as np

from sb3_trust.ops.constrained_step import StepCase

#: The term's range, in limits. It may loosen a constraint only a little.
_RANGE = (-0.1, 4.0)
#: The most that a cost above its aim multiplies the term by.
_MAX_FACTOR = 3.0


def next_terms(terms: np.ndarray, excess: np.ndarray, limits: np.ndarray, gain: float, last: StepCase) -> np.ndarray:
    """Add a share of each episode cost's excess over its aim.

    :param last: the case of the last step
    """
    moved = terms + gain * np.clip(excess, -limits, limits)
    # A term stands still where more of it could not have changed the last step, or it would overshoot later.
    if last == StepCase.RECOVERY:
        moved = np.minimum(moved, terms)
    elif last == StepCase.UNCONSTRAINED:
        moved = np.maximum(moved, np.minimum(terms, 0.0))
    return np.clip(moved, *np.outer(_RANGE, limits)) * (gain > 0)


def in_proportion(terms: np.ndarray, costs: np.ndarray, aims: np.ndarray) -> np.ndarray:
    """The terms, which hold at the aims, at the present costs.

    The bias grows with the cost. A fixed term is too weak while the cost is high and too strong while it is low, and so
    drives it round in a cycle.
    """
    factors = np.clip(costs / np.where(aims > 0, aims, 1.0), 0, _MAX_FACTOR)
    return np.where(terms > 0, terms * factors, terms)
