"""The part of the contract that holds for every algorithm on SB3's ``OffPolicyAlgorithm``."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutReturn
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.her.her_replay_buffer import HerReplayBuffer

from sb3_trust._guards import finite_gradients, require_finite, require_rewards
from sb3_trust.core.algorithm import TrustAlgorithm
from sb3_trust.core.demo_replay import draw_batches
from sb3_trust.core.hyperparameters import BELOW_ONE, FLAG, NON_NEGATIVE, POSITIVE_INT, UNIT, Rule, integer, number
from sb3_trust.core.replay import (
    BaseTrustBuffer,
    ReplayBatch,
    TrustReplayBuffer,
    choose_buffer_class,
    end_episodes,
    holds_enough,
)
from sb3_trust.core.replay_loop import ReplayLoop
from sb3_trust.ops.observations import Obs, assign_obs, map_obs
from sb3_trust.storage.files import PathOrStream
from sb3_trust.units.normalization import raw_obs, require_finite_before_clipping, undoable_normalizer

SelfOffPolicy = TypeVar("SelfOffPolicy", bound="TrustOffPolicyAlgorithm")

_COUNT_AND_UNIT = Rule(
    "a tuple such as (4, 'step') or (1, 'episode')",
    lambda value: isinstance(value, tuple) and len(value) == 2 and POSITIVE_INT.accepts(value[0]),
)


class TrustOffPolicyAlgorithm(TrustAlgorithm, ReplayLoop):
    """Keeps bad numbers and joined episodes out of the replay buffer, and trains only once that holds enough.

    A subclass puts its update in ``_train``. Listed before one of SB3's algorithms, as in
    ``class X(TrustOffPolicyAlgorithm, SAC, ReplayLoop)``, it runs that algorithm's update.
    """

    replay_buffer: ReplayBuffer
    # The oldest SB3 has no such attribute.
    n_steps = 1
    _needs_next_masks = True
    #: Steps that ``_sample_batches`` mixes into every batch, and their share of it. They are not saved.
    _demonstration_buffer: TrustReplayBuffer | None = None
    demonstration_share = 0.25

    _rules: ClassVar[dict[str, Rule]] = {
        "buffer_size": POSITIVE_INT,
        "learning_starts": NON_NEGATIVE,
        "batch_size": POSITIVE_INT,
        "tau": number("a number above 0 and at most 1", lambda tau: 0 < tau <= 1),
        "gamma": UNIT,
        "train_freq": POSITIVE_INT | _COUNT_AND_UNIT,
        "gradient_steps": integer(-1),
        "n_steps": POSITIVE_INT,
        "optimize_memory_usage": FLAG,
        "demonstration_share": BELOW_ONE,
    }

    def _check_hyperparameters(self) -> None:
        super()._check_hyperparameters()
        if hasattr(self, "observation_space"):
            self._check_buffer_settings()

    def _check_buffer_settings(self) -> None:
        buffer_class = choose_buffer_class(self.replay_buffer_class, self.observation_space)
        if self.n_steps > 1 and not issubclass(buffer_class, TrustReplayBuffer):
            raise ValueError(f"n_steps={self.n_steps} needs the default replay_buffer_class, which sums the rewards")
        if self.optimize_memory_usage and isinstance(self.observation_space, spaces.Dict):
            raise ValueError("optimize_memory_usage does not work with Dict observations")
        if self.optimize_memory_usage and self.buffer_size < 2 * self.n_envs:
            raise ValueError(f"optimize_memory_usage needs a buffer_size of at least {2 * self.n_envs}: 2 for each env")

    def _setup_model(self) -> None:
        super()._setup_model()
        self._attach_replay_buffer()
        if self.n_envs > 1 and self.train_freq.unit.value == "episode":  # type: ignore[union-attr]
            raise ValueError(f"train_freq can count episodes only with one env, not with {self.n_envs}")

    def _attach_replay_buffer(self) -> None:
        """Tell the buffer what may have changed since it was made, or saved."""
        self._undone = undoable_normalizer(self)
        if isinstance(self.replay_buffer, BaseTrustBuffer):
            self.replay_buffer.normalizes_observations = self._undone is not None
        if isinstance(self.replay_buffer, HerReplayBuffer):
            self.replay_buffer.env = self.env
        elif isinstance(self.replay_buffer, TrustReplayBuffer):
            self.replay_buffer.n_steps, self.replay_buffer.gamma = self.n_steps, self.gamma

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_undone", "_demonstration_buffer"]

    def learn(
        self: SelfOffPolicy,
        total_timesteps: int = 100_000,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfOffPolicy:
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        if self.replay_buffer.n_envs != self.n_envs:
            raise ValueError(
                f"The replay buffer holds the steps of {self.replay_buffer.n_envs} envs, but the model has "
                f"{self.n_envs}. Load the model with as many envs as the buffer."
            )
        self._attach_replay_buffer()
        resets = reset_num_timesteps or self._last_obs is None
        if resets:
            end_episodes(self.replay_buffer)
        setup = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        require_finite("observation", self._last_obs)
        require_finite_before_clipping(self._vec_normalize_env, stepped=False)
        if resets:
            self._last_original_obs = map_obs(np.array, raw_obs(self._last_obs, self._undone))
        return setup

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, *args: Any, **kwargs: Any) -> RolloutReturn:
        rollout = super().collect_rollouts(self._masking.env or env, callback, *args, **kwargs)
        if not rollout.continue_training:
            # SB3 drops the step at which a callback stops it, and would go on from the observation before that step.
            step = callback.locals
            self._update_info_buffer(step["infos"], step["dones"])
            names = ("replay_buffer", "buffer_actions", "new_obs", "rewards", "dones", "infos")
            self._store_transition(*(step[name] for name in names))
            self._episode_num += int(step["dones"].sum())
        return rollout

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Obs,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        # SB3's version fails where a VecNormalize has Discrete observations, or lies under a stack or a transpose.
        normalizer, undone = self._vec_normalize_env, self._undone
        require_finite_before_clipping(normalizer)
        if normalizer is not None:
            reward = normalizer.get_original_reward()
        require_finite("observation", new_obs)
        require_rewards(reward)
        kept_obs = new_obs if undone is None else map_obs(np.array, raw_obs(new_obs, undone))
        next_obs = map_obs(np.array, kept_obs)
        for index, info in enumerate(infos):
            if dones[index] and (final := info.get("terminal_observation")) is not None:
                require_finite("final observation", final)
                assign_obs(next_obs, index, final if undone is None else undone.unnormalize_obs(final))
        obs: Obs = self._last_obs if undone is None else self._last_original_obs
        replay_buffer.add(obs, next_obs, buffer_action, reward, dones, infos)
        self._scaling.note(map_obs(np.array, obs))
        self._masking.check(self.env, infos)  # type: ignore[arg-type]
        self._last_obs, self._last_original_obs = new_obs, kept_obs

    def train(self, gradient_steps: int, batch_size: int) -> None:
        """Take the gradient steps, once the buffer holds ``learning_starts`` transitions: a loaded model's is empty."""
        if holds_enough(self.replay_buffer, self.learning_starts):
            if self._scaling.is_due:
                self._scaling.update(self._scaled_layers())
            self._train(gradient_steps, batch_size)

    def _sample_batches(self, n_batches: int, batch_size: int) -> Iterator[ReplayBatch]:
        """The batches of one ``train()``: the replay buffer's, or those of the imitation algorithm that holds us."""
        if self._reward_source is not None:
            return self._reward_source.replay_batches(self.replay_buffer, n_batches, batch_size)
        sources = self.replay_buffer, self._demonstration_buffer, self.demonstration_share
        return draw_batches(*sources, n_batches, batch_size, self._vec_normalize_env)

    def _train(self, gradient_steps: int, batch_size: int) -> None:
        """The update of the SB3 algorithm that follows in the bases, with a check before each optimizer's step."""
        with ExitStack() as hooks:
            for name in self._get_torch_save_params()[0]:
                if isinstance(optimizer := recursive_getattr(self, name), th.optim.Optimizer):
                    hooks.enter_context(finite_gradients(optimizer))
            super().train(gradient_steps, batch_size)

    def _accept_buffer(self, buffer: Any, path: PathOrStream, truncate_last_traj: bool) -> None:
        if self.n_steps > 1 and not isinstance(buffer, TrustReplayBuffer):
            raise ValueError(f"{path} holds a {type(buffer).__name__}, which does not follow n_steps={self.n_steps}")
        self.replay_buffer = buffer
        self._attach_replay_buffer()
        if truncate_last_traj:
            end_episodes(buffer)
