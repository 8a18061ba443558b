"""The loop that steps the envs for every on-policy algorithm."""

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_trust._guards import require_finite, require_rewards
from sb3_trust.core.acting import Actor
from sb3_trust.core.algorithm import TrustAlgorithm
from sb3_trust.core.rollouts import Rollout, StepObserver, env_actions, is_watched
from sb3_trust.ops.observations import assign_obs, index_obs, map_obs
from sb3_trust.units.normalization import raw_obs, require_finite_before_clipping, undoable_normalizer


class RolloutCollector(TrustAlgorithm):
    """An algorithm that steps its envs in rollouts of a fixed length."""

    def _collect_rollout(
        self,
        env: VecEnv,
        callback: BaseCallback,
        actor: Actor,
        n_steps: int,
        *,
        observer: StepObserver | None = None,
        normalizer: VecNormalize | None = None,
    ) -> Rollout | None:
        """Step every env ``n_steps`` times. The caller runs ``on_rollout_start`` before and ``on_rollout_end`` after.

        :param actor: samples the actions
        :param normalizer: keep observations and rewards as they were before this, as replay needs
        :return: ``None`` if a callback stopped training
        """
        assert self._last_obs is not None and self._last_episode_starts is not None
        n_envs = env.num_envs
        to_env = env_actions(self)
        require_finite("observation", self._last_obs)
        clipper = self.get_vec_normalize_env()
        require_finite_before_clipping(clipper, stepped=False)
        first = raw_obs(self._last_obs, normalizer)
        observations = map_obs(lambda part: np.empty((n_steps + 1, *part.shape), part.dtype), first)
        assign_obs(observations, 0, first)
        all_actions, finals, go_on = [], [], True
        all_rewards = np.empty((n_steps, n_envs), np.float32)
        boundaries = np.empty((n_steps + 1, n_envs), bool)
        boundaries[0] = self._last_episode_starts
        truncated = np.zeros((n_steps, n_envs), bool)
        callback.update_locals({"self": self, "env": env, "callback": callback, "n_rollout_steps": n_steps})
        has_callback = is_watched(callback)
        undone = None if self._reward_source is None else undoable_normalizer(self)
        raws = [map_obs(np.array, raw_obs(self._last_obs, undone))] if undone is not None and undone.norm_obs else []
        masking, masks, all_masks = self._masking.env, None, []
        stepped = env if masking is None else masking
        # A new first layer cannot read raw observations until this rollout has shown their scale.
        scaling = self._scaling
        is_blind = scaling.is_waiting

        for step in range(n_steps):
            is_blind = is_blind and (bool(step and not has_callback) or scaling.hides(self._scaled_layers()))
            if masking is not None:
                all_masks.append(masks := masking.read())
            actions = actor(scaling.blank(self._last_obs) if is_blind else self._last_obs, masks)
            clipped_actions = to_env(actions)
            new_obs, rewards, dones, infos = stepped.step(clipped_actions)
            self.num_timesteps += n_envs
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
            self._last_obs, self._last_episode_starts = new_obs, dones  # type: ignore[assignment]
            for index in dones.nonzero()[0].tolist():
                info = infos[index]
                self._update_info_buffer([info], dones[index : index + 1])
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
        self._masking.check(env, infos)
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
