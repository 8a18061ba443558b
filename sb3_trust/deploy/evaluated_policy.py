"""Let a model, a policy or a plain function act on the envs of an evaluation as it would in training."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_trust._alerts import warn
from sb3_trust.core.acting import Actor, noise_is_due
from sb3_trust.core.masks import has_masks
from sb3_trust.core.rollouts import env_actions
from sb3_trust.fast.stock import actor_layers
from sb3_trust.ops.observations import Obs, index_obs
from sb3_trust.units.inputs import algorithm_of, by_key, has_seen_observations, inputs_of

#: From the envs' observations, which of them start an episode, and any masks, to the actions that the envs take.
Act = Callable[[Obs, np.ndarray, np.ndarray | None], np.ndarray]


def as_policy(model: Any) -> Any:
    """The object with ``predict``, or the function, that ``model`` stands for."""
    if inspect.ismethod(model) and model.__name__ == "predict":
        return model.__self__
    if not (hasattr(model, "predict") or callable(model)) or inspect.isclass(model):
        raise TypeError(f"model must be an object with SB3's predict(), or a function of an observation, not {model!r}")
    return model


def follows_masks(model: Any, env: VecEnv) -> bool:
    """Whether the policy would be given this env's action masks in training. A function must ask for them by name."""
    if not isinstance(env.action_space, spaces.Discrete | spaces.MultiDiscrete):
        return False
    learner: Any = getattr(model, "learner", model) if isinstance(model, BaseAlgorithm) else model
    if not _takes_masks(getattr(learner, "predict", learner)):
        return False
    learner = algorithm_of(learner)
    if getattr(learner, "use_masking", True) or inputs_of(model).is_masked:
        return True
    # The soft Q-learners follow an env's `action_masks()` method without being told to.
    return hasattr(learner.policy, "_predict_logits") and has_masks(env)


def _takes_masks(function: Callable[..., Any]) -> bool:
    return "action_masks" in inspect.signature(function).parameters


@contextmanager
def models_statistics(model: Any, env: VecEnv) -> Iterator[Callable[[Obs], Obs]]:
    """Show the model observations under its own ``VecNormalize`` statistics, and keep all statistics from moving.

    :return: what is left to apply to the env's observations
    """
    inputs, normalizer = inputs_of(model), unwrap_vec_normalize(env)
    if normalizer is None:
        fits = inputs.fits(env.observation_space) and not inputs.is_reshaped
    else:
        fits = inputs.fits(normalizer.observation_space)
    if not fits:
        raise ValueError(
            f"The model's VecNormalize statistics do not fit the env's observations, {env.observation_space}. "
            "Wrap the env as in training, with a VecNormalize in the same place; it will use the model's statistics."
        )
    if normalizer is None:
        yield inputs.normalize if inputs.statistics else lambda obs: obs
        return
    if normalizer.norm_obs and not inputs.statistics and not has_seen_observations(normalizer):
        warn(
            "The env's VecNormalize has no statistics yet, and the model has none of its own. "
            "If the model was trained under VecNormalize, use VecNormalize.load().",
        )
    # The wrapper may lie beneath others that need normalised observations, so it is the one to apply them.
    was_training, normalizer.training = normalizer.training, False
    if inputs.statistics:
        vars(normalizer)["normalize_obs"] = inputs.normalize
    try:
        yield lambda obs: obs
    finally:
        normalizer.training = was_training
        vars(normalizer).pop("normalize_obs", None)


def make_act(model: Any, env: VecEnv, deterministic: bool) -> Act:
    if not hasattr(model, "predict"):
        return _FunctionActs(model, env.action_space)
    if _has_fast_route(model, env):
        model.policy.set_training_mode(False)
        actor, to_env = Actor(model.policy, deterministic=deterministic), env_actions(model)
        return lambda obs, starts, masks: to_env(actor(obs, masks))
    return _PredictActs(model, deterministic)


def _has_fast_route(model: Any, env: VecEnv) -> bool:
    """Whether the actor that collects rollouts in NumPy gives what ``predict`` would, at a fraction of its cost."""
    if not (isinstance(model, BaseAlgorithm) and isinstance(model.policy, ActorCriticPolicy)):
        return False

    def layout(space: spaces.Space) -> dict[str, Any]:
        return {key: (type(part), part.shape) for key, part in by_key(space).items()}

    predicts = [owner.predict for owner in (model, getattr(model, "learner", model), model.policy)]
    return (
        getattr(model, "fast_path", True)
        and not model.use_sde
        and all(_is_the_librarys(predict) for predict in predicts)
        and layout(model.observation_space) == layout(env.observation_space)
        and actor_layers(model.policy) is not None
    )


def _is_the_librarys(method: Any) -> bool:
    return inspect.ismethod(method) and method.__module__.startswith(("sb3_trust.", "stable_baselines3."))


class _PredictActs:
    """Calls ``predict``, and carries a recurrent policy's state."""

    def __init__(self, model: Any, deterministic: bool) -> None:
        self._model, self._deterministic = model, deterministic
        self._redraws_noise = getattr(model, "use_sde", False) and not deterministic
        self._state, self._step = None, 0

    def __call__(self, obs: Obs, starts: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        model = self._model
        # gSDE redraws its noise in training. `predict` alone keeps one draw for ever, which is another policy.
        if self._redraws_noise and (starts.any() or noise_is_due(self._step, getattr(model, "sde_sample_freq", -1))):
            getattr(model, "policy", model).reset_noise(len(starts))
        self._step += 1
        options = {} if masks is None else {"action_masks": masks}
        actions, self._state = model.predict(
            obs, state=self._state, episode_start=starts, deterministic=self._deterministic, **options
        )
        return actions


class _FunctionActs:
    """Calls a function on each env's observation."""

    def __init__(self, function: Callable[..., Any], space: spaces.Space) -> None:
        self._function, self._space = function, space

    def __call__(self, obs: Obs, starts: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        actions = np.empty((len(starts), *(self._space.shape or ())), self._space.dtype)
        for row in range(len(starts)):
            options = {} if masks is None else {"action_masks": masks[row]}
            actions[row] = self._checked(self._function(index_obs(obs, row), **options))
        return actions

    def _checked(self, returned: Any) -> np.ndarray:
        if isinstance(returned, tuple) and len(returned) == 2 and returned[1] is None:
            returned = returned[0]  # `predict` gives the action and a state
        action, space = np.asarray(returned), self._space
        is_valid = action.dtype.kind in "biuf" and action.size == math.prod(space.shape or ())
        if is_valid and action.dtype.kind == "f":
            is_valid = np.isfinite(action).all() and (isinstance(space, spaces.Box) or not (action % 1).any())
        if not is_valid:
            raise ValueError(f"The policy returned {returned!r}, which is not one action of {space}")
        return action.reshape(space.shape or ())
