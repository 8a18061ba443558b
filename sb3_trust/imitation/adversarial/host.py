"""An imitation algorithm that leaves the policy's training to an RL algorithm, its learner."""

import inspect
import warnings
from typing import Any, ClassVar, TypeVar

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback

from sb3_trust.common.hyperparameters import BELOW_ONE, FLAG, Rule
from sb3_trust.imitation.adversarial.learners import OFF_POLICY, ON_POLICY, hosted
from sb3_trust.imitation.base import ImitationAlgorithm

SelfHost = TypeVar("SelfHost", bound="LearnerHost")


class LearnerHost(ImitationAlgorithm):
    """Builds the learner, runs its loop, and gives it rewards through ``_rollout_rewards`` or ``_replay_batch``.

    The two objects share one ``__dict__``. So the env, the step count, the logger, the policy and a cost limit exist
    once, whichever of them a callback reads or sets, and SB3's ``save`` and ``load`` see all of the learner's state.
    A host's own attributes therefore need names that no learner has.

    :param forwarded: the host's arguments that are the learner's. ``None`` leaves one to ``learner_kwargs``.
    """

    learner: Any
    gamma: float
    _rules: ClassVar[dict[str, Rule]] = {"absorbing_states": FLAG, "fast_path": FLAG}
    _learners: ClassVar[tuple[type[BaseAlgorithm], ...]] = (*ON_POLICY, *OFF_POLICY)

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        demonstrations: Any,
        learner: type[BaseAlgorithm] | None,
        learner_kwargs: dict[str, Any] | None,
        forwarded: dict[str, Any],
        absorbing_states: bool,
        fast_path: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(policy, env, learning_rate=0.0, support_multi_env=True, **kwargs)
        self.demonstrations = demonstrations
        self.learner_class = learner
        self.absorbing_states = absorbing_states
        self.fast_path = fast_path
        forwarded = forwarded | {name: kwargs[name] for name in ("policy_kwargs", "seed", "tensorboard_log")}
        given = {name: value for name, value in forwarded.items() if value is not None}
        if not isinstance(learner_kwargs, dict | None):
            raise ValueError(f"learner_kwargs must be a dict or None, not {learner_kwargs!r}")
        if twice := given.keys() & (learner_kwargs or {}):
            raise ValueError(f"{min(twice)} is given twice: as an argument, and in learner_kwargs")
        self.learner_kwargs = given | (learner_kwargs or {})
        self._has_learner_state = False

    def _get_policy_from_name(self, policy_name: str) -> Any:
        return policy_name  # the learner knows what the name stands for

    def _choose_learner(self) -> type[BaseAlgorithm]:
        """The learner's class, where the user named none."""
        raise NotImplementedError

    def _learner_defaults(self) -> dict[str, Any]:
        """The arguments that suit imitation better than the learner's own defaults."""
        raise NotImplementedError

    def _setup_model(self) -> None:
        self._require_spaces()
        self.learner_class = learner_class = self.learner_class or self._choose_learner()
        if not isinstance(learner_class, type) or not issubclass(learner_class, self._learners):
            names = ", ".join(f"{each.__module__.partition('.')[0]}.{each.__name__}" for each in self._learners)
            raise ValueError(f"learner must be one of the classes {names}, or a subclass, not {learner_class!r}")
        arguments = {} if self._has_learner_state else self._learner_arguments(learner_class)
        learner = hosted(learner_class)(self.policy_class, self.env, _init_setup_model=False, **arguments)
        self._share_attributes_with(learner)
        learner._setup_model()
        super()._setup_model()

    def _learner_arguments(self, learner_class: type[BaseAlgorithm]) -> dict[str, Any]:
        accepted = inspect.signature(learner_class).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
        for name in self.learner_kwargs:
            if name in ("policy", "env", "_init_setup_model") or not (takes_any or name in accepted):
                raise ValueError(f"learner_kwargs has {name!r}, which the learner {learner_class.__name__} cannot take")
        own = {"device": self.device, "stats_window_size": self._stats_window_size, **self._learner_defaults()}
        return {name: value for name, value in own.items() if takes_any or name in accepted} | self.learner_kwargs

    def _share_attributes_with(self, learner: BaseAlgorithm) -> None:
        if self._has_learner_state:  # `load` has put it back, all but what is never saved
            shared = vars(learner) | vars(self)
        else:
            kept = {name: vars(self)[name] for name in ("verbose", "fast_path") if name not in self.learner_kwargs}
            shared = vars(self) | vars(learner) | kept
        self.__dict__ = learner.__dict__ = shared
        self.learner, self._host, self._has_learner_state = learner, self, True

    def _check_hyperparameters(self) -> None:
        super()._check_hyperparameters()
        if self.absorbing_states:
            BELOW_ONE.check("With absorbing_states, gamma", self.gamma)

    def _prepare_to_learn(self) -> None:
        self._check_expert(self._expert_steps)
        if self.absorbing_states and not any(episode.terminal or episode.truncated for episode in self.demonstrations):
            warnings.warn(
                f"No episode ends in the demonstrations, so {self._algorithm_name()} will learn to avoid terminal "
                "states. If the expert does reach one, give whole episodes, or transitions with dones.",
                stacklevel=2,
            )

    def __getattr__(self, name: str) -> Any:
        # The methods and properties that only some learners have: `cost_limits`, `save_replay_buffer`, ...
        learner = vars(self).get("learner")
        if name.startswith("_") or not hasattr(type(learner), name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(learner, name)

    def learn(
        self: SelfHost,
        total_timesteps: int = 100_000,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfHost:
        name = tb_log_name or self._algorithm_name()
        self.learner.learn(total_timesteps, callback, log_interval, name, reset_num_timesteps, progress_bar)
        return self

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """The learner's ``predict``."""
        return self.learner.predict(*args, **kwargs)

    def dump_logs(self, *args: Any) -> None:
        self.learner.dump_logs(*args)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        self.learner.set_env(env, force_reset)
        self._expert = None

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *self.learner._excluded_save_params(), "learner", "_host"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return self.learner._get_torch_save_params()

    @classmethod
    def load(cls: type[SelfHost], *args: Any, **kwargs: Any) -> SelfHost:
        """Load a saved model. To train on, pass ``env`` and ``demonstrations``.

        Further keywords change attributes, the learner's among them, and so do the entries of ``learner_kwargs``.
        """
        learner, changes = kwargs.pop("learner", None), kwargs.pop("learner_kwargs", None) or {}
        model = super().load(*args, **(changes | kwargs))
        if learner not in (None, model.learner_class):
            raise ValueError(f"The saved model's learner is {model.learner_class}, and cannot become {learner}")
        return model
