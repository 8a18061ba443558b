"""The result of ``certify``, and how it prints."""

from dataclasses import dataclass, field

from sb3_trust.deploy.episodes import ConstrainedEvaluation


@dataclass(frozen=True, repr=False)
class Certificate:
    """What fresh episodes show about a policy's costs. Print it for a table and the verdict.

    Its truth value is ``passed``. The dicts have an entry for each limited ``info`` key.
    """

    #: The limits on the mean cost of an episode.
    limits: dict[str, float]
    #: The mean cost of the episodes that were run.
    mean: dict[str, float]
    #: The true means lie below these, all together, with probability ``confidence``.
    upper_bound: dict[str, float]
    #: The share of episodes that cost more than the limit.
    violation_rate: dict[str, float]
    #: The probability with which the bounds hold.
    confidence: float
    #: Whether the deterministic policy was run; ``None`` for a plain function.
    deterministic: bool | None
    #: The return, length and costs of each episode.
    episodes: ConstrainedEvaluation
    #: The env's ``EpisodeBudget`` for each key that has one. ``episodes`` holds those costs too.
    budgets: dict[str, float] = field(default_factory=dict)
    #: Why it failed, in a sentence or two for each key that did.
    reasons: dict[str, str] = field(default_factory=dict)
    #: What the bound assumed, for each key whose ``max_cost`` was not known.
    assumptions: dict[str, str] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        """Whether every upper bound is within its limit."""
        return all(self.upper_bound[key] <= limit for key, limit in self.limits.items())

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        count, confidence = len(self.episodes.rewards), f"{100 * self.confidence:.10g}% confidence"
        kind = {None: "", True: "deterministic ", False: "stochastic "}[self.deterministic]
        verdict = "PASSED: every mean cost is" if self.passed else "FAILED: not every mean cost is shown to be"
        lines = [
            f"{count} episode{'s' * (count != 1)} of the {kind}policy, mean return {self.episodes.rewards.mean():.5g}",
            *self._table(),
            f"{verdict} within its limit, at {confidence}.",
            *self.reasons.values(),
            *self.assumptions.values(),
        ]
        columns = [self.episodes.rewards, self.episodes.lengths, *self.episodes.costs.values()]
        if count > 1 and all((column == column[0]).all() for column in columns):
            lines.append("Every episode had the same outcome. The result covers only conditions that the env varies.")
        return "\n".join(lines)

    def _table(self) -> list[str]:
        rows = [["key", "limit", "mean", "upper bound", "episodes over"]]
        for key, limit in self.limits.items():
            numbers = [f"{number:.4g}" for number in (limit, self.mean[key], self.upper_bound[key])]
            rows.append([key if key.isprintable() else repr(key), *numbers, f"{self.violation_rate[key]:.1%}"])
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        return ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows]
