"""Migrations of the settings of algorithms without cost limits. An older model keeps learning as it did."""

import math

from sb3_trust.storage.models import SavedModel


def leave_unscaled(saved: SavedModel) -> None:
    saved.attributes["auto_scale"] = False


def drop_absorbing_reward(saved: SavedModel) -> None:
    saved.attributes.pop("_absorbing_reward", None)


def keep_full_traces(saved: SavedModel) -> None:
    saved.attributes["retrace_lambda"] = 1.0


def size_acers_rewards(saved: SavedModel) -> None:
    if experience := saved.state.get("experience"):
        experience["reward_size"] = math.sqrt(experience.pop("sum_of_squared_rewards") / max(experience["n_steps"], 1))


def soft_q_from_2(saved: SavedModel) -> None:
    """These learners followed an env's masks without being asked to, and a model remembered that it had."""
    attributes = saved.attributes
    attributes["_reward_sizes"] = list(map(math.sqrt, attributes.pop("_reward_squares", ())))
    attributes["use_masking"] = attributes.get("use_masking") or saved.state.get("inputs", {}).get("is_masked", False)
    attributes.pop("backup_entropy", None)
