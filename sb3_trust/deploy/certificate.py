"""The result of ``certify``: how it prints, and how it is stored."""

import json
import math
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from sb3_trust._version import __version__
from sb3_trust.deploy.episodes import ConstrainedEvaluation
from sb3_trust.storage.files import PathOrStream, atomic_write


@dataclass(frozen=True, repr=False, eq=False)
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
    #: Pass it to ``certify`` to run the same episodes again.
    seed: int
    #: Tells the policy that was run from any other; ``None`` for a plain function.
    fingerprint: str | None
    #: Whether every episode had the same start and the same outcome.
    is_one_scenario: bool = False
    #: The env's ``EpisodeBudget`` for each key that has one. ``episodes`` holds those costs too.
    budgets: dict[str, float] = field(default_factory=dict)
    #: Why it failed, in a sentence or two for each key that did.
    reasons: dict[str, str] = field(default_factory=dict)
    #: What the bound assumed, for each key whose ``max_cost`` was not known.
    assumptions: dict[str, str] = field(default_factory=dict)
    #: The env's wrappers that may change observations or actions, and that an exported file leaves out.
    wrappers_left_out: tuple[str, ...] = ()
    #: Anything else that bears on what it shows.
    notes: tuple[str, ...] = ()
    #: The baseline's episodes, on the same seeds and in the same order.
    baseline: ConstrainedEvaluation | None = None
    #: The mean of the policy's return less the baseline's.
    gain: float | None = None
    #: The true gain lies above this with probability ``confidence``.
    gain_lower_bound: float | None = None

    @property
    def passed(self) -> bool:
        """Whether every upper bound is within its limit."""
        return all(self.upper_bound[key] <= limit for key, limit in self.limits.items())

    @property
    def n_episodes(self) -> int:
        """How many episodes of the policy it rests on."""
        return len(self.episodes.rewards)

    def __bool__(self) -> bool:
        return self.passed

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Certificate) and self._as_data() == other._as_data()

    def save(self, path: PathOrStream) -> None:
        """Write the report as JSON. ``export_onnx`` takes the file in place of the report.

        :param path: ``.json`` is added if it has no suffix
        """
        with atomic_write(path, ".json") as file:
            file.write(json.dumps(self._as_data()).encode())

    def _as_data(self) -> dict[str, Any]:
        data = {"passed": self.passed, "n_episodes": self.n_episodes, "text": str(self), "sb3_trust": __version__}
        return as_json_data(data | {each.name: getattr(self, each.name) for each in fields(self)})

    def __repr__(self) -> str:
        count, confidence = self.n_episodes, f"{100 * self.confidence:.10g}% confidence"
        kind = {None: "", True: "deterministic ", False: "stochastic "}[self.deterministic]
        verdict = "PASSED: every mean cost is" if self.passed else "FAILED: not every mean cost is shown to be"
        scope = ", but for one scenario only: every episode had the same start and outcome" * self.is_one_scenario
        lines = [
            f"{count} episode{'s' * (count != 1)} of the {kind}policy, {_describe(self.episodes)}",
            *self._table(),
            f"{verdict} within its limit, at {confidence}{scope}.",
            *dict.fromkeys(self.reasons.values()),
        ]
        if self.baseline is not None and self.gain_lower_bound is not None:
            shown = "The policy beats" if self.gain_lower_bound > 0 else "The policy is not shown to beat"
            lines += [
                f"The baseline, on the same seeds: {_describe(self.baseline)}",
                f"{shown} it: the gain in return is {self.gain:.4g}, and at least {self.gain_lower_bound:.4g} "
                f"at {confidence}.",
            ]
        if self.wrappers_left_out:
            lines.append(describe_left_out(self.wrappers_left_out))
        return "\n".join([*lines, *self.assumptions.values(), *self.notes])

    def _table(self) -> list[str]:
        rows = [["key", "limit", "mean", "upper bound", "episodes over", *["baseline"] * (self.baseline is not None)]]
        for key, limit in self.limits.items():
            numbers = [f"{number:.4g}" for number in (limit, self.mean[key], self.upper_bound[key])]
            rows.append([key if key.isprintable() else repr(key), *numbers, f"{self.violation_rate[key]:.1%}"])
            if self.baseline is not None:
                rows[-1].append(f"{self.baseline.costs[key].mean():.4g}")
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        return ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows]


def _describe(episodes: ConstrainedEvaluation) -> str:
    shortest, longest = episodes.lengths.min(), episodes.lengths.max()
    lengths = f"{shortest}" if shortest == longest else f"{shortest} to {longest} (mean {episodes.lengths.mean():.4g})"
    return f"mean return {episodes.rewards.mean():.5g}, length {lengths}"


def describe_left_out(names: tuple[str, ...]) -> str:
    return f"An exported file leaves out {', '.join(names)}. If that changes observations or actions, repeat it."


def as_json_data(value: Any) -> Any:
    """Strict JSON has no infinity, so that becomes the text ``"Infinity"``, which ``float`` reads back."""
    if isinstance(value, ConstrainedEvaluation):
        value = vars(value)
    if isinstance(value, dict):
        return {key: as_json_data(part) for key, part in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, float) and math.isinf(value):
        return json.dumps(value)
    return list(value) if isinstance(value, tuple) else value


def summary_of(certificate: Any) -> dict[str, Any]:
    """A report, or the file that it was saved to, as plain data without the single episodes."""
    if isinstance(certificate, Certificate):
        data = certificate._as_data()
    elif isinstance(certificate, str | Path):
        try:
            data = json.loads(Path(certificate).read_bytes())
        except ValueError:
            data = {}
        if not (isinstance(data, dict) and {"passed", "fingerprint", "deterministic", "limits"} <= data.keys()):
            raise ValueError(f"{certificate} is damaged, or is no report that certify() gave")
    else:
        raise TypeError(f"certificate must be a report from certify(), or the path of a saved one, not {certificate!r}")
    return {name: value for name, value in data.items() if name not in ("episodes", "baseline")}
