"""Soft Q-learning: one critic, no actor and a fixed temperature."""

from typing import Any, ClassVar

import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_trust.common.constructors import arguments
from sb3_trust.common.hyperparameters import POSITIVE, Rule
from sb3_trust.soft_q.discrete_sac import DiscreteSAC
from sb3_trust.soft_q.policies import SoftQPolicy

__all__ = ["SoftQ"]


class SoftQ(DiscreteSAC):
    """Soft Q-learning for Discrete action spaces (Haarnoja et al. 2017): the policy is softmax(Q / ent_coef).

    It is :class:`~sb3_trust.DiscreteSAC` with one critic, no actor and a fixed temperature, and its other arguments
    mean the same.

    :param ent_coef: The temperature, in the unit of the rewards. It may be changed between updates.
    """

    _rules: ClassVar[dict[str, Rule]] = {"ent_coef": POSITIVE}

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
        ent_coef: float = 0.05,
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
    ) -> None:
        super().__init__(**arguments(locals()))

    def _full_policy_kwargs(self) -> dict[str, Any]:
        return {"n_critics": 1} | super()._full_policy_kwargs()
