"""Behavioural cloning."""

import copy
import time
from collections import deque
from typing import Any, ClassVar, TypeVar

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import configure_logger

from sb3_trust._guards import require_finite
from sb3_trust.core.constructors import taken_by
from sb3_trust.core.hyperparameters import BELOW_ONE, NON_NEGATIVE, POSITIVE_INT, Rule
from sb3_trust.core.masks import INFO_KEY
from sb3_trust.core.rollouts import is_watched
from sb3_trust.demos.cloning import observe_expert
from sb3_trust.imitation.cloning import CloningAlgorithm
from sb3_trust.imitation.likelihood import Samples
from sb3_trust.imitation.validation import Validation, action_errors
from sb3_trust.ops.observations import obs_parts
from sb3_trust.units.normalization import observation_normalizer

SelfBC = TypeVar("SelfBC", bound="BC")


class _SpacesOnly(gym.Env):
    """Stands in for the env of a user who has none, because SB3 and its callbacks expect one."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError("This model was given spaces instead of an env, so it has no env to run. Pass a real one.")

    step = reset


class BC(CloningAlgorithm):
    """Behavioural cloning: maximises the likelihood of the expert's actions. It never steps the env.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"``, or an ``ActorCriticPolicy`` class
    :param env: gives the spaces, and the wrappers through which the policy sees observations
    :param demonstrations: whatever :func:`sb3_trust.demos.load_demonstrations` takes; needed by the time it learns
    :param validation_fraction: the share of the steps that is held out at first, to find when the policy starts to
        overfit. Training always ends on all the steps. With 0 nothing is held out.
    :param learning_rate: a number, or a function of the remaining progress (from 1 to 0). By default it is 3e-3, and
        falls to 0 over the last part of each ``learn()``.
    :param batch_size: the most steps in a minibatch
    :param max_grad_norm: limit on the gradient's norm, or None
    :param fast_path: whether a stock MLP on the CPU takes shortcuts. The algorithm is the same.
    :param stats_window_size: unused, since there are no episodes to average; taken as by every SB3 algorithm
    :param tensorboard_log: the folder for TensorBoard's logs, or None
    :param policy_kwargs: further arguments for the policy
    :param verbose: 0 prints nothing, 1 prints progress, 2 prints debug messages
    :param seed: seeds the random generators
    :param device: ``"cpu"``, ``"cuda"``, or ``"auto"`` for a GPU where there is one
    :param observation_space: with ``action_space``, takes the place of ``env``
    :param action_space: with ``observation_space``, takes the place of ``env``
    :param auto_scale: learn the same whatever the units of Box observations and actions
    :param use_masking: count only the actions that the demonstrations' masks allowed
    """

    _rules: ClassVar[dict[str, Rule]] = {"validation_fraction": BELOW_ONE, "batch_size": POSITIVE_INT}

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str | None = None,
        demonstrations: Any = None,
        validation_fraction: float = 0.3,
        learning_rate: float | Schedule | None = None,
        batch_size: int = 64,
        max_grad_norm: float | None = 1.0,
        fast_path: bool = True,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        observation_space: spaces.Space | None = None,
        action_space: spaces.Space | None = None,
        auto_scale: bool = True,
        use_masking: bool = False,
    ) -> None:
        self._has_only_spaces = observation_space is not None or action_space is not None
        if self._has_only_spaces:
            if env is not None or not (
                isinstance(observation_space, gym.Space) and isinstance(action_space, gym.Space)
            ):
                raise ValueError("BC takes either an env, or Gymnasium spaces as observation_space and action_space")
            env = _SpacesOnly(observation_space, action_space)
        super().__init__(
            **taken_by(BaseAlgorithm, locals()), support_multi_env=True, supported_action_spaces=self._action_spaces
        )
        self.demonstrations = demonstrations
        self.validation_fraction = validation_fraction
        self.batch_size = batch_size
        self.max_grad_norm = max_grad_norm
        self.fast_path, self.auto_scale, self.use_masking = fast_path, auto_scale, use_masking
        if _init_setup_model:
            self._setup_model()

    def _require_spaces(self) -> None:
        if not hasattr(self, "observation_space"):
            raise ValueError("BC needs an env, or else observation_space= and action_space=")
        if self.env is None and self._has_only_spaces:
            self.env = self._wrap_env(_SpacesOnly(self.observation_space, self.action_space))

    def _build_networks(self) -> None:
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        policy = self.policy_class(self.observation_space, self.action_space, self.lr_schedule, **self.policy_kwargs)
        self.policy = policy.to(self.device)  # type: ignore[assignment]
        self._split_seed = vars(self).get("_split_seed") or int(np.random.randint(2**31))
        super()._build_networks()

    def _loss(self, batch: Samples) -> th.Tensor:
        """Minus the mean log-probability of the expert's actions."""
        return -self._log_probs(batch).mean()

    def learn(
        self: SelfBC,
        total_timesteps: int = 100_000,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfBC:
        """Train the model, and return it.

        :param total_timesteps: demonstration steps to learn from, counting each as often as it is seen
        :param callback: SB3 callbacks, called once for every ``n_envs`` of those steps
        :param log_interval: epochs between two logs
        :param tb_log_name: the run's name in TensorBoard; by default BC
        :param reset_num_timesteps: ``False`` goes on counting, and logging, from the last call
        :param progress_bar: whether to show a progress bar
        """
        NON_NEGATIVE.check("total_timesteps", total_timesteps)
        if self.env is None:
            raise ValueError("learn() needs an env, for its wrappers: pass one to load(), or call set_env()")
        tb_log_name = tb_log_name or self._algorithm_name()
        total_timesteps, callback = self._begin(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        # No episode ever ends, which is what callbacks that look at the env's steps should find.
        dones, infos = np.zeros(self.n_envs, bool), [{} for _ in range(self.n_envs)]  # type: ignore[var-annotated]
        self._n_epochs = 0
        try:
            callback.on_training_start(locals(), globals())
            if self.num_timesteps < total_timesteps:
                observe_expert(self, self._expert_steps)
            go_on = self._train_with_validation(callback, log_interval)
            fall = min(total_timesteps - self.num_timesteps, (total_timesteps - self._num_timesteps_at_start) / 2)
            while go_on and self.num_timesteps < total_timesteps:
                go_on = self._train_epoch(self._shuffled(np.arange(len(self._expert_steps))), callback, fall)
                self._end_epoch(log_interval)
        finally:
            self._scaling.pause(self._scaled_layers())
        callback.on_training_end()
        return self

    def _begin(
        self, steps: int, callback: MaybeCallback, reset_num_timesteps: bool, tb_log_name: str, progress_bar: bool
    ) -> tuple[int, BaseCallback]:
        """What SB3's ``_setup_learn`` does, but for resetting the env."""
        expert, normalizer = self._expert_steps, observation_normalizer(self.env)
        # With no steps in the env, statistics that have seen little would never learn the observations' scale.
        if normalizer is not None and normalizer.training:
            counts = [statistics.count for statistics in obs_parts(normalizer.obs_rms)]
            if min(counts, default=np.inf) < len(expert):
                expert.update_statistics(normalizer)
        self._scaling.resume(self._scaled_layers(), normalizer)
        if not self.use_masking:
            self._masking.start(expert.env, wanted=False, was_reset=False, keeps_next=False)
            self._masking.check(expert.env, [{} if expert.action_masks is None else {INFO_KEY: True}])
        if reset_num_timesteps:
            self.num_timesteps = 0
        self.start_time, self._num_timesteps_at_start = time.time_ns(), self.num_timesteps
        self._total_timesteps = self.num_timesteps + steps
        self.ep_info_buffer = self.ep_success_buffer = deque()
        if not self._custom_logger:
            self._logger = configure_logger(self.verbose, self.tensorboard_log, tb_log_name, reset_num_timesteps)
        return self._total_timesteps, self._init_callback(callback, progress_bar)

    def _train_with_validation(self, callback: BaseCallback, log_interval: int) -> bool:
        """Train without the held-out steps, and go back to the last epoch that had not overfitted.

        It leaves as many steps for training on all the data as that epoch took to reach, which is half of them if
        nothing overfits. It returns False if a callback stopped it.
        """
        expert, start, end = self._expert_steps, self.num_timesteps, self._total_timesteps
        validation = Validation(expert.lengths, self.validation_fraction, self._split_seed)
        kept, steps_to_kept, lowest_loss = None, 0, np.inf
        while len(validation.held_out):
            # The next epoch may be the one that is kept, and every step must still be seen afterwards.
            needed = max(steps_to_kept + len(validation.training), len(expert))
            if self.num_timesteps + len(validation.training) + needed > end:
                break
            if not self._train_epoch(self._shuffled(validation.training), callback, None):
                return False
            loss, errors = self._validate(validation.held_out)
            if validation.is_as_good_as_any(errors):
                kept, steps_to_kept = copy.deepcopy(self.policy.state_dict()), self.num_timesteps - start
            lowest_loss = min(lowest_loss, loss)
            self.logger.record("train/validation_error", float(errors.mean()))
            self.logger.record("train/validation_loss", loss)
            self.logger.record("train/best_validation_loss", lowest_loss)
            self._end_epoch(log_interval)
        if kept is not None:
            self.policy.load_state_dict(kept)
        return True

    def _shuffled(self, steps: np.ndarray) -> np.ndarray:
        # Batch normalisation cannot train on a single step.
        return np.random.permutation(steps)[: max(int(np.ceil(self._total_timesteps - self.num_timesteps)), 2)]

    def _train_epoch(self, steps: np.ndarray, callback: BaseCallback, fall: float | None) -> bool:
        """One pass over the steps. It returns False if a callback stopped it.

        :param fall: over how many of the last steps of ``learn()`` the default learning rate falls
        """
        callback.on_rollout_start()
        has_callback = is_watched(callback)
        seen, end, losses, go_on, descent = self.num_timesteps, self._total_timesteps, [], True, None
        n_batches = min(-(-len(steps) // self.batch_size), max(len(steps) // min(self.batch_size, 2), 1))
        for batch in np.array_split(steps, n_batches):
            self._update_current_progress_remaining(seen, end)
            self._set_rate(1 if fall is None else min((end - seen) / fall, 1))
            if descent is None or has_callback:
                self.policy.set_training_mode(True)
                descent = self._descent(self.policy.optimizer, self.max_grad_norm)
            losses.append(descent(self._loss(self._samples(self._expert_steps, batch))))
            self._n_updates += 1

            # SB3's callbacks and progress bar take one call for n_envs steps.
            seen = min(seen + len(batch), end)
            while go_on and self.num_timesteps < seen:
                self.num_timesteps += self.n_envs
                go_on = not has_callback or callback.on_step()
            if not go_on:
                break
        self.logger.record("train/loss", float(np.mean(losses)))
        callback.on_rollout_end()
        return go_on

    def _end_epoch(self, log_interval: int) -> None:
        self._n_epochs += 1
        if log_interval and self._n_epochs % log_interval == 0:
            self.dump_logs(self._n_epochs)

    @th.no_grad()
    def _validate(self, steps: np.ndarray) -> tuple[float, np.ndarray]:
        """The mean loss on the steps, and the error of the policy's action at each."""
        self.policy.set_training_mode(False)
        loss, errors = 0.0, []
        for part in self._expert_steps.chunks(steps):
            batch = self._samples(self._expert_steps, part)
            loss += self._loss(batch).item() * len(part) / len(steps)
            errors.append(action_errors(self.policy, batch))
        require_finite("validation loss", loss)
        return loss, th.cat(errors).numpy(force=True)

    def dump_logs(self, iteration: int = 0) -> None:
        """Write the logs.

        :param iteration: the epoch, if it is to be logged
        """
        elapsed = max(time.time_ns() - self.start_time, 1) / 1e9
        self._log_progress()
        if iteration > 0:
            self.logger.record("time/iterations", iteration, exclude="tensorboard")
        self.logger.record("time/fps", int((self.num_timesteps - self._num_timesteps_at_start) / elapsed))
        self.logger.record("time/time_elapsed", int(elapsed), exclude="tensorboard")
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []
