"""Adversarial Inverse Reinforcement Learning (Fu et al. 2018)."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_trust.core.algorithm import TrustAlgorithm
from sb3_trust.core.constructors import arguments
from sb3_trust.core.hyperparameters import FLAG, NON_NEGATIVE, NONE, Rule
from sb3_trust.demos.expert import ExpertSteps
from sb3_trust.imitation.adversarial.gail import GAIL
from sb3_trust.imitation.adversarial.learned_reward import LearnedReward
from sb3_trust.imitation.adversarial.likelihood import log_probs
from sb3_trust.imitation.adversarial.steps import Steps
from sb3_trust.ops.imitation_rewards import absorbing_value
from sb3_trust.units.normalization import observation_normalizer

#: The floor of log π. Without it, one action that the policy has ruled out would outweigh all other steps.
_MIN_LOG_PROB = -10.0


class AIRL(GAIL):
    """Adversarial Inverse Reinforcement Learning: imitation that also yields a reward function.

    Paper: https://arxiv.org/abs/1710.11248

    The discriminator's logit is f − log π(a|s), with f = g(s, a) + γ h(s′) − h(s). The arguments not listed here are
    those of :class:`GAIL`. The policy is not pretrained.

    :param shaping: whether f has the term γ h(s′) − h(s). It needs the demonstrations' next observations.
    :param state_only: whether g sees the observation alone, which makes it likelier to hold under other dynamics
    :param entropy_weight: the learner's reward is f − ``entropy_weight`` · log π(a|s). By default it is the paper's 1,
        and 0.5 for Box actions.
    """

    _rules: ClassVar[dict[str, Rule]] = {"shaping": FLAG, "state_only": FLAG, "entropy_weight": NON_NEGATIVE | NONE}

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        demonstrations: Any = None,
        learner: type[BaseAlgorithm] | None = None,
        learner_kwargs: dict[str, Any] | None = None,
        *,
        shaping: bool = True,
        state_only: bool = False,
        entropy_weight: float | None = None,
        absorbing_states: bool = True,
        multi_head: bool = False,
        gradient_penalty_coef: float = 0.01,
        disc_learning_rate: float | Schedule = 3e-3,
        disc_batch_size: int = 512,
        disc_gradient_steps: int = 8,
        disc_update_interval: int = 64,
        disc_buffer_size: int = 32_768,
        disc_max_grad_norm: float | None = 10.0,
        disc_net_arch: Sequence[int] = (64, 64),
        learning_rate: float | Schedule | None = None,
        gamma: float | None = None,
        auto_scale: bool = True,
        fast_path: bool = True,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        self.shaping = shaping
        self.state_only = state_only
        self.entropy_weight = entropy_weight
        self._saw_normalized = False
        super().__init__(**arguments(locals(), without=tuple(AIRL._rules)), pretrain=False)

    def _check_hyperparameters(self) -> None:
        super()._check_hyperparameters()
        if self.multi_head and self.state_only:
            raise ValueError("multi_head gives g an output for each action, so it cannot go with state_only")

    def _check_expert(self, expert: ExpertSteps) -> None:
        super()._check_expert(expert)
        if isinstance(self.learner, TrustAlgorithm) and self.learner.use_masking:
            raise ValueError(
                "AIRL needs the policy's probability of each demonstrated action, which depends on action_masks(), "
                "and it does not use the demonstrations' masks. Use GAIL or SQIL on this env."
            )

    def _train_discriminator(self, own: Steps, own_terminal_rate: float) -> None:
        self._saw_normalized = observation_normalizer(self.env) is not None
        super()._train_discriminator(own, own_terminal_rate)

    @property
    def _entropy_weight(self) -> float:
        # A smooth f cannot follow a sharp density, and the full bonus would then keep a Gaussian policy too wide.
        default = 0.5 if isinstance(self.action_space, spaces.Box) else 1.0
        return default if self.entropy_weight is None else self.entropy_weight

    @th.no_grad()
    def _logit_offsets(self, steps: Steps) -> th.Tensor:
        return -th.cat([log_probs(self.learner, part) for part in steps.chunks()]).clamp(min=_MIN_LOG_PROB)

    def _rewards_from(self, scores: th.Tensor, steps: Steps) -> th.Tensor:
        return scores + self._entropy_weight * self._logit_offsets(steps)

    def _absorbing_rewards_from(self, scores: th.Tensor) -> th.Tensor:
        # The absorbing state has no policy. Giving it the mean log π keeps entropy from deciding when episodes end.
        return th.full_like(scores, self._absorbing_logit - (1 - self._entropy_weight) * self._mean_offset)

    def wrap_reward(self, env: GymEnv | str) -> VecEnv:
        """An env whose reward is the learned g, to train another agent on. Give that agent this model's ``gamma``.

        The reward is a copy, which later training leaves alone. With ``absorbing_states``, a terminal step also pays
        the absorbing state's value. The env's own reward moves to ``info["env_reward"]``, and is what ``Monitor`` logs.

        :param env: an env, its id or a ``VecEnv``, which shows observations as the training env did
        """
        env = self._wrap_env(maybe_make_env(env, 0))
        check_for_correct_spaces(env, self.observation_space, self.action_space)
        normalizer = observation_normalizer(env)
        if self._saw_normalized and (normalizer is None or normalizer.training):
            raise ValueError(
                "The reward was learned on normalised observations. Wrap the env in a VecNormalize that has the "
                "training env's statistics and training=False."
            )
        if normalizer is not None and not self._saw_normalized:
            raise ValueError("The reward was learned on raw observations. Put VecNormalize outside wrap_reward().")
        ending = absorbing_value(self._absorbing_logit - self._mean_offset, self.gamma) if self.absorbing_states else 0
        return LearnedReward(env, self.discriminator, ending)
