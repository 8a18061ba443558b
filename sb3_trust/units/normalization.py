"""See past ``VecNormalize``: replay keeps raw steps and normalises them anew, and the guards check raw numbers."""

from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_trust._guards import require_finite
from sb3_trust.ops.observations import Obs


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


def require_finite_before_clipping(normalizer: VecNormalize | None, stepped: bool = True) -> None:
    """Check the last step or reset as the envs gave it. Frozen statistics would clip an infinity to a plain number."""
    if normalizer is not None and not normalizer.training:
        require_finite("observation", normalizer.old_obs)
        if stepped:
            require_finite("reward", normalizer.old_reward)


def raw_obs(obs: Obs, normalizer: VecNormalize | None) -> Obs:
    """The envs' present observation ``obs``, without the normalisation."""
    if normalizer is None or not normalizer.norm_obs:
        return obs
    if isinstance(obs, dict):
        # The other keys may have been transposed since VecNormalize saw them.
        return obs | {key: normalizer.old_obs[key] for key in normalizer.norm_obs_keys or ()}
    return normalizer.old_obs
