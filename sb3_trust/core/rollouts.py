"""The loop that steps the envs for every on-policy algorithm."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_trust._guards import require_finite, require_rewards
from sb3_trust.core.acting import Actor
from sb3_trust.core.algorithm import TrustAlgorithm
from sb3_trust.ops.observations import Obs, assign_obs, index_obs, map_obs
from sb3_trust.units.normalization import raw_obs, require_finite_before_clipping, undoable_normalizer

#: Sees the ``infos``, ``dones`` and ``rewards`` of every step, before the callbacks do.
StepObserver = Callable[[list[dict[str, Any]], np.ndarray, np.ndarray], object]


@dataclass
class Rollout:
    """Consecutive steps of every env. Arrays are (n_steps, n_envs, ...) unless they say otherwise."""

    observations: Obs
    #: As sampled: Box actions are not clipped.
    actions: np.ndarray
    #: The env's own, with no bootstrap added.
    rewards: np.ndarray
    episode_starts: np.ndarray
    #: The episode ended, for any reason.
    dones: np.ndarray
    #: It ended at a time limit, so its final observation still has a value.
    truncated: np.ndarray
    #: (dones.sum(), ...): the true last observation of each episode, in the order of ``np.nonzero(dones)``
    final_observations: Obs
    #: (n_envs, ...): where the next rollout starts
    last_observations: Obs
    #: (n_steps, n_envs, n_choices): the actions that were allowed, where the model follows masks
    masks: np.ndarray | None = None
    #: (n_steps + 1, n_envs, ...): the observations before ``VecNormalize``, where a source of rewards needs them
    raw_observations: Obs | None = None

    def next_observations(self) -> Obs:
        """What each step led to. At an episode's end that is its final observation, not the next one's first."""
        following = map_obs(
            lambda steps, last: np.concatenate([steps[1:], last[None]]), self.observations, self.last_observations
        )
        assign_obs(following, self.dones, self.final_observations)
        return following


def is_watched(callback: BaseCallback) -> bool:
    """Whether a user gave a callback. SB3 wraps ``None`` in one that does nothing."""
    return type(callback) is not ConvertCallback or callback.callback is not None


def env_actions(model: TrustAlgorithm) -> Callable[[np.ndarray], np.ndarray]:
    """The map from sampled actions to those that the env gets."""
    space = model.action_space
    if not isinstance(space, spaces.Box):
        return lambda actions: actions
    if model.policy.squash_output:
        return model.policy.unscale_action
    low, high = space.low[None], space.high[None]
    return lambda actions: np.minimum(np.maximum(actions, low), high)


def collect_rollout(
    model: TrustAlgorithm,
    env: VecEnv,
    callback: BaseCallback,
    actor: Actor,
    n_steps: int,
    *,
    observer: StepObserver | None = None,
    normalizer: VecNormalize | None = None,
) -> Rollout | None:
    """Step every env ``n_steps`` times. The caller runs ``on_rollout_start`` before and ``on_rollout_end`` after.

    :param model: its step count, last observation and episode statistics are kept up to date
    :param actor: samples the actions
    :param normalizer: keep observations and rewards as they were before this, as replay needs
    :return: ``None`` if a callback stopped training
    """
    assert model._last_obs is not None and model._last_episode_starts is not None
    n_envs = env.num_envs
    to_env = env_actions(model)
    require_finite("observation", model._last_obs)
    clipper = model.get_vec_normalize_env()
    require_finite_before_clipping(clipper, stepped=False)
    first = raw_obs(model._last_obs, normalizer)
    observations = map_obs(lambda part: np.empty((n_steps + 1, *part.shape), part.dtype), first)
    assign_obs(observations, 0, first)
    all_actions, finals, go_on = [], [], True
    all_rewards = np.empty((n_steps, n_envs), np.float32)
    boundaries = np.empty((n_steps + 1, n_envs), bool)
    boundaries[0] = model._last_episode_starts
    truncated = np.zeros((n_steps, n_envs), bool)
    callback.update_locals({"self": model, "env": env, "callback": callback, "n_rollout_steps": n_steps})
    has_callback = is_watched(callback)
    undone = None if model._reward_source is None else undoable_normalizer(model)
    raws = [map_obs(np.array, raw_obs(model._last_obs, undone))] if undone is not None and undone.norm_obs else []
    masking, masks, all_masks = model._masking.env, None, []
    stepped = env if masking is None else masking
    # A new first layer cannot read raw observations until this rollout has shown their scale.
    scaling = model._scaling
    is_blind = scaling.is_waiting

    for step in range(n_steps):
        is_blind = is_blind and (bool(step and not has_callback) or scaling.hides(model._scaled_layers()))
        if masking is not None:
            all_masks.append(masks := masking.read())
        actions = actor(scaling.blank(model._last_obs) if is_blind else model._last_obs, masks)
        clipped_actions = to_env(actions)
        new_obs, rewards, dones, infos = stepped.step(clipped_actions)
        model.num_timesteps += n_envs
        require_finite("observation", new_obs)
        if clipper is not None:
            require_finite_before_clipping(clipper)
        if observer is not None:
            observer(infos, dones, rewards)
        if has_callback:
            shown = {"n_steps": step, "actions": actions, "clipped_actions": clipped_actions, "new_obs": new_obs}
            callback.update_locals({**shown, "rewards": rewards, "dones": dones, "infos": infos, **actor.locals})
            go_on = callback.on_step()
            actor.refresh()
        # The envs have stepped even if training stops here, and a later `learn()` must act on where they now are.
        model._last_obs, model._last_episode_starts = new_obs, dones  # type: ignore[assignment]
        for index in dones.nonzero()[0].tolist():
            info = infos[index]
            model._update_info_buffer([info], dones[index : index + 1])
            final = info.get("terminal_observation")
            if final is None:
                final = index_obs(raw_obs(new_obs, normalizer), index)
            else:
                require_finite("final observation", final)
                truncated[step, index] = info.get("TimeLimit.truncated", False)
                final = final if normalizer is None else normalizer.unnormalize_obs(final)
            finals.append(map_obs(np.array, final))
        if not go_on:
            return None
        assign_obs(observations, step + 1, new_obs if normalizer is None else raw_obs(new_obs, normalizer))
        all_actions.append(actions)
        if raws:
            raws.append(map_obs(np.array, raw_obs(new_obs, undone)))
        all_rewards[step] = rewards if normalizer is None else normalizer.old_reward
        boundaries[step + 1] = dones

    require_rewards(all_rewards)
    model._masking.check(env, infos)
    final_observations = map_obs(lambda part: np.empty((len(finals), *part.shape[2:]), part.dtype), observations)
    for row, final in enumerate(finals):
        assign_obs(final_observations, row, final)
    return Rollout(
        observations=index_obs(observations, slice(n_steps)),
        actions=np.array(all_actions),
        rewards=all_rewards,
        episode_starts=boundaries[:-1],
        dones=boundaries[1:],
        truncated=truncated,
        final_observations=final_observations,
        last_observations=index_obs(observations, n_steps),
        masks=np.array(all_masks) if all_masks else None,
        raw_observations=map_obs(lambda *steps: np.stack(steps), *raws) if raws else None,
    )
