"""Whether training ended within a limit."""

from dataclasses import dataclass

#: A difference of more than this many standard errors is not put down to chance.
CLEAR = 2.0


class CostLimitWarning(UserWarning):
    """``learn()`` ended with a cost clearly over its limit."""


@dataclass(frozen=True)
class Verdict:
    """The last policy's cost per episode, as far as training has measured it."""

    cost: float
    #: The cost's standard error.
    error: float
    limit: float
    #: ``False`` if the env never reported the cost, or no episode has ended.
    is_measured: bool = True

    @property
    def within(self) -> bool:
        return self.is_measured and not self._exceeds_limit(self.cost)

    @property
    def clearly_over(self) -> bool:
        """Whether it is over by more than chance explains."""
        return self._exceeds_limit(self.cost - CLEAR * self.error)

    def _exceeds_limit(self, cost: float) -> bool:
        return cost > self.limit + 1e-9 * abs(self.limit)  # a cost that is the limit itself may be rounded above it
