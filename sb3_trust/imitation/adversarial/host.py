"""An imitation algorithm that leaves the policy's training to an RL algorithm, its learner."""

from collections.abc import Iterator
from typing import Any, ClassVar, TypeVar

from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import CallbackList
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback

from sb3_trust._alerts import warn
from sb3_trust.core.algorithm import TrustAlgorithm
from sb3_trust.core.constructors import parameters
from sb3_trust.core.demo_replay import demonstration_buffer, draw_batches
from sb3_trust.core.hyperparameters import BELOW_ONE, FLAG, NON_NEGATIVE, NONE, SCHEDULE, Rule
from sb3_trust.core.replay import ReplayBatch, RewardFunction, TrustReplayBuffer
from sb3_trust.demos.expert import ExpertSteps
from sb3_trust.imitation.adversarial import learners
from sb3_trust.imitation.adversarial.sb3_learners import GUARDED, RewardCallback
from sb3_trust.imitation.base import ImitationAlgorithm
from sb3_trust.imitation.outcome import warn_if_unlike_expert
from sb3_trust.storage.schedules import with_stored_schedules
from sb3_trust.units.inputs import inputs_of
from sb3_trust.units.normalization import normalization_state
from sb3_trust.units.scaling import Scaled

SelfHost = TypeVar("SelfHost", bound="LearnerHost")


class _ShowingHost(CallbackList):
    """Runs a callback in the learner's loop, with the host as its ``model``."""

    def __init__(self, host: BaseAlgorithm, callback: MaybeCallback) -> None:
        super().__init__([])
        self._host, self._given = host, callback

    def _init_callback(self) -> None:
        self.callbacks = [self._host._init_callback(self._given)]


