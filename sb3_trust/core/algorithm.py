"""The part of the contract that holds for every algorithm."""

import inspect
from collections import deque
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from gymnasium.vector import VectorEnv
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import check_for_correct_spaces, get_device, get_system_info
from stable_baselines3.common.vec_env import VecEnv

from sb3_trust._alerts import warn
from sb3_trust._guards import require_zero_based
from sb3_trust.core.actor_critic import predict_within
from sb3_trust.core.copying import copy_model
from sb3_trust.core.hyperparameters import FLAG, NON_NEGATIVE, NONE, POSITIVE_INT, SCHEDULE, Rule, one_of
from sb3_trust.core.last_step import protect_last_step
from sb3_trust.core.masks import Masking, choice_sizes
from sb3_trust.core.outcome import MOST_EPISODES, diagnose
from sb3_trust.core.rewards import RewardSource
from sb3_trust.envs.shield import RATE_KEY
from sb3_trust.ops.observations import Obs
from sb3_trust.storage.files import PathOrStream
from sb3_trust.storage.migrations import migrate
from sb3_trust.storage.models import ModelFile, SavedModel
from sb3_trust.storage.schedules import with_stored_schedules
from sb3_trust.units.descent import Descent
from sb3_trust.units.inputs import inputs_of, own_policy
from sb3_trust.units.normalization import normalization_state, with_normalization
from sb3_trust.units.scaling import Scaled, Scaling
from sb3_trust.units.wrappers import wrappers_of

SelfAlgorithm = TypeVar("SelfAlgorithm", bound="TrustAlgorithm")


