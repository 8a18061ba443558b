"""What the simulator expects of a policy, beside what the logs achieved."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sb3_trust.offline.plant import Replay


@dataclass(frozen=True, repr=False)
class Estimate:
    """Simulated means per episode of the deterministic policy. Print it for a report. It is no certificate."""

    #: Whether the policy is a new one that the logs vouch for. If not, it is the logs' clone.
    improved: bool
    #: Why the policy was chosen, or what data is missing.
    reason: str
    reward: float
    costs: dict[str, float]
    #: The costs with a margin for the simulator's doubt, which is what was held against the limits.
    cost_bounds: dict[str, float]
    limits: dict[str, float]
    #: The share of the policy's steps that the logs do not cover.
    unknown: float
    clone_reward: float
    clone_costs: dict[str, float]
    #: These two are measured.
    logged_reward: float
    logged_costs: dict[str, float]
    #: The logs' return and costs when they are run again in the simulator.
    rehearsed: np.ndarray
    #: The simulator on held-out episodes, and the names of its columns.
    replay: Replay
    columns: list[str]

    def __repr__(self) -> str:
        def row(name: str, values: Any) -> str:
            return f"{name:<28}" + "".join(f"{v:>13}" if isinstance(v, str) else f"{v:>13.4g}" for v in values)

        errors = zip(self.columns, self.replay.error, self.replay.persistence_error, strict=True)
        lines = [
            row("Error on held-out episodes", ["simulator", "persistence"]),
            *(row(f"  {name}", pair) for name, *pair in errors),
            "",
            row("Per episode", ["return", *self.costs]),
            row("  logs (measured)", [self.logged_reward, *self.logged_costs.values()]),
            row("  logs (simulated)", self.rehearsed.tolist()),
            row("  clone (simulated)", [self.clone_reward, *self.clone_costs.values()]),
            row("  policy (simulated)", [self.reward, *self.costs.values()]),
            row("  policy, with margin", ["", *self.cost_bounds.values()]),
            row("  limit", ["", *self.limits.values()]),
            "",
            f"{self.reason} {self.unknown:.1%} of the policy's steps are unknown to the logs.",
            "These figures are simulated, and are no certificate. The next step is a guarded trial on the plant.",
        ]
        return "\n".join(lines)

    def plot(self, n_episodes: int = 3) -> Any:
        """Draw held-out episodes, and the simulator's course from their first observation under their actions.

        :return: the Matplotlib figure, with a row for each column of the observation
        """
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError("plot() needs Matplotlib: pip install matplotlib") from error

        replay = self.replay
        episodes = np.unique(np.linspace(0, len(replay.logged) - 1, n_episodes).astype(int))
        shape = len(self.columns), len(episodes)
        figure, axes = pyplot.subplots(
            *shape, figsize=(4 * shape[1], 1 + 1.5 * shape[0]), sharex=True, squeeze=False, layout="constrained"
        )
        for (column, index), axis in np.ndenumerate(axes):
            logged, mean, deviation = (part[episodes[index], :, column] for part in vars(replay).values())
            axis.plot(logged, color="black", label="logged")
            axis.plot(mean, label="simulated, ± 2 standard deviations")
            axis.fill_between(range(len(mean)), mean - 2 * deviation, mean + 2 * deviation, alpha=0.25)
            axis.set_ylabel("" if index else self.columns[column], parse_math=False)
        figure.supxlabel("step of a held-out episode")
        figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
        return figure