class LearnerHost(ImitationAlgorithm):
    """Holds a learner, runs its loop, and is its :class:`~sb3_trust.core.rewards.RewardSource`.

    The env, the step count, the policy and a cost limit exist once, in the learner. The host reads and sets there SB3's
    own state, and the public attributes that it lacks itself. A saved model holds the attributes of both.
    """

    learner: Any
    _rules: ClassVar[dict[str, Rule]] = {
        "absorbing_states": FLAG,
        "fast_path": FLAG,
        "learning_rate": NON_NEGATIVE | SCHEDULE | NONE,
    }
    _learners: ClassVar[tuple[type[BaseAlgorithm], ...]] = (*learners.ON_POLICY, *learners.OFF_POLICY)
    _action_spaces: ClassVar[tuple[type[spaces.Space], ...] | None] = None

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        demonstrations: Any,
        learner: type[BaseAlgorithm] | None,
        learner_kwargs: dict[str, Any] | None,
        *,
        absorbing_states: bool,
        auto_scale: bool,
        fast_path: bool,
        stats_window_size: int,
        verbose: int,
        device: Any,
        **forwarded: Any,
    ) -> None:
        """:param forwarded: arguments of the learner. ``None`` leaves one to ``learner_kwargs`` or the defaults."""
        earlier = set(vars(self))
        super().__init__(
            policy,
            env,
            learning_rate=0.0,
            stats_window_size=stats_window_size,
            verbose=verbose,
            device=device,
            support_multi_env=True,
            seed=forwarded["seed"],
            supported_action_spaces=self._action_spaces,
        )
        self.auto_scale, self.fast_path, self.use_masking = auto_scale, fast_path, False
        #: The attributes that move to the learner once there is one
        self._for_learner = vars(self).keys() - earlier
        self._shared = {*self._for_learner, "_logger", "_saved_inputs"}
        self.demonstrations, self._expert = demonstrations, None
        self.learner_class = learner
        self.learner_kwargs = learners.merged(learner_kwargs, forwarded)
        self.absorbing_states = absorbing_states
        self._has_learner_state = False
        self._replay: tuple[ExpertSteps, TrustReplayBuffer | None] | None = None

    def _is_learners(self, name: str) -> bool:
        if "learner" not in vars(self) or name in vars(self):
            return False
        is_public = not name.startswith("_") and not hasattr(type(self), name)
        return name in self._shared or (is_public and hasattr(self.learner, name))

    def __getattr__(self, name: str) -> Any:
        if not self._is_learners(name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.learner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_learners(name):
            setattr(self.learner, name, value)
        else:
            super().__setattr__(name, value)

    def _adopt(self, attributes: dict[str, Any], changes: dict[str, Any]) -> None:
        """The keywords of ``load`` change the learner's attributes too, as do the entries of ``learner_kwargs``."""
        own = vars(self).keys() - self._for_learner | {*attributes.pop("_own", ())}
        learner, arguments = attributes["learner_class"], changes.pop("learner_kwargs", None) or {}
        if (asked := changes.pop("learner", None)) not in (None, learner):
            raise ValueError(f"The saved model's learner is {learner}, and cannot become {asked}")
        learners.check_arguments(learner, arguments)
        super()._adopt(attributes, arguments | changes)
        self.learner_kwargs |= arguments
        self._for_learner = vars(self).keys() - own

    def _get_policy_from_name(self, policy_name: str) -> Any:
        return policy_name  # the learner knows what the name stands for

    def _choose_learner(self) -> type[BaseAlgorithm]:
        """The learner's class, where the user named none."""
        raise NotImplementedError

    def _learner_defaults(self, learner_class: type[BaseAlgorithm]) -> dict[str, Any]:
        """The arguments that suit imitation better than the learner's own defaults."""
        raise NotImplementedError

    def _setup_model(self) -> None:
        self._require_spaces()
        self._check_hyperparameters()
        self._hold(self._make_learner())
        self.learner._setup_model()
        if self.absorbing_states:
            BELOW_ONE.check("With absorbing_states, gamma", self.gamma)
        if self.demonstrations is not None:
            self.set_demonstrations(self.demonstrations)

    def _make_learner(self) -> BaseAlgorithm:
        self.learner_class = chosen = self.learner_class or self._choose_learner()
        if not isinstance(chosen, type) or not issubclass(chosen, self._learners):
            names = ", ".join(f"{each.__module__.partition('.')[0]}.{each.__name__}" for each in self._learners)
            raise ValueError(f"learner must be one of the classes {names}, or a subclass, not {chosen!r}")
        arguments = {}
        if not self._has_learner_state:
            learners.check_arguments(chosen, self.learner_kwargs)
            defaults: dict[str, Any] = {"device": self.device, "stats_window_size": self._stats_window_size}
            defaults |= self._learner_defaults(chosen)
            arguments = {name: value for name, value in defaults.items() if name in parameters(chosen)}
            arguments |= self.learner_kwargs
            if "policy_kwargs" in defaults:
                arguments["policy_kwargs"] = defaults["policy_kwargs"] | (arguments["policy_kwargs"] or {})
        return GUARDED.get(chosen, chosen)(self.policy_class, self.env, _init_setup_model=False, **arguments)

    def _hold(self, learner: BaseAlgorithm) -> None:
        """Move to a new learner the attributes that the constructor, or ``load``, has put on the host."""
        moved = {name: vars(self).pop(name) for name in self._for_learner}
        self.learner, self._for_learner = learner, set()
        if not self._has_learner_state:
            overriding = {"verbose", "auto_scale", "fast_path"} - self.learner_kwargs.keys()
            moved = {name: value for name, value in moved.items() if name in overriding or name not in vars(learner)}
        vars(learner).update(moved, _reward_source=self)
        self._has_learner_state = True

    def learn(
        self: SelfHost,
        total_timesteps: int = 100_000,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfHost:
        if self.env is None:
            raise ValueError("learn() needs an env: pass one to load(), or call set_env()")
        self._before_learning(reset_num_timesteps)
        if callback is not None:
            callback = _ShowingHost(self, callback)
        if not isinstance(self.learner, TrustAlgorithm):
            callback = [RewardCallback()] + ([] if callback is None else [callback])
        name = tb_log_name or self._algorithm_name()
        self.learner.learn(total_timesteps, callback, log_interval, name, reset_num_timesteps, progress_bar)
        self._after_learning()
        return self

    def _before_learning(self, reset_num_timesteps: bool) -> None:
        self._check_expert(self._expert_steps)
        self._replay = None
        if self.absorbing_states and not any(episode.terminal or episode.truncated for episode in self.demonstrations):
            warn(
                f"No episode ends in the demonstrations, so {self._algorithm_name()} will learn to avoid terminal "
                "states. If the expert does reach one, give whole episodes, or transitions with dones.",
            )

    def _after_learning(self) -> None:
        # A learner under cost limits is meant to depart from an expert who breaks them.
        if not hasattr(self.learner, "constraints"):
            warn_if_unlike_expert(self.learner, self._expert_steps)

    def _draw_batches(
        self, buffer: ReplayBuffer, share: float, n_batches: int, batch_size: int, *rewards: RewardFunction
    ) -> Iterator[ReplayBatch]:
        """Batches with a ``share`` of the expert's steps, and with the learner's and the expert's ``rewards``."""
        expert = self._expert_steps
        if self._replay is None or self._replay[0] is not expert or (share and self._replay[1] is None):
            self._replay = expert, demonstration_buffer(self.learner, expert, rewards=False) if share else None
        return draw_batches(buffer, self._replay[1], share, n_batches, batch_size, self._vec_normalize_env, rewards)  # type: ignore[arg-type]

    def _scaled_layers(self) -> list[Scaled]:
        return self.learner._scaled_layers()

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """The learner's ``predict``."""
        return self.learner.predict(*args, **kwargs)

    def dump_logs(self, *args: Any) -> None:
        self.learner.dump_logs(*args)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        self.learner.set_env(env, force_reset)
        self._expert = None

    def _excluded_save_params(self) -> list[str]:
        own = "learner", "_replay", "_for_learner", "_shared"
        return [*super()._excluded_save_params(), *self.learner._excluded_save_params(), *own]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return self.learner._get_torch_save_params()

    def _get_plain_state(self) -> dict[str, Any]:
        return (
            self.learner._get_plain_state()
            if isinstance(self.learner, TrustAlgorithm)
            else {"inputs": inputs_of(self).state()}
        )

    def _set_plain_state(self, state: dict[str, Any]) -> None:
        if isinstance(self.learner, TrustAlgorithm):
            self.learner._set_plain_state(state)
        else:
            self._saved_inputs = state.get("inputs")

    def _attributes(self) -> dict[str, Any]:
        if isinstance(self.learner, TrustAlgorithm):
            held, schedules = self.learner._attributes(), self.learner._schedule_names()
        else:
            held, schedules = vars(self.learner), ["clip_range", "clip_range_vf"]
            held = held if self.env is None else held | {"_normalization": normalization_state(self)}
        both = held | vars(self) | {"_own": list(vars(self))}
        return with_stored_schedules(both, schedules + self._schedule_names())
