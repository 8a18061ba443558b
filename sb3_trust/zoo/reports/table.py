"""The Markdown table of a folder's results."""

import math
import re
from collections.abc import Sequence

import numpy as np

from sb3_trust.zoo.reports.results import RETURN, Group

_ABSENT = "-"
_COST_HEADER = ["Cost", "Limit", "Seeds within the limit", "Updates over the limit", "In the second half"]


def markdown_table(groups: Sequence[Group]) -> str:
    """A row a group. The columns about costs are there if any group has a cost."""
    with_costs = any(group.cost_keys for group in groups)
    header = ["Env", "Algorithm", "Return", *(_COST_HEADER if with_costs else []), "Seeds", "Steps"]
    mixed = len({group.runs[0].evaluated for group in groups}) > 1
    rows = [header, ["---"] * len(header)]
    for group in groups:
        returns = _over_seeds([run.final(RETURN) for run in group.runs])
        steps = round(np.mean([run.record.timesteps for run in group.runs]))
        rows.append(
            [
                group.env,
                group.label,
                returns + " (evaluation)" * (mixed and group.runs[0].evaluated),
                *(_cost_cells(group) if with_costs else []),
                str(len(group.runs)),
                f"{steps:,}",
            ]
        )
    return "\n".join("| " + " | ".join(map(_escaped, row)) + " |" for row in rows)


def _cost_cells(group: Group) -> list[str]:
    def by_key(cells: dict[str, str]) -> str:
        return ", ".join(cell if key == "cost" and len(cells) == 1 else f"{key}: {cell}" for key, cell in cells.items())

    costs = {key: _over_seeds([run.final_cost(key) for run in group.runs]) for key in group.cost_keys}
    costs |= {
        key: "not measured" for run in group.runs for key in run.record.cost_limits if not run.verdict(key).is_measured
    }
    limits = {key: f"{limit:g}" for key, limit in group.runs[0].record.cost_limits.items()}
    within = sum(all(run.verdict(key).within for key in run.record.cost_limits) for run in group.runs)
    shares = [np.mean([run.share_over_limit(after) for run in group.runs]) for after in (0.0, 0.5)]
    return [
        by_key(costs) or _ABSENT,
        by_key(limits) or _ABSENT,
        f"{within} of {len(group.runs)}" if limits else _ABSENT,
        *(_ABSENT if np.isnan(x) else f"{x:.0%}" for x in shares),
    ]


def _over_seeds(values: list[float]) -> str:
    """The mean to three figures or more, and the sample's standard deviation to the same place."""
    mean = float(np.mean(values))
    if not math.isfinite(mean):
        return _ABSENT
    spread = [float(np.std(values, ddof=1))] if len(values) > 1 else []
    size = max([abs(mean), *spread])
    decimals = max(0, 2 - math.floor(math.log10(size))) if size else 0
    return " ± ".join(f"{number:.{decimals}f}" for number in (mean, *spread))


def _escaped(text: str) -> str:
    return re.sub(r"([\\|*<\[`$&]|(?<!\w)_)", r"\\\1", " ".join(text.split()))
