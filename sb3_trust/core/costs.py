"""Cost limits, and the costs that steps report in their ``info``."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv

from sb3_trust._guards import require_finite

CostLimit = float | Mapping[str, float]

DEFAULT_KEY = "cost"
DEFAULT_LIMIT = 25.0
_ADDED_BY_SB3 = {"TimeLimit.truncated", "terminal_observation", "episode"}


def limits_by_key(cost_limit: CostLimit) -> dict[str, float]:
    limits = dict(cost_limit) if isinstance(cost_limit, Mapping) else {DEFAULT_KEY: cost_limit}
    if not limits or not all(
        isinstance(key, str) and isinstance(limit, Real) and not isinstance(limit, bool) and limit > -math.inf
        for key, limit in limits.items()
    ):
        raise ValueError(f"cost_limit must be a number, or a dict from info keys to numbers, not {cost_limit!r}")
    return {key: float(limit) for key, limit in limits.items()}


def worst_violation(costs: Mapping[str, float], limits: Mapping[str, float]) -> float:
    """The worst excess as a share of its limit's size, or as it is where the limit is 0; 0 within all limits."""
    return max(
        [0.0, *((costs[key] - limit) / (abs(limit) or 1.0) for key, limit in limits.items() if costs[key] > limit)]
    )


def declared_limit(env: VecEnv | None) -> CostLimit | None:
    """The env's ``metadata["cost_limit"]``. ``VecNormalize`` and ``SubprocVecEnv`` drop it from their own metadata."""
    return None if env is None else env.get_attr("metadata", [0])[0].get("cost_limit")


def read_cost(info: Mapping[str, Any], key: str) -> float:
    """A step's cost; 0 if it reports none."""
    cost = info.get(key, 0.0)
    if type(cost) is not float:
        array = np.asarray(cost.tolist() if isinstance(cost, th.Tensor) else cost)
        if array.size != 1 or array.dtype.kind not in "biuf":
            raise ValueError(
                f"The cost info[{key!r}] must be one number, not {cost!r}. "
                "Give several costs a key each, and pass cost_limit as a dict."
            )
        cost = float(array.item())
    if not math.isfinite(cost):
        require_finite(f"cost info[{key!r}]", cost)
    return cost


def describe_missing(missing: Sequence[str], seen: set[str]) -> str:
    others = ", ".join(map(repr, sorted(seen - _ADDED_BY_SB3, key=str))) or "no key"
    return f"{', '.join(map(repr, missing))}, which no step has reported (seen: {others})"
