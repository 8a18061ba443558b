"""ACER's training loop: rollouts of a fixed length, kept in a buffer of runs, and the state that it saves."""

from abc import abstractmethod
from typing import Any, cast

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import GymEnv

from sb3_trust._compat import dump_logs
from sb3_trust.acer.acting import RecordingActor
from sb3_trust.acer.buffers import RunBuffer
from sb3_trust.acer.policies import ACERPolicy
from sb3_trust.core.collector import RolloutCollector
from sb3_trust.core.replay_loop import ReplayLoop
from sb3_trust.ops.observations import Obs, concatenate_obs, flatten_steps, index_obs
from sb3_trust.storage.files import PathOrStream
from sb3_trust.units.normalization import undoable_normalizer


class RunLoop(RolloutCollector, ReplayLoop):
    """Unlike SB3's off-policy loop, it follows the policy and calls ``train`` from the first rollout on."""

    policy: ACERPolicy
    #: The running average of the policy's weights, which the trust region is centred on.
    average_policy: ACERPolicy
    replay_buffer: RunBuffer  # type: ignore[assignment]
    n_steps: int
    _buffer_kind = RunBuffer, "ACERTrust's buffer of runs"
    _actors: tuple[RecordingActor, RecordingActor] | None = None

    def _check_hyperparameters(self) -> None:
        super()._check_hyperparameters()
        self._require_spaces()
        if not issubclass(self.policy_class, ACERPolicy):
            raise ValueError(f"policy must be a subclass of ACERPolicy, for its critic, not {self.policy_class}")
        if self.buffer_size < self.n_steps * self.n_envs:
            raise ValueError(
                f"buffer_size must hold a rollout, n_steps * n_envs = {self.n_steps * self.n_envs} steps, "
                f"but it is {self.buffer_size}"
            )

    def _build_networks(self) -> None:
        inputs = self.observation_space, self.action_space, self.lr_schedule
        self.average_policy = cast(ACERPolicy, self.policy_class(*inputs, **self.policy_kwargs).to(self.device))
        self.average_policy.requires_grad_(False).set_training_mode(False)

    def _convert_train_freq(self) -> None:
        """``n_steps`` decides when to train."""

    def _make_replay_buffer(self) -> Any:
        spaces = self.observation_space, self.action_space
        return RunBuffer(self.buffer_size, *spaces, self.device, self.n_envs, self.optimize_memory_usage)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", "average_policy"], []

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_actors"]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_actors": None}

    def _current_actors(self) -> tuple[RecordingActor, RecordingActor]:
        """The policy's and its average's, after whatever a callback has done to them."""
        policies = self.policy, self.average_policy
        if self._actors is None or tuple(actor.policy for actor in self._actors) != policies:
            self._actors = RecordingActor(policies[0], self.fast_path), RecordingActor(policies[1], self.fast_path)
        for actor in self._actors:
            actor.refresh()
        return self._actors

    @abstractmethod
    def _note_steps(self, observations: Obs, rewards: np.ndarray, terminals: np.ndarray) -> None:
        """Take account of steps that are new to the model."""

    @abstractmethod
    def train(self) -> None:  # type: ignore[override]
        """Learn from the buffer, whose newest steps are the rollout just collected."""

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        self._actors = None
        return super()._setup_learn(*args, **kwargs)

    def _collect_and_train(self, callback: BaseCallback, log_interval: int) -> bool:
        episodes_before = self._episode_num
        if not self._collect(callback):
            return False
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        self.train()
        if log_interval and self._episode_num // log_interval > episodes_before // log_interval:
            dump_logs(self)
        return True

    def _collect(self, callback: BaseCallback) -> bool:
        """Add one rollout to the buffer, and say whether training goes on."""
        assert self.env is not None
        callback.on_rollout_start()
        actor = self._current_actors()[0]
        actor.set_training_mode(False)
        actor.seen.clear()
        rollout = self._collect_rollout(self.env, callback, actor, self.n_steps, normalizer=undoable_normalizer(self))
        if rollout is None:
            self.replay_buffer.cut()
            return False
        self._episode_num += int(np.count_nonzero(rollout.dones))
        self.replay_buffer.add(rollout, behaviour=actor.outputs(concatenate_obs(actor.seen)).cpu().numpy())
        self._note_steps(flatten_steps(rollout.observations), rollout.rewards, rollout.dones & ~rollout.truncated)
        callback.on_rollout_end()
        return True

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        self.replay_buffer.cut()

    def _accept_buffer(self, buffer: Any, path: PathOrStream, truncate_last_traj: bool) -> None:
        if buffer.n_envs != self.n_envs:
            raise ValueError(f"{path} has n_envs={buffer.n_envs}, but the model has {self.n_envs}")
        if buffer.buffer_size < self.n_steps:
            raise ValueError(f"{path} has room for {buffer.buffer_size} steps an env, but n_steps={self.n_steps}")
        if truncate_last_traj:
            buffer.cut()
        self.replay_buffer = buffer
        if self._n_updates == 0 and (size := buffer.size()):
            observations = flatten_steps(index_obs(buffer.observations, slice(size)))
            self._note_steps(observations, buffer.rewards[:size], buffer.terminals[:size])
