"""Migrations of the algorithms that limit costs."""

import math

import numpy as np

from sb3_trust.storage.models import SavedModel


def _constraints_from_1(saved: SavedModel) -> None:
    """Format 1's averages say nothing about ages, so the life table starts with the next rollout."""
    old, scatter = vars(saved.attributes.pop("_cost_tracker")), vars(saved.attributes.pop("_cost_scatter"))
    del saved.attributes["_cost_estimator"]
    tracker = {
        "keys": old["keys"],
        "required": old["required"],
        "recent_episodes": list(old["recent_episodes"]),
        "totals": old["totals"].tolist(),
        "running": np.column_stack([old["ages"], old["_running"]]).tolist(),
        "ever_seen": sorted(old["_ever_seen"]),
        "counts": [old["_n_steps"], old["_n_episodes"]],
    }
    estimates = [costs.tolist() for costs in scatter["_previous"] if np.isfinite(costs).all()]
    estimator: dict[str, list] = {"table": [], "periods": [], "episodes": []}
    state = {"tracker": tracker, "estimator": estimator, "estimates": estimates, "verdict": {}}
    saved.state["constraints"] = state | {"n_updates": scatter["_n_updates"]}


def cpo_from_1(saved: SavedModel) -> None:
    _constraints_from_1(saved)
    # The integral terms were in the costs' units, and are now the logarithms of factors.
    limit, keys = saved.attributes["cost_limit"], saved.state["constraints"]["tracker"]["keys"]
    limits = [limit[key] if isinstance(limit, dict) else limit for key in keys]
    terms = zip(saved.attributes.pop("_feedback"), limits, strict=False)
    saved.attributes["_integrals"] = [math.log1p(max(term, 0) / limit) if limit else 0.0 for term, limit in terms]
    del saved.attributes["_free_steps"]


def ppo_lagrangian_from_1(saved: SavedModel) -> None:
    _constraints_from_1(saved)
    if units := saved.attributes["_value_units"]:  # they were the costs' alone
        units.insert(0, 0.0)


def split_tracker(saved: SavedModel) -> None:
    """The ledger also holds past episodes and the returns of those under way, which were not saved."""
    if (state := saved.state.get("constraints")) is not None:
        old = state.pop("tracker")
        running = [[age, 0.0, *costs] for age, *costs in old["running"]]
        state["ledger"] = {"keys": old["keys"], "recent": old["recent_episodes"], "totals": old["totals"]}
        state["ledger"] |= {"running": running, "time": 0, "episodes": []}
        state["check"] = {"required": old["required"], "reported": old["ever_seen"], "counts": old["counts"]}


def merge_controllers(saved: SavedModel) -> None:
    """Gains that a user gave drove another controller, whose integral term was the multiplier and not its logarithm."""
    attributes = saved.attributes
    attributes.pop("_step_share", None)
    if any(attributes[name] is not None for name in ("pid_kp", "pid_ki", "pid_kd")):
        attributes["_integrals"] = list(map(math.log1p, attributes["_integrals"]))
    for name in ("pid_kp", "pid_ki", "pid_kd"):
        if attributes[name] is None:
            del attributes[name]


def forget_recent_costs(saved: SavedModel) -> None:
    """The multipliers now remember excesses in their place."""
    saved.state["multipliers"]["recent"] = []