class TrustAlgorithm(BaseAlgorithm):
    """Checked hyperparameters, units, masks, safe restarts and atomic, stamped saves.

    List it before the SB3 class that supplies the training loop: ``class X(TrustAlgorithm, OnPolicyAlgorithm)``.
    """

    #: What each attribute may be. A subclass's rules add to its parents', and replace those of the same name.
    _rules: ClassVar[dict[str, Rule]] = {"learning_rate": NON_NEGATIVE | SCHEDULE}
    #: Whether the algorithm's targets need the mask of each step's next observation.
    _needs_next_masks: ClassVar[bool] = False
    #: The imitation algorithm that holds this one as its learner, if any does.
    _reward_source: RewardSource | None = None
    #: The state of the ``VecNormalize`` that a loaded model was trained under.
    _normalization: dict[str, Any] | None = None
    #: Whether it learns from the env's rewards.
    _earns_rewards: ClassVar[bool] = True
    _has_diagnosed = False
    auto_scale: bool
    use_masking: bool
    fast_path: bool

    @classmethod
    def _algorithm_name(cls) -> str:
        """The name in the stamp. A user's subclass keeps that of our class, so that either loads the other's files."""
        return next(
            parent.__name__
            for parent in cls.__mro__
            if parent.__module__.startswith("sb3_trust.") and not parent.__name__.startswith("_")
        )

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        if isinstance(env, VectorEnv):
            raise ValueError(
                f"{type(env).__name__} is Gymnasium's vector env. Pass SB3's VecEnv, as make_vec_env makes."
            )
        venv = protect_last_step(BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper))
        wrappers_of(venv)  # `save` needs the answer, also once the envs are closed
        return venv

    def _get_policy_from_name(self, policy_name: str) -> Any:
        one_of(*self.policy_aliases).check("policy, unless it is a class,", policy_name)
        return self.policy_aliases[policy_name]

    @classmethod
    def _all_rules(cls) -> dict[str, Rule]:
        return {name: rule for parent in cls.__mro__[::-1] for name, rule in vars(parent).get("_rules", {}).items()}

    def _check_hyperparameters(self) -> None:
        for name, rule in self._all_rules().items():
            rule.check(name, getattr(self, name))
        for name in ("auto_scale", "use_masking"):
            FLAG.check(name, vars(self).setdefault(name, False))
        (POSITIVE_INT | NONE).check("stats_window_size", self._stats_window_size)

    def _require_spaces(self) -> None:
        if not hasattr(self, "observation_space"):
            raise ValueError(f"{self._algorithm_name()} needs an env, for its observation and action spaces")

    def _setup_model(self) -> None:
        # `load` sets the attributes after `__init__`, so only here are they all known.
        self._check_hyperparameters()
        self._require_spaces()
        require_zero_based("observation space", self.observation_space)
        require_zero_based("action space", self.action_space)
        if self.use_masking:
            choice_sizes(self.action_space)
        self._scaling, self._masking = Scaling(self.observation_space, self.auto_scale), Masking()
        self._episode_log: deque[tuple[int, float]] = deque(maxlen=MOST_EPISODES)
        super()._setup_model()  # type: ignore[safe-super]
        self._build_networks()
        self._scaling.claim(self._scaled_layers(), self.policy_kwargs.get("normalize_images", True))
        own_policy(self)

    def _build_networks(self) -> None:
        """Build and initialise what SB3's ``_setup_model`` has not."""

    def _scaled_layers(self) -> list[Scaled]:
        """The layers that read observations or give values or actions. The first one is the acting network's."""
        return []

    def _observe(self, obs: Obs) -> None:
        """Let ``auto_scale`` take in a batch of observations. Do so before training on them."""
        self._scaling.note(obs)
        if self._scaling.is_due:
            self._scaling.update(self._scaled_layers())

    def _descent(
        self,
        optimizer: th.optim.Optimizer,
        max_norm: float | None = None,
        max_value: float | None = None,
        only: Sequence[th.Tensor] | None = None,
    ) -> Descent:
        """What takes an optimizer's steps during one ``train()``."""
        frames = self._scaling.frames(self._scaled_layers())
        return Descent(optimizer, frames, self.fast_path, max_norm, max_value, only)

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        resets = reset_num_timesteps or self._last_obs is None
        self._saved_inputs = None
        self._before_learning(reset_num_timesteps)
        self._scaling.resume(self._scaled_layers(), self._vec_normalize_env)
        setup = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        assert self.env is not None
        self._masking.start(self.env, self.use_masking, resets, self._needs_next_masks)
        return setup

    def _before_learning(self, reset_num_timesteps: bool) -> None:
        """Called when ``learn()`` starts, before the envs are reset."""

    def _after_learning(self) -> None:
        """Called when ``learn()`` ends without an error."""
        self._warn_if_poor(np.reshape(self._episode_log, (-1, 2)))

    def _warn_if_poor(self, episodes: np.ndarray, final_returns: np.ndarray | None = None) -> None:
        """Say once what ``diagnose`` finds, unless a callback has ended training or the rewards are only logged."""
        is_due = self._earns_rewards and self._reward_source is None and self.num_timesteps >= self._total_timesteps
        if is_due and not self._has_diagnosed and (problem := diagnose(episodes, final_returns)):
            self._has_diagnosed = True
            warn(problem)

    def _update_info_buffer(self, infos: list[dict[str, Any]], dones: np.ndarray | None = None) -> None:
        super()._update_info_buffer(infos, dones)
        for info in infos:
            if episode := info.get("episode"):
                self._episode_log.append((episode["l"], episode["r"]))
            if RATE_KEY in info:
                self.logger.record_mean(f"rollout/{RATE_KEY}", info[RATE_KEY])

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout can overshoot, which would drive a linear schedule below zero.
        super()._update_current_progress_remaining(min(num_timesteps, total_timesteps), total_timesteps)

    def learn(
        self: SelfAlgorithm,
        total_timesteps: int = 100_000,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfAlgorithm:
        """Train the model, and return it.

        :param total_timesteps: steps to take, over all envs
        :param callback: SB3 callbacks, called at every step
        :param log_interval: rollouts (on-policy) or episodes (off-policy) between two logs
        :param tb_log_name: the run's name in TensorBoard; by default the algorithm's
        :param reset_num_timesteps: ``False`` goes on counting, and logging, from the last call
        :param progress_bar: whether to show a progress bar
        """
        NON_NEGATIVE.check("total_timesteps", total_timesteps)
        if self.env is None:
            raise ValueError("learn() needs an env: pass one to load(), or call set_env()")
        try:
            super().learn(  # type: ignore[safe-super]
                total_timesteps=total_timesteps,
                callback=callback,
                log_interval=log_interval,
                tb_log_name=tb_log_name or self._algorithm_name(),
                reset_num_timesteps=reset_num_timesteps,
                progress_bar=progress_bar,
            )
        except BaseException:
            # The envs may have stepped since the last observation that we kept, so the next call resets them.
            self._last_obs = None
            raise
        finally:
            self._scaling.pause(self._scaled_layers())
        self._after_learning()
        return self

    def predict(
        self,
        observation: Obs,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """SB3's ``predict``. It never returns an action that is false in ``action_masks``.

        :param action_masks: one mask, or one for each observation, as in sb3-contrib
        """
        if action_masks is None:
            return self.policy.predict(observation, state, episode_start, deterministic)
        choice_sizes(self.action_space)
        if isinstance(self.policy, ActorCriticPolicy):
            return predict_within(self.policy, observation, state, episode_start, deterministic, action_masks)
        return self.policy.predict(observation, state, episode_start, deterministic, action_masks)  # type: ignore[call-arg]

    def __deepcopy__(self: SelfAlgorithm, memo: dict[int, Any]) -> SelfAlgorithm:
        masking = vars(self).get("_masking")
        return copy_model(self, self.__getstate__(), [self.env, masking and masking.env], memo)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def _trained_tensors(self) -> list[th.Tensor]:
        """The weights and buffers of every saved network, for ``restored_on_error``."""
        saved = [recursive_getattr(self, name) for name in self._get_torch_save_params()[0]]
        modules = [module for module in saved if isinstance(module, th.nn.Module)]
        return [tensor for module in modules for tensor in (*module.parameters(), *module.buffers())]

    def get_parameters(self) -> dict[str, dict]:
        parameters = super().get_parameters()
        # A NumPy scalar, as a schedule may return for the learning rate, would make torch refuse to load the file.
        for state in parameters.values():
            for group in state.get("param_groups", ()):
                group.update({name: _without_numpy(value) for name, value in group.items()})
        return parameters

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: Any = "auto", allow_pickle: bool = False
    ) -> None:
        """Load the networks and optimizers of a zip, or of ``get_parameters()``, as SB3 does.

        :param allow_pickle: whether the file may run code. Only for files that you trust.
        """
        if not isinstance(load_path_or_dict, dict):
            # torch leaves Adam's step counts on the device that they are read to, so that has to be the model's.
            load_path_or_dict = ModelFile(load_path_or_dict, allow_pickle).tensors(self.device)[0]
        super().set_parameters(load_path_or_dict, exact_match, device)

    def _excluded_save_params(self) -> list[str]:
        own = "lr_schedule", "_scaling", "_masking", "_reward_source", "_saved_inputs", "_episode_log", "_has_diagnosed"
        return [*super()._excluded_save_params(), *own]

    def _attributes(self) -> dict[str, Any]:
        """What ``save`` chooses from, with schedules as their values."""
        return with_stored_schedules(vars(self), self._schedule_names()) | {
            "_normalization": self._last_normalization()
        }

    def _schedule_names(self) -> list[str]:
        return [name for name, rule in self._all_rules().items() if rule.accepts(float)]

    def _last_normalization(self) -> dict[str, Any] | None:
        return self._normalization if self.env is None else normalization_state(self)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """Go on with another env. If the model was trained under ``VecNormalize``, it keeps those statistics."""
        given = self._wrap_env(env, self.verbose)
        check_for_correct_spaces(given, self.observation_space, self.action_space)
        env = with_normalization(given, self._last_normalization())
        super().set_env(env, force_reset or env is not given)

    def _get_plain_state(self) -> dict[str, Any]:
        """The collaborators' state, as JSON takes it. No class is named in it, so classes are free to move."""
        return {"scaling": self._scaling.state(self._scaled_layers()), "inputs": inputs_of(self).state()}

    def _set_plain_state(self, state: dict[str, Any]) -> None:
        """Take back what ``_get_plain_state`` gave. It runs last in ``load``, and an older file may lack any key."""
        self._saved_inputs = state.get("inputs")
        if "scaling" in state:
            self._scaling.restore(state["scaling"])

    def save(
        self, path: PathOrStream, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save the model as SB3 does. If saving fails or is killed, an earlier file at ``path`` stays whole.

        :param path: a path (``.zip`` is added if it has no suffix) or an open binary file
        :param exclude: attributes to leave out, beside the default ones
        :param include: attributes to keep that would be left out
        """
        if self._reward_source is not None:
            return self._reward_source.save(path, exclude, include)
        networks, variables = self._get_torch_save_params()
        left_out = {*self._excluded_save_params(), *(exclude or ())} - {*(include or ())}
        left_out |= {name.partition(".")[0] for name in networks + variables}
        attributes = {name: value for name, value in self._attributes().items() if name not in left_out}
        tensors = {name: recursive_getattr(self, name) for name in variables}
        state = self._get_plain_state()
        SavedModel(self._algorithm_name(), attributes, state, self.get_parameters(), tensors).write(path)

    @classmethod
    def load(
        cls: type[SelfAlgorithm],
        path: PathOrStream,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        *,
        allow_pickle: bool = False,
        **kwargs: Any,
    ) -> SelfAlgorithm:
        """Load a saved model, as SB3 does. No code runs from the file.

        :param path: a path or an open binary file
        :param env: the env to train on; not needed to predict
        :param device: where the model runs
        :param custom_objects: values to use in place of saved ones, which are then not read
        :param print_system_info: whether to print the versions that saved the file, and the present ones
        :param force_reset: whether training starts with a reset of the env
        :param allow_pickle: whether the file may run code after all. Only for files that you trust.
        :param kwargs: attributes to change
        :raises ValueError: if the file is damaged, another algorithm's, in a newer format, or would run code
        """
        file = ModelFile(path, allow_pickle)
        if print_system_info:
            print(f"== CURRENT SYSTEM INFO ==\n{get_system_info(print_info=False)[1]}")
            print(f"== SAVED MODEL SYSTEM INFO ==\n{file.system_info}")
        saved = file.read(cls._algorithm_name(), get_device(device), custom_objects)
        from_file = saved.attributes.keys() - (custom_objects or {}).keys()
        file.refuse_replaced_methods(from_file, cls, saved.attributes.get("learner_class"))
        migrate(saved, cls)
        attributes = saved.attributes
        attributes |= {name: value for name, value in (custom_objects or {}).items() if name in attributes}
        if env is not None:
            given = cls._wrap_env(env, attributes["verbose"])
            check_for_correct_spaces(given, attributes["observation_space"], attributes["action_space"])
            env = with_normalization(given, attributes.get("_normalization"))
            attributes |= {"env": env, "n_envs": env.num_envs}
            if force_reset or env is not given:
                attributes["_last_obs"] = None
        arguments = {"policy": attributes["policy_class"], "env": attributes.get("env"), "device": device}
        model = cls(**arguments, _init_setup_model=False)  # type: ignore[call-arg]
        model._adopt(attributes, kwargs)
        model._setup_model()
        model._restore(saved)
        return model

    def _adopt(self, attributes: dict[str, Any], changes: dict[str, Any]) -> None:
        """Take a file's attributes and the keywords of ``load``, before the networks are built."""
        vars(self).update(attributes)
        if changes.get("policy_kwargs", self.policy_kwargs) != self.policy_kwargs:
            raise ValueError(f"policy_kwargs cannot differ from the saved ones, {self.policy_kwargs}")
        defaults = inspect.getmembers(type(self), lambda value: not callable(value) and getattr(value, "fset", True))
        known = vars(self).keys() | dict(defaults).keys()
        for name, value in changes.items():
            if name not in known and f"_{name}" not in known:
                hint = "".join(f" Did you mean {close}?" for close in get_close_matches(name, known, 1))
                raise ValueError(f"load() cannot change {name}: {type(self).__name__} has no such setting.{hint}")
            vars(self)[name if name in known else f"_{name}"] = value

    def _restore(self, saved: SavedModel) -> None:
        networks, variables = self._get_torch_save_params()
        if differing := saved.parameters.keys() ^ networks:
            raise ValueError(f"The file and the model have different networks: {', '.join(sorted(differing))}")
        self.set_parameters(saved.parameters)
        for name in variables:
            if (tensor := saved.variables.get(name)) is not None:
                recursive_getattr(self, name).data = tensor.data
        if self.use_sde:
            self.policy.reset_noise()  # type: ignore[operator]
        self._set_plain_state(saved.state)


def _without_numpy(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value)(map(_without_numpy, value))
    return value.item() if isinstance(value, np.generic | np.ndarray) else value
