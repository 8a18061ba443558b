"""What a certificate tests: the limits, and the most that an episode can cost."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stable_baselines3.common.vec_env import VecEnv

from sb3_trust.core.costs import CostLimit, declared_limit, limits_by_key
from sb3_trust.core.hyperparameters import FINITE
from sb3_trust.deploy.episodes import Episode
from sb3_trust.deploy.policy import Policy
from sb3_trust.envs.wrappers import declared_maxima

#: The share by which a sum of float32 costs may pass a threshold through rounding alone.
ROUNDING = 1e-7


def limits_for(policy: Policy, env: VecEnv, cost_limit: CostLimit | None = None) -> dict[str, float]:
    """The limits that were given, else the policy's, else those in the env's metadata, else none."""
    if cost_limit is None:
        cost_limit = policy.limits or declared_limit(env)
    return {} if cost_limit is None else limits_by_key(cost_limit)


@dataclass(frozen=True)
class Terms:
    limits: dict[str, float]
    #: For the keys where it is known.
    maxima: dict[str, float]
    #: The env's ``EpisodeBudget`` for each key that has one.
    budgets: dict[str, float]
    #: Where the env itself asks for more than is tested.
    notes: list[str]

    @classmethod
    def of(cls, policy: Policy, env: VecEnv, cost_limit: CostLimit | None, max_cost: CostLimit | None) -> "Terms":
        limits, metadata = limits_for(policy, env, cost_limit), env.get_attr("metadata")
        if not any(map(math.isfinite, limits.values())):
            raise ValueError("Neither the model nor the env has a finite cost limit: pass cost_limit to certify")
        budgets, asked = dict(metadata[0].get("cost_budgets", {})), declared_limit(env)
        stricter = {} if cost_limit is not None or asked is None else limits_by_key(asked)
        stricter = {key: limit for key, limit in stricter.items() if limit < limits.get(key, math.inf)}
        if budgets and "overrun" in stricter:
            # An env's own limit is only a default, but the user wrote this risk.
            limits["overrun"] = stricter.pop("overrun")
        notes = [
            f"The env declares a limit of {limit:g} for {key!r}. The policy's own limits were tested instead."
            for key, limit in stricter.items()
        ]
        declared = [declared_maxima(each) for each in metadata]
        maxima = {key: max(each[key] for each in declared) for key in limits if all(key in each for each in declared)}
        if max_cost is not None:
            maxima |= max_cost if isinstance(max_cost, Mapping) else dict.fromkeys(limits, max_cost)
        for key, maximum in maxima.items():
            if key not in limits:
                raise ValueError(f"max_cost names {key!r}, but the limits are on {', '.join(map(repr, limits))}")
            FINITE.check("max_cost", maximum)
        return cls(limits, {key: float(maximum) for key, maximum in maxima.items()}, budgets, notes)

    @property
    def keys(self) -> list[str]:
        """The costs to add up."""
        return list(self.limits | self.budgets)

    def sources(self, key: str) -> list[str]:
        """The keys that steps must report, for this one to count."""
        return [key, *self.budgets] if key == "overrun" else [key]

    def check(self, episode: Episode, info: Mapping[str, Any]) -> None:
        for key, maximum in self.maxima.items():
            if episode.costs[key] > maximum + ROUNDING * abs(maximum):
                raise ValueError(
                    f"An episode's {key!r} came to {episode.costs[key]:g}, but max_cost is {maximum:g}. "
                    "max_cost must be the most that a whole episode can cost."
                )
