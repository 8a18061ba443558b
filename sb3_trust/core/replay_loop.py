"""The set-up and the loop of an off-policy algorithm, in the place of SB3's."""

from typing import Any, ClassVar, TypeVar

from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import VectorizedActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.her.her_replay_buffer import HerReplayBuffer

from sb3_trust.core.replay import choose_buffer_class
from sb3_trust.storage.files import PathOrStream
from sb3_trust.storage.objects import load_object, save_object

SelfLoop = TypeVar("SelfLoop", bound="ReplayLoop")


class ReplayLoop(OffPolicyAlgorithm):
    """Builds our buffers, and warms up once rather than in every call to ``learn()``.

    To build on one of SB3's algorithms, list this class after it, so that its calls to ``super()`` arrive here.
    """

    #: The steps that were taken before the count was last reset.
    _earlier_steps = 0
    #: The class of the buffers that can be loaded, and what errors call one.
    _buffer_kind: ClassVar[tuple[Any, str]] = ReplayBuffer, "a replay buffer"

    def _setup_model(self) -> None:
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        if self.replay_buffer is None:
            self.replay_buffer = self._make_replay_buffer()
        inputs = self.observation_space, self.action_space, self.lr_schedule
        self.policy = self.policy_class(*inputs, **self._policy_arguments()).to(self.device)
        self._convert_train_freq()

    def _policy_arguments(self) -> dict[str, Any]:
        """``policy_kwargs``, and what the algorithm's own arguments decide about the policy."""
        return self.policy_kwargs

    def _make_replay_buffer(self) -> ReplayBuffer:
        buffer_class = choose_buffer_class(self.replay_buffer_class, self.observation_space)
        hindsight: dict[str, Any] = {"env": self.env} if issubclass(buffer_class, HerReplayBuffer) else {}
        return buffer_class(
            self.buffer_size,
            self.observation_space,
            self.action_space,
            device=self.device,
            n_envs=self.n_envs,
            optimize_memory_usage=self.optimize_memory_usage,
            **(self.replay_buffer_kwargs | hindsight),
        )

    def _setup_learn(  # type: ignore[override]
        self, total_timesteps: int, callback: MaybeCallback, reset_num_timesteps: bool, *args: Any
    ) -> tuple[int, BaseCallback]:
        if reset_num_timesteps:
            self._earlier_steps += self.num_timesteps
        # A loaded model may have another number of envs than its noise was made for.
        if isinstance(self.action_noise, VectorizedActionNoise) and self.action_noise.n_envs != self.n_envs:
            self.action_noise = self.action_noise.base_noise
        if (
            self.action_noise is not None
            and self.n_envs > 1
            and not isinstance(self.action_noise, VectorizedActionNoise)
        ):
            self.action_noise = VectorizedActionNoise(self.action_noise, self.n_envs)
        # SB3's off-policy set-up would mend its own kind of buffer. Ours close their episodes themselves.
        return super(OffPolicyAlgorithm, self)._setup_learn(total_timesteps, callback, reset_num_timesteps, *args)

    def learn(
        self: SelfLoop,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "run",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfLoop:
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        callback.on_training_start(locals(), globals())
        while self.num_timesteps < total_timesteps and self._collect_and_train(callback, log_interval):
            pass
        callback.on_training_end()
        return self

    def _collect_and_train(self, callback: BaseCallback, log_interval: int) -> bool:
        """One round of the loop. Returns whether training goes on."""
        warm_until = self.learning_starts - self._earlier_steps
        rollout = self.collect_rollouts(
            self.env,  # type: ignore[arg-type]
            callback,
            train_freq=self.train_freq,  # type: ignore[arg-type]
            replay_buffer=self.replay_buffer,  # type: ignore[arg-type]
            action_noise=self.action_noise,
            learning_starts=warm_until,
            log_interval=log_interval,
        )
        gradient_steps = rollout.episode_timesteps if self.gradient_steps < 0 else self.gradient_steps
        if rollout.continue_training and gradient_steps and self.num_timesteps > warm_until:
            self.train(batch_size=self.batch_size, gradient_steps=gradient_steps)
        return rollout.continue_training

    def save_replay_buffer(self, path: PathOrStream) -> None:
        """Pickle the replay buffer as SB3 does. If that fails or is killed, an earlier file at ``path`` stays whole.

        :param path: a path (``.pkl`` is added if it has no suffix) or an open binary file
        """
        save_object(self.replay_buffer, path)

    def load_replay_buffer(
        self, path: PathOrStream, truncate_last_traj: bool = True, allow_pickle: bool = False
    ) -> None:
        """Load a pickled replay buffer, as SB3 does. No code runs from the file.

        :param path: a path or an open binary file
        :param truncate_last_traj: ``False`` if the envs go on with the episodes that ran when the buffer was saved
        :param allow_pickle: whether the file may run code after all. Only for files that you trust.
        :raises ValueError: if the file is damaged or does not fit this model, whose buffer then stays as it is
        """
        loaded = load_object(path, *self._buffer_kind, allow_pickle)
        loaded.device = self.device
        if isinstance(loaded, HerReplayBuffer):
            loaded.set_env(self.env)  # type: ignore[arg-type]
        for name in ("observation_space", "action_space"):
            if getattr(loaded, name) != getattr(self, name):
                raise ValueError(f"{path} has the {name} {getattr(loaded, name)}, not {getattr(self, name)}")
        self._accept_buffer(loaded, path, truncate_last_traj)

    def _accept_buffer(self, buffer: Any, path: PathOrStream, truncate_last_traj: bool) -> None:
        """Take a loaded buffer that has the right spaces, or raise ``ValueError`` if the model cannot train on it."""
        raise NotImplementedError
