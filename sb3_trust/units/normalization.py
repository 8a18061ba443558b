"""See past ``VecNormalize``: replay keeps raw steps and normalises them anew, and the guards check raw numbers."""

from typing import Any

from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_trust._guards import require_finite
from sb3_trust.ops.observations import Obs

_SETTINGS = "training", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon", "norm_obs_keys"


def observation_normalizer(env: VecEnv | None) -> VecNormalize | None:
    """The env's ``VecNormalize``, if it has one that scales observations."""
    normalizer = unwrap_vec_normalize(env)  # type: ignore[arg-type]
    return normalizer if normalizer is not None and normalizer.norm_obs else None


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


def _moments(normalizer: VecNormalize) -> dict[str, RunningMeanStd]:
    """Those of each normalised key of the observations. A single array has the key ``""``."""
    return normalizer.obs_rms if isinstance(normalizer.obs_rms, dict) else {"": normalizer.obs_rms}


def has_seen_observations(normalizer: VecNormalize) -> bool:
    return normalizer.norm_obs and any(moments.count >= 1 for moments in _moments(normalizer).values())


def normalization_state(model: BaseAlgorithm) -> dict[str, Any] | None:
    """All that the model's ``VecNormalize`` knows, as plain data, if the policy depends on one."""
    if (normalizer := observation_normalizer(model.env)) is None:
        return None
    return {
        "settings": {name: getattr(normalizer, name) for name in _SETTINGS},
        "observations": {key: dict(vars(moments)) for key, moments in _moments(normalizer).items()},
        "returns": dict(vars(normalizer.ret_rms)),
        "is_reshaped": undoable_normalizer(model) is None,
    }


def with_normalization(env: VecEnv, state: dict[str, Any] | None) -> VecEnv:
    """``env`` under the ``VecNormalize`` of ``state``. One that the env has already is filled in only if it is new."""
    normalizer = unwrap_vec_normalize(env)
    if state is None:
        return env
    if normalizer is None:
        if state["is_reshaped"]:
            raise ValueError(
                "The model was trained under a VecNormalize inside another wrapper, such as VecFrameStack. Wrap this "
                "env in the same way. A new VecNormalize is given the model's statistics."
            )
        env = normalizer = VecNormalize(env, **state["settings"])
    elif not normalizer.norm_obs or _moments(normalizer).keys() != state["observations"].keys():
        raise ValueError(
            "The env's VecNormalize scales other observations than the one that the model was trained under"
        )
    if not has_seen_observations(normalizer):
        for key, moments in _moments(normalizer).items():
            vars(moments).update(state["observations"][key])
        vars(normalizer.ret_rms).update(state["returns"])
        normalizer.clip_obs, normalizer.epsilon = state["settings"]["clip_obs"], state["settings"]["epsilon"]
    return env
