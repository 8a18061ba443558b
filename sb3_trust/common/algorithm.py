"""The part of the contract that holds for every algorithm."""

import io
import os
from collections.abc import Iterable
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import open_path, recursive_getattr
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback

from sb3_trust.common.guards import require_zero_based
from sb3_trust.common.hyperparameters import NON_NEGATIVE, NONE, POSITIVE_INT, SCHEDULE, Rule
from sb3_trust.common.saving import PathOrStream, add_stamp, atomic_write, read_stamp

SelfAlgorithm = TypeVar("SelfAlgorithm", bound="TrustAlgorithm")


class TrustAlgorithm(BaseAlgorithm):
    """Checked hyperparameters, safe restarts and atomic, stamped saves.

    List it before the SB3 class that supplies the training loop: ``class X(TrustAlgorithm, OnPolicyAlgorithm)``.
    """

    #: What each attribute may be. A subclass's rules add to its parents', and replace those of the same name.
    _rules: ClassVar[dict[str, Rule]] = {"learning_rate": NON_NEGATIVE | SCHEDULE}

    @classmethod
    def _algorithm_name(cls) -> str:
        """The name in the stamp. A user's subclass keeps that of our class, so that either loads the other's files."""
        return next(
            parent.__name__
            for parent in cls.__mro__
            if parent.__module__.startswith("sb3_trust.") and not parent.__name__.startswith("_")
        )

    def _check_hyperparameters(self) -> None:
        rules: dict[str, Rule] = {}
        for parent in reversed(type(self).__mro__):
            rules.update(vars(parent).get("_rules", {}))
        for name, rule in rules.items():
            rule.check(name, getattr(self, name))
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
        super()._setup_model()  # type: ignore[safe-super]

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
            return super().learn(  # type: ignore[safe-super]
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

    def save(
        self, path: PathOrStream, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save the model as SB3 does. If saving fails or is killed, an earlier file at ``path`` stays whole.

        :param path: a path (``.zip`` is added if it has no suffix) or an open binary file
        :param exclude: attributes to leave out, beside the default ones
        :param include: attributes to keep that would be left out
        """
        archive = io.BytesIO()
        super().save(archive, exclude, include)
        add_stamp(archive, self._algorithm_name())
        with atomic_write(path, ".zip") as file:
            file.write(archive.getbuffer())

    @classmethod
    def load(
        cls: type[SelfAlgorithm],
        path: PathOrStream,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> SelfAlgorithm:
        """Load a saved model, as SB3 does. Like SB3's, the file can run code: load only files that you trust.

        :param path: a path or an open binary file
        :param env: the env to train on; not needed to predict
        :param device: where the model runs
        :param custom_objects: values to use in place of saved ones, which are then not unpickled
        :param print_system_info: whether to print the versions that saved the file, and the present ones
        :param force_reset: whether training starts with a reset of the env
        :param kwargs: attributes to change
        :raises ValueError: if the file is damaged, another algorithm's, or in a newer format
        """
        if isinstance(path, str | os.PathLike):
            source = os.fspath(path)
            with open_path(source, "r", suffix="zip") as file:
                archive = io.BytesIO(file.read())
        else:
            if path.seekable():
                path.seek(0)
            source, archive = "The stream", io.BytesIO(path.read())
        saved_by = read_stamp(archive, source)["algorithm"]
        if saved_by != cls._algorithm_name():
            raise ValueError(
                f"{source} holds another algorithm, {saved_by}, not {cls._algorithm_name()}: use {saved_by}.load()"
            )
        return super().load(archive, env, device, custom_objects, print_system_info, force_reset, **kwargs)


def _without_numpy(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value)(map(_without_numpy, value))
    return value.item() if isinstance(value, np.generic | np.ndarray) else value
