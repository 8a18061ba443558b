"""The policies that ``learn()`` may end with: the stretches of training, and blends of them.

A learner wanders about a good policy, and its cost swings with it. Feedback holds only the cost's average at the aim,
so the policy to keep is the average of the last stretches.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch as th

from sb3_trust.constraints.ledger import Episode, Ledger
from sb3_trust.constraints.measurement import Measurement, measure

#: The stretches of one ``learn()`` call.
N_STRETCHES = 20
#: The last share of a call, whose episodes decide which policy it ends with and how far that is from its aim.
FINAL_SHARE = 0.3
#: One figure is clearly above another if it is so at this confidence.
CLEARLY = 0.975


@dataclass(eq=False)
class Candidate:
    weights: list[th.Tensor]
    #: Those that it has run itself, in a trial.
    episodes: list[Episode] = field(default_factory=list)
    #: Those that training ran while it passed through the weights of which these are the average.
    training: list[Episode] = field(default_factory=list)

    @classmethod
    def of(cls, weights: Iterable[th.Tensor]) -> "Candidate":
        return cls([weight.detach().clone() for weight in weights])

    def load_into(self, weights: Iterable[th.Tensor]) -> None:
        for weight, value in zip(weights, self.weights, strict=True):
            if weight.requires_grad:
                weight.detach().copy_(value)

    def move_towards(self, weights: Iterable[th.Tensor], share: float) -> "Candidate":
        for own, weight in zip(self.weights, weights, strict=True):
            own.lerp_(weight.detach().to(own), share)
        return self


class Stretches:
    """The average weights of each stretch of one ``learn()`` call."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        #: By a stretch's number: its average, and how many updates that holds.
        self._averages: dict[int, tuple[Candidate, int]] = {}
        #: The ledger's time at the start of the first stretch, and at the end of each.
        self._bounds = {-1: ledger.time}
        self._figures: dict[int, Measurement | None] = {}

    def add(self, weights: Sequence[th.Tensor], progress: float) -> None:
        """Take in the weights that have acted since the last call, at a share of the call's steps."""
        number = min(int(np.ceil(progress * N_STRETCHES)), N_STRETCHES)
        average, count = self._averages.get(number) or (Candidate.of(weights), 0)
        self._averages[number] = average.move_towards(weights, 1 / (count + 1)), count + 1
        self._bounds[number] = self._ledger.time
        self._figures.clear()

    def measured(self, since: float = 0.0) -> list[tuple[Candidate, Measurement | None]]:
        """The stretches after a share of the call, each with what its episodes show, if they are at least two."""
        times, episodes, pairs = list(self._bounds.values()), self._ledger.episodes, []
        for (number, (stretch, _)), start, end in zip(self._averages.items(), times, times[1:], strict=False):
            if number > round(since * N_STRETCHES):
                if number not in self._figures:
                    stretch.training = own = [each for each in episodes if start <= each.start + each.length // 2 < end]
                    self._figures[number] = measure(own, self._ledger) if len(own) > 1 else None
                pairs.append((stretch, self._figures[number]))
        return pairs

    def final_average(self, limits: np.ndarray) -> Candidate | None:
        """The average of the last stretches, without those that were clearly over a limit or clearly earned less."""
        pairs = [
            (stretch, figures)
            for stretch, figures in self.measured(1 - FINAL_SHARE)
            if figures is None or ((figures.means - figures.leeways(CLEARLY))[1:] <= limits).all()
        ]
        within = [figures for _, figures in pairs if figures is not None and (figures.means[1:] <= limits).all()]
        kept = [
            stretch
            for stretch, figures in pairs
            if figures is None or all(figures.lead_over(other, CLEARLY)[0] >= 0 for other in within)
        ]
        if not kept:
            return None
        average = Candidate.of(kept[0].weights)
        for count, stretch in enumerate(kept, 1):
            average.move_towards(stretch.weights, 1 / count).training += stretch.training
        return average
