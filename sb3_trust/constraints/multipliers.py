"""Lagrange multipliers that need no unit, from a PI controller on their logarithms (after Stooke et al. 2020)."""

from typing import Any

import numpy as np

from sb3_trust.ops.lagrangian import pid_step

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
        #: The latest estimates, newest last. Each row has the steps that it covers, and then the relative excesses.
        self._recent: list[list[float]] = []

    def update(
        self,
        excess: np.ndarray,
        units: np.ndarray,
        events: np.ndarray,
        n_steps: int,
        length: float,
        total_steps: float,
        haste: float = 1.0,
    ) -> None:
        """Take in a new estimate.

        :param excess: by how much an episode's costs exceed their aims, in the latest steps
        :param units: the size of each aim
        :param events: the size of one event of each cost, if that is rare
        :param n_steps: the env steps since the last call
        :param length: the steps in which each env ends one episode
        :param total_steps: those of the whole run
        :param haste: the factor on the integral term's gain
        """
        response = max(min(RESPONSE_STEPS, total_steps / FEWEST_RESPONSES), 2 * length)
        shares = np.divide(excess, units, out=np.where(excess > 0, 1e3, 0.0), where=units > 0)
        self._recent.append([n_steps, *shares.tolist()])
        while len(self._recent) > 1 and sum(row[0] for row in self._recent[1:]) >= response - length:
            del self._recent[0]
        rows = np.array(self._recent)
        # A single rare event has to count in full, or such events would settle above their aim.
        one_event = np.divide(events * length / response, units, out=np.zeros_like(units), where=units > 0)
        errors = np.average(rows[:, 1:], axis=0, weights=rows[:, 0])
        errors = np.clip(errors, -1, np.clip(one_event, MAX_EXCESS, 4 * MAX_EXCESS))
        gain, bounds = haste * GAIN * min(n_steps / response, 1), (np.log(BOUNDS[0]), np.log(BOUNDS[1]))
        outputs, self._integral = pid_step(errors, self._integral, GAIN, gain, bounds=bounds)
        self.values = np.exp(np.minimum(outputs, self._integral + GAIN * MAX_EXCESS))

    def get_state(self) -> dict[str, Any]:
        return {"values": self.values.tolist(), "integral": self._integral.tolist(), "recent": self._recent}

    def set_state(self, state: dict[str, Any]) -> None:
        self.values, self._integral, self._recent = (
            np.array(state["values"]),
            np.array(state["integral"]),
            state["recent"],
        )
