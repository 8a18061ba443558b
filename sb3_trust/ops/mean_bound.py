"""Gaffke's upper confidence bound on the mean of a quantity that has a known maximum.

Add the maximum to the samples as one more sample, and average them all with weights drawn uniformly from the simplex.
The bound is a quantile of that random average. It holds for every distribution and every number of samples, and never
falls when a sample or the maximum rises. Where the samples are 0 or 1 it is the Clopper–Pearson bound, and as they
grow many it approaches Student's.
"""

import math

import numpy as np

#: A weighted sum of exponentials strays this many standard deviations from its mean with a chance below 1e-12.
_REACH = 28.0
#: The integral below is summed in blocks of so many points, and over at most so many blocks.
_BLOCK, _MOST_BLOCKS = 32, 600


def mean_upper_bound(samples: np.ndarray, maximum: float, confidence: float) -> float:
    """A number that is at least the true mean with probability ``confidence``. It takes time in proportion to n.

    :param samples: (n,) independent draws, none above ``maximum``
    """
    from scipy.optimize import brentq
    from scipy.special import betaincinv

    values, counts = np.unique(np.append(np.minimum(samples, maximum), maximum), return_counts=True)
    if len(values) == 1 or math.isinf(maximum):
        return maximum
    lowest, span = float(values[0]), maximum - float(values[0])
    if len(values) == 2:
        # The total weight of the maximum then has a beta distribution.
        return lowest + span * float(betaincinv(counts[1], counts[0], confidence))
    points = (values - lowest) / span
    mean = np.average(points, weights=counts)
    spread = math.sqrt(np.average((points - mean) ** 2, weights=counts) / (counts.sum() + 1))
    # The average is log-concave, so its quantile lies between these, and the logarithm of its tail is nearly straight.
    log_error = math.log1p(-confidence)
    ends = max(mean - spread / math.sqrt(confidence), 0), min(mean + spread * (1 - log_error), 1)

    def excess(level: float) -> float:
        return math.log(max(1 - _chance_of_at_most_0(points - level, counts), 1e-6 * (1 - confidence))) - log_error

    return lowest + span * float(brentq(excess, *ends, xtol=1e-8 * spread))


def bound_exceeds(samples: np.ndarray, maximum: float, confidence: float, limit: float) -> bool:
    """Whether ``mean_upper_bound`` is above ``limit``, at a fraction of the cost of finding it."""
    values, counts = np.unique(np.append(np.minimum(samples, maximum), maximum), return_counts=True)
    return maximum > limit and (math.isinf(maximum) or _chance_of_at_most_0(values - limit, counts) < confidence)


def _chance_of_at_most_0(gaps: np.ndarray, counts: np.ndarray) -> float:
    """The probability that a randomly weighted average is at most 0, given each distinct value and its count.

    Uniform weights are independent exponentials Eᵢ divided by their sum, so the event is Σ Eᵢ xᵢ ≤ 0. That sum has the
    characteristic function φ(t) = Π 1 / (1 − i t xᵢ), and the probability is 1/2 − ∫ Im φ(t) / (π t) dt over t > 0.
    The midpoint rule with a step of h errs only by the chance that the sum lies beyond ±2π / h (Davies 1973).
    """
    if gaps[0] >= 0 or gaps[-1] <= 0:
        return float(gaps[-1] <= 0)
    step = 2 * math.pi / (abs(gaps @ counts) + _REACH * math.sqrt(gaps**2 @ counts))
    chance = 0.5
    for block in range(_MOST_BLOCKS):
        places = block * _BLOCK + np.arange(_BLOCK) + 0.5
        scaled = np.outer(step * places, gaps)
        sizes = np.exp(-0.5 * np.log1p(scaled**2) @ counts)
        chance -= np.sum(sizes * np.sin(np.arctan(scaled) @ counts) / places) / math.pi
        if sizes[-1] < 1e-10:
            break
    return float(chance)


def samples_needed(samples: np.ndarray, maximum: float, confidence: float, limit: float) -> float:
    """About how many samples like these would bring the bound down to ``limit``; infinite if no number would.

    The sum Σ Eᵢ (xᵢ − limit) is taken to be a shifted gamma variable with the right first three cumulants.
    """
    from scipy.stats import pearson3

    if samples.mean() >= limit:
        return math.inf
    excess = (samples - limit) / (maximum - limit)
    counts = np.unique(np.ceil(len(samples) * np.geomspace(1, 1e9, 2000)))
    mean, variance, third = (counts * np.mean(excess**power) + 1 for power in (1, 2, 3))
    enough = pearson3.cdf(-mean / np.sqrt(variance), 2 * third / variance**1.5) >= confidence
    return float(counts[enough.argmax()]) if enough.any() else math.inf
