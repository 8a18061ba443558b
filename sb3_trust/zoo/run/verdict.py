"""Whether a run ended within its cost limits, by the judgement that ``CostLimitWarning`` rests on."""

import dataclasses
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_trust.constraints import Constraints


def constraints_of(model: BaseAlgorithm) -> Constraints | None:
    """What keeps the cost limits of a model or of its learner, if it has any."""
    return getattr(getattr(model, "learner", model), "constraints", None)


def verdict_of(model: BaseAlgorithm) -> dict[str, Any] | None:
    """The ``verdict`` field of ``run.json``; ``None`` for a model that keeps no limits."""
    constraints = constraints_of(model)
    verdicts = constraints.verdict() if constraints is not None else {}
    if not verdicts:
        return None
    return {
        "within_limits": all(each.within for each in verdicts.values()),
        "clearly_over": any(each.clearly_over for each in verdicts.values()),
        "costs": {key: dataclasses.asdict(each) for key, each in verdicts.items()},
    }


def describe_verdict(verdict: dict[str, Any]) -> str:
    """The verdict in one line."""
    if verdict["within_limits"]:
        opening = "Within the cost limit"
    elif verdict["clearly_over"]:
        opening = "OVER the cost limit"
    elif not all(each.get("is_measured", True) for each in verdict["costs"].values()):
        opening = "NOT MEASURED, because the env never reported a cost or no episode ended"
    else:
        opening = "Over the cost limit, by no more than chance may explain"
    costs = (
        f"{key!r} is {each['cost']:.3g} (standard error {each['error']:.2g}, limit {each['limit']:g})"
        for key, each in verdict["costs"].items()
    )
    return f"{opening}: {', '.join(costs)}"
