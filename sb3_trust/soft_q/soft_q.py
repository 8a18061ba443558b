"""Soft Q-learning: one critic, no actor and a fixed temperature."""

from typing import Any, ClassVar

import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_trust.core.constructors import arguments
from sb3_trust.core.hyperparameters import POSITIVE, Rule
from sb3_trust.soft_q.core import Transitions
from sb3_trust.soft_q.discrete_sac import DiscreteSAC
from sb3_trust.soft_q.policies import SoftQPolicy

__all__ = ["SoftQ"]

#: The default temperature, as a share of a typical reward.
_TEMPERATURE = 0.05


class SoftQ(DiscreteSAC):
    """Soft Q-learning for Discrete action spaces (Haarnoja et al. 2017): the policy is softmax(Q / ent_coef).

    It is :class:`~sb3_trust.DiscreteSAC` with one critic, no actor and a fixed temperature, and its other arguments
    mean the same.

    :param ent_coef: The temperature, in the unit of the rewards. It may be changed between updates. By default it
        is 0.05 times a typical reward, which ``auto_scale`` measures.
    :param cloning_weight: How strongly the policy is drawn to the expert's actions, as the learner of SQIL or DAC
    """

    _rules: ClassVar[dict[str, Rule]] = {"ent_coef": POSITIVE}
    _default_ent_coef: float | None = None

    def __init__(
        self,
        policy: str | type[SoftQPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = 1e-3,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 128,
        tau: float = 0.02,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 2,
        gradient_steps: int = 1,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        ent_coef: float | None = None,
        target_update_interval: int = 1,
        averaging_window: int = 500,
        max_grad_norm: float | None = 10.0,
        optimism: float = 0.0,
        fast_path: bool = True,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        auto_scale: bool = True,
        use_masking: bool = False,
        cloning_weight: float | None = None,
    ) -> None:
        super().__init__(**arguments(locals()))

    def _setup_model(self) -> None:
        if self.ent_coef is None:
            self.ent_coef = self._default_ent_coef = _TEMPERATURE
        super()._setup_model()

    @property
    def _is_default(self) -> bool:
        """Whether the temperature follows the rewards. It stops doing so once the user sets it."""
        return self.auto_scale and self._reward_source is None and self.ent_coef == self._default_ent_coef

    def _measure_rewards(self, batch: Transitions) -> None:
        super()._measure_rewards(batch)
        if self._is_default:
            self.ent_coef = self._default_ent_coef = _TEMPERATURE * self._unit

    @property
    def _backs_up_entropy(self) -> bool:
        # Until a reward has given the default temperature a unit, its bonus would be of an arbitrary size.
        return self._reward_scale > 0 or not self._is_default

    def _policy_arguments(self) -> dict[str, Any]:
        return {"n_critics": 1} | super()._policy_arguments()
