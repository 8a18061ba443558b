"""Undo ``VecNormalize`` for replay, which normalises stored steps anew with the statistics of the day."""

from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_trust.common.observations import Obs


def undoable_normalizer(model: BaseAlgorithm) -> VecNormalize | None:
    """The model's ``VecNormalize``, unless a wrapper outside it, such as ``VecFrameStack``, changes what it normalised.

    Replay then holds the observations as the policy saw them.
    """
    normalizer = model.get_vec_normalize_env()
    if normalizer is None or not normalizer.norm_obs:
        return normalizer
    inner, outer = normalizer.observation_space, model.observation_space
    if isinstance(inner, spaces.Dict) and isinstance(outer, spaces.Dict):
        unchanged = all(inner[key] == outer.get(key) for key in normalizer.norm_obs_keys or ())
    else:
        unchanged = inner == outer
    return normalizer if unchanged else None


def raw_obs(obs: Obs, normalizer: VecNormalize | None) -> Obs:
    """The envs' present observation ``obs``, without the normalisation."""
    if normalizer is None or not normalizer.norm_obs:
        return obs
    if isinstance(obs, dict):
        # The other keys may have been transposed since VecNormalize saw them.
        return obs | {key: normalizer.old_obs[key] for key in normalizer.norm_obs_keys or ()}
    return normalizer.old_obs
