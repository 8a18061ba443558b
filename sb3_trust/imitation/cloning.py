"""What BC, DAgger, ASAF and ASQF share: each fits SB3's ``ActorCriticPolicy`` directly to an expert's actions."""

from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.utils import update_learning_rate

from sb3_trust.core.actor_critic import actor_critic_layers, start_without_units
from sb3_trust.core.hyperparameters import FLAG, NON_NEGATIVE, NONE, POSITIVE, SCHEDULE, Rule
from sb3_trust.core.on_policy import BatchedOnPolicyAlgorithm
from sb3_trust.demos.cloning import clone
from sb3_trust.demos.expert import ExpertSteps
from sb3_trust.imitation.base import ImitationAlgorithm
from sb3_trust.imitation.likelihood import Samples, log_probs
from sb3_trust.units.scaling import Scaled


def _first_rate(progress_remaining: float) -> float:
    return 3e-3


class CloningAlgorithm(ImitationAlgorithm):
    """Their policy, its units and its learning rate."""

    policy: ActorCriticPolicy
    max_grad_norm: Any
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = PPO.policy_aliases
    _rules: ClassVar[dict[str, Rule]] = {
        "learning_rate": NON_NEGATIVE | SCHEDULE | NONE,
        "max_grad_norm": POSITIVE | NONE,
        "fast_path": FLAG,
    }
    _action_spaces: ClassVar[Any] = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)

    def _setup_lr_schedule(self) -> None:
        if self.learning_rate is None:
            self.lr_schedule = _first_rate
        else:
            super()._setup_lr_schedule()

    def _set_rate(self, share: float) -> None:
        """Set the user's learning rate, or this share of the default one.

        Near a deterministic expert the gradient's noise does not shrink by itself, so the default rate has to.
        """
        rate = self.lr_schedule(self._current_progress_remaining) * (share if self.learning_rate is None else 1)
        update_learning_rate(self.policy.optimizer, rate)
        self.logger.record("train/learning_rate", rate)

    def _build_networks(self) -> None:
        if self.auto_scale:
            start_without_units(self.policy, self.policy_kwargs)

    def _scaled_layers(self) -> list[Scaled]:
        return actor_critic_layers(self.policy, self.auto_scale)

    def _check_expert(self, expert: ExpertSteps) -> None:
        if self.use_masking:
            expert.check_masks()

    def _clone(self, expert: ExpertSteps, n_seen: int, batch_size: int = 64) -> None:
        """Fit the policy to that many demonstrated steps by their likelihood."""

        def loss(steps: np.ndarray) -> th.Tensor:
            return -self._log_probs(self._samples(expert, steps)).mean()

        if n_batches := int(n_seen // batch_size):
            self.policy.set_training_mode(True)
            clone(self, expert, loss, self.policy.parameters(), n_batches, batch_size, max_norm=self.max_grad_norm)

    def _samples(self, expert: ExpertSteps, steps: np.ndarray) -> Samples:
        masks = expert.allowed_actions(steps) if self.use_masking else None
        return Samples.of(self.policy, expert.observations(steps), expert.actions[steps], masks)

    def _log_probs(self, batch: Samples) -> th.Tensor:
        """log π(a|s), of shape (batch,)."""
        return log_probs(self.policy, batch, self.fast_path)

    def _log_progress(self) -> None:
        if hasattr(self.policy, "log_std"):
            self.logger.record("train/std", self.policy.log_std.exp().mean().item())
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")


class CloningInRounds(CloningAlgorithm, BatchedOnPolicyAlgorithm):
    """Collects a rollout before each round of fitting."""

    def __init__(
        self, demonstrations: Any, batch_size: int, fast_path: bool, auto_scale: bool, use_masking: bool, **kwargs: Any
    ) -> None:
        # There is no reward to discount and no critic to weigh, but SB3's on-policy base class wants these arguments.
        kwargs |= {"gamma": 1.0, "gae_lambda": 1.0, "ent_coef": 0.0, "vf_coef": 0.0}
        kwargs |= {"use_sde": False, "sde_sample_freq": -1, "_init_setup_model": False}
        super().__init__(supported_action_spaces=self._action_spaces, **kwargs)
        self.demonstrations, self.batch_size = demonstrations, batch_size
        self.fast_path, self.auto_scale, self.use_masking = fast_path, auto_scale, use_masking

    def _share_left(self, round_steps: int, done: float) -> float:
        """The share of this ``learn()`` that is left, once the share ``done`` of the latest round has been learnt."""
        left = max(self._total_timesteps - self.num_timesteps, 0) + (1 - done) * round_steps
        return left / (max(self._total_timesteps, self.num_timesteps) - self._num_timesteps_at_start)
