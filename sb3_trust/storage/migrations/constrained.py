"""Migrations of the algorithms that limit costs."""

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
    saved.state["constraints"] = {"tracker": tracker, "estimates": estimates, "n_updates": scatter["_n_updates"]}


def cpo_from_1(saved: SavedModel) -> None:
    _constraints_from_1(saved)
    saved.state["feedback"] = saved.attributes.pop("_feedback")
    del saved.attributes["_free_steps"]


def ppo_lagrangian_from_1(saved: SavedModel) -> None:
    _constraints_from_1(saved)
    if units := saved.attributes["_value_units"]:  # they were the costs' alone
        units.insert(0, 0.0)
