"""Fit each value function in units of its typical return, after van Hasselt et al. (2016).

Adam moves a weight by about the learning rate, whatever the targets' size. To reach returns in the hundreds, a network
would saturate its hidden layers; returns near 0.01 would drown in its jitter. Outside a fit, networks are in the
return's own unit, so a policy's ``predict_values`` means what it does in SB3.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from torch import nn

#: How much of a unit each update replaces.
_RATE = 0.3
#: A typical return in the network's unit: well above the jitter that Adam leaves in an output, yet within easy reach.
_TYPICAL = 4.0


def next_units(units: Sequence[float], returns: np.ndarray) -> list[float]:
    """Move the units towards the size of these (n_values, n_samples) returns. A unit is 0 until a return is not."""
    old, squares = np.array(units or 0.0), np.square(returns, dtype=np.float64).mean(axis=1) / _TYPICAL**2
    return np.sqrt(np.where(old > 0, (1 - _RATE) * old**2 + _RATE * squares, squares)).tolist()


@contextmanager
def in_units(heads: Sequence[nn.Linear | None], units: Sequence[float]) -> Iterator[np.ndarray]:
    """Within the block, the last layers give values in these units. Yields the divisors: 1 where a head is ``None``."""
    divisors = [unit if head is not None and unit > 1e-20 else 1.0 for head, unit in zip(heads, units, strict=True)]
    weights = [
        (parameter.detach(), parameter.detach().clone(), divisor)
        for head, divisor in zip(heads, divisors, strict=True)
        if head is not None
        for parameter in head.parameters()
    ]
    for weight, _, divisor in weights:
        weight.div_(divisor)
    yield np.array(divisors)
    for weight, before, divisor in weights:
        weight.sub_(before / divisor).mul_(divisor).add_(before)  # so that a weight that did not move is not rounded
