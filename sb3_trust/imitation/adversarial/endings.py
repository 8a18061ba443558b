"""Tell a learner's failed endings from its usual ones."""

import math
from collections.abc import Callable

import numpy as np
import torch as th

from sb3_trust.imitation.adversarial.steps import Steps, concatenate_steps

#: How many endings are kept, and how many it takes to call any of them unusual.
_MOST, _FEWEST = 64, 6
#: What an unusual ending's logit loses. Its odds of passing as the expert's fall to under a hundredth.
_PENALTY = 5.0
#: How many spreads under the median a failure begins. A nearer fence makes the learner put off good endings too.
_SPREADS = 3.0


class Endings:
    """The learner's latest terminal steps, and the score under which one counts as a failure.

    A smooth discriminator scores a crash only a little under a landing. Sharpening all scores would also punish the
    many good ways to reach a goal that one demonstration did not show. But good endings stay close to their median,
    while failures form a tail far under it. The spread is measured up to the best tenth, clear of any failures.
    """

    def __init__(self) -> None:
        self._steps: Steps | None = None
        self._fence = -math.inf

    def update(self, own: Steps, score: Callable[[Steps], th.Tensor]) -> None:
        """Take in the terminal ones of these steps, and set the fence by the present discriminator's ``score``."""
        ended = own[np.flatnonzero(own.terminated.cpu().numpy())]
        if len(ended):
            self._steps = (ended if self._steps is None else concatenate_steps([self._steps, ended]))[-_MOST:]
        if self._steps is not None and len(self._steps) >= _FEWEST:
            median, high = np.quantile(score(self._steps).cpu().numpy(), [0.5, 0.9])
            self._fence = float(median - _SPREADS * (high - median))

    def judged(self, scores: th.Tensor) -> th.Tensor:
        """The scores of terminal steps, with those of failures lowered."""
        return scores - _PENALTY * (scores < self._fence)
