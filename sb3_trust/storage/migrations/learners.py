"""Migrations of the settings of algorithms without cost limits. An older model keeps learning as it did."""

import math

import numpy as np

from sb3_trust.storage.models import SavedModel


def leave_unscaled(saved: SavedModel) -> None:
    saved.attributes["auto_scale"] = False


def drop_absorbing_reward(saved: SavedModel) -> None:
    saved.attributes.pop("_absorbing_reward", None)


def keep_full_traces(saved: SavedModel) -> None:
    saved.attributes["retrace_lambda"] = 1.0


def share_beta(saved: SavedModel) -> None:
    """Format 1 has one β for all of Distral's tasks."""
    policy = saved.parameters["policy"]
    policy["task_scales"] = policy["beta"].new_ones(saved.attributes["n_tasks"], 1)


def size_acers_rewards(saved: SavedModel) -> None:
    if experience := saved.state.get("experience"):
        experience["reward_size"] = math.sqrt(experience.pop("sum_of_squared_rewards") / max(experience["n_steps"], 1))


def soft_q_from_2(saved: SavedModel) -> None:
    """These learners followed an env's masks without being asked to, and a model remembered that it had."""
    attributes = saved.attributes
    attributes["_reward_sizes"] = list(map(math.sqrt, attributes.pop("_reward_squares", ())))
    attributes["use_masking"] = attributes.get("use_masking") or saved.state.get("inputs", {}).get("is_masked", False)
    attributes.pop("backup_entropy", None)
    attributes["_best_repeated"] = math.inf  # its rewards were not recorded, so its values have no known limit


def freeze_normalization(saved: SavedModel) -> None:
    """Format 2 has only the mean and the deviation of the observations, so ``VecNormalize`` cannot go on from them."""
    inputs = saved.state.get("inputs", {})
    if statistics := inputs.get("statistics"):
        keys = None if "" in statistics else list(statistics)
        settings = {"training": False, "norm_reward": False, "clip_obs": inputs["clip"], "norm_obs_keys": keys}
        saved.attributes["_normalization"] = {
            "settings": settings | {"epsilon": 0.0},
            "observations": {
                key: {"mean": np.array(mean), "var": np.square(std), "count": saved.attributes["num_timesteps"] + 1}
                for key, (mean, std) in statistics.items()
            },
            "returns": {},
            "is_reshaped": inputs["is_reshaped"],
        }
