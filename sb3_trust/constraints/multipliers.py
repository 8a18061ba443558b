"""Lagrange multipliers that need no unit, from a PI controller on their logarithms (after Stooke et al. 2020)."""

from typing import Any

import numpy as np

#: The multipliers compare values that each have their own unit, so the right ones are rarely far from this.
START = 0.5
#: Below the first, a cost has no effect on the actor, and a multiplier would only take long to return. Above the
#: second, the reward has none.
BOUNDS = (0.02, 50.0)
#: The change of the logarithm for a cost of twice its aim: at once, and again in each response time.
GAIN = 0.3
#: The least number of env steps that the actor takes to answer a new multiplier.
RESPONSE_STEPS = 1000
#: A short run is divided into this many response times all the same, or a multiplier could not cross its range in it.
FEWEST_RESPONSES = 30
#: The most that an excess counts, in aims. A start far over the limit would otherwise wind the integral up.
MAX_EXCESS = 1.5


class Multipliers:
    """One multiplier for each cost."""

    def __init__(self, n_costs: int) -> None:
        self.values = np.full(n_costs, START)
        self._integral = np.log(self.values)
        #: The latest estimates, newest last. Each row has the steps that it covers, and then the costs.
        self._recent: list[list[float]] = []

    def update(
        self,
        costs: np.ndarray,
        aims: np.ndarray,
        n_steps: int,
        length: float,
        events: np.ndarray,
        total_steps: float = np.inf,
    ) -> None:
        """Take in a new estimate.

        :param costs: the costs of an episode, from the latest steps
        :param aims: what to steer them to
        :param n_steps: the env steps since the last call
        :param length: the steps in which each env ends one episode
        :param events: the size of one event of each cost, if that is rare
        :param total_steps: those of the whole run
        """
        response = max(min(RESPONSE_STEPS, total_steps / FEWEST_RESPONSES), 2 * length)
        self._recent.append([n_steps, *costs.tolist()])
        while len(self._recent) > 1 and sum(row[0] for row in self._recent[1:]) >= response - length:
            del self._recent[0]
        rows = np.array(self._recent)
        costs = np.average(rows[:, 1:], axis=0, weights=rows[:, 0])
        has_aim = aims > 0
        excess = np.divide(costs, aims, out=np.where(costs > 0, np.inf, 1.0), where=has_aim) - 1
        # A single rare event has to count in full, or such events would settle above their aim.
        one_event = np.divide(events * length / response, aims, out=np.zeros_like(costs), where=has_aim)
        excess = np.clip(excess, -1, np.clip(one_event, MAX_EXCESS, 4 * MAX_EXCESS))
        self._integral = np.clip(self._integral + GAIN * excess * min(n_steps / response, 1), *np.log(BOUNDS))
        self.values = np.exp(self._integral + GAIN * np.minimum(excess, MAX_EXCESS)) * np.isfinite(aims)

    def get_state(self) -> dict[str, Any]:
        return {"values": self.values.tolist(), "integral": self._integral.tolist(), "recent": self._recent}

    def set_state(self, state: dict[str, Any]) -> None:
        self.values, self._integral, self._recent = (
            np.array(state["values"]),
            np.array(state["integral"]),
            state["recent"],
        )
