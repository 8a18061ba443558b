"""Discriminator-Actor-Critic (Kostrikov et al. 2019)."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_trust.core.algorithm import TrustAlgorithm
from sb3_trust.core.constructors import arguments
from sb3_trust.core.hyperparameters import BELOW_ONE, Rule
from sb3_trust.demos.expert import ExpertSteps
from sb3_trust.imitation.adversarial.endings import Endings
from sb3_trust.imitation.adversarial.gail import GAIL
from sb3_trust.imitation.adversarial.learners import OFF_POLICY, merged, sac_for
from sb3_trust.imitation.adversarial.steps import Steps, usable_rows
from sb3_trust.sac import SAC
from sb3_trust.soft_q import DiscreteSAC

_REPLAY_ARGUMENTS = (
    *("buffer_size", "learning_starts", "batch_size", "tau"),
    *("train_freq", "gradient_steps", "optimize_memory_usage", "ent_coef"),
)
#: One in this many of the discriminator's samples is a terminal step, if both sides have any.
_ENDING_INTERVAL = 8
#: How far the rewards' baseline moves towards the learner's mean reward in a round. The critics have to follow it.
_BASELINE_RATE = 0.1


class DAC(GAIL):
    """Discriminator-Actor-Critic: GAIL with an off-policy learner, for few demonstrations and few env steps.

    Paper: https://arxiv.org/abs/1809.02925

    The arguments not listed here are those of :class:`GAIL`. Those from ``buffer_size`` to ``ent_coef`` are the
    learner's, as in :class:`SQIL`.

    :param learner: by default this package's ``SAC`` for Box actions and ``DiscreteSAC`` for Discrete ones. It may
        also be ``SoftQ``, SB3's ``SAC``, or a subclass of any of them.
    :param demonstration_share: the share of each of the learner's batches that comes from the demonstrations. With 0,
        the demonstrations need no next observations.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = SAC.policy_aliases
    _rules: ClassVar[dict[str, Rule]] = {"demonstration_share": BELOW_ONE}
    _learners = OFF_POLICY
    _action_spaces = (spaces.Discrete, spaces.Box)

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        demonstrations: Any = None,
        learner: type[BaseAlgorithm] | None = None,
        learner_kwargs: dict[str, Any] | None = None,
        *,
        demonstration_share: float = 0.25,
        reward_type: str = "probability",
        absorbing_states: bool = True,
        multi_head: bool = False,
        gradient_penalty_coef: float = 0.3,
        disc_learning_rate: float | Schedule = 1e-3,
        disc_batch_size: int = 256,
        disc_gradient_steps: int = 8,
        disc_update_interval: int = 100,
        disc_max_grad_norm: float | None = 10.0,
        disc_net_arch: Sequence[int] = (64, 64),
        learning_rate: float | Schedule | None = None,
        gamma: float | None = None,
        buffer_size: int | None = None,
        learning_starts: int | None = None,
        batch_size: int | None = None,
        tau: float | None = None,
        train_freq: int | tuple[int, str] | None = None,
        gradient_steps: int | None = None,
        optimize_memory_usage: bool | None = None,
        ent_coef: float | str | None = None,
        auto_scale: bool = True,
        use_masking: bool | None = None,
        fast_path: bool = True,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        given = arguments(locals(), without=("demonstration_share",))
        given["learner_kwargs"] = merged(learner_kwargs, {name: given.pop(name) for name in _REPLAY_ARGUMENTS})
        self.demonstration_share = demonstration_share
        self._endings = Endings()
        super().__init__(**given)

    def _choose_learner(self) -> type[BaseAlgorithm]:
        return DiscreteSAC if isinstance(self.action_space, spaces.Discrete) else sac_for(self.policy_class)

    def _learner_defaults(self, learner_class: type[BaseAlgorithm]) -> dict[str, Any]:
        defaults = super()._learner_defaults(learner_class) | {"cloning_weight": 0.3}
        # Only our replay buffer adds up fresh rewards over several steps.
        if issubclass(learner_class, TrustAlgorithm) and "replay_buffer_class" not in self.learner_kwargs:
            defaults["n_steps"] = 3
        if learner_class is DiscreteSAC:
            # Rewards between 0 and 1 differ too little for its usual first temperature.
            defaults["ent_coef"] = "auto_0.1"
            if not self.learner_kwargs.keys() & {"train_freq", "gradient_steps"}:
                # As many gradient steps as SAC takes, in groups that share one pass through the discriminator.
                defaults |= {"train_freq": 48, "gradient_steps": 24}
            if isinstance(self.policy_class, str):
                defaults["policy_kwargs"] = {"layer_norm": True}
        return defaults

    @property
    def _shown_share(self) -> float:
        return self.demonstration_share

    def _round_samples(self, rows: np.ndarray, own: Steps) -> tuple[np.ndarray, Steps]:
        """Show both sides' terminal steps more often than they occur.

        A terminal step's score is paid for ever, but such steps are so rare that a smooth discriminator would score a
        crash like the landing next to it.
        """
        shown = np.flatnonzero(self._expert_steps.terminated)
        ended = np.flatnonzero(own.terminated.cpu().numpy())
        if not (self.absorbing_states and len(shown) and len(ended)):
            return rows, own
        own_rows = np.arange(len(own))
        places = np.arange(_ENDING_INTERVAL - 1, len(own), _ENDING_INTERVAL)
        rows[places] = np.random.choice(shown, len(places))
        own_rows[places] = np.random.choice(ended, len(places))
        return rows, own[own_rows]

    def _train_discriminator(self, own: Steps, own_terminal_rate: float) -> None:
        super()._train_discriminator(own, own_terminal_rate)
        if self.absorbing_states:
            self._endings.update(own, self._scores)
            if isinstance(self.action_space, spaces.Discrete):
                self._centre_rewards(own)

    def _centre_rewards(self, own: Steps) -> None:
        """A terminal step is paid its future at once, while the other values have to grow from 0.

        A policy that picks the best of a few actions would therefore rush to end its episodes, and then overcorrect.
        With Box actions the rewards stay as they are, because DAC then imitates more reliably from the low values.
        """
        rate = _BASELINE_RATE if self._n_batches else 1.0
        self._replay_baseline += rate * (float(self._step_rewards(own).mean()) - self._replay_baseline)

    def _absorbing_rewards_from(self, scores: th.Tensor) -> th.Tensor:
        return super()._absorbing_rewards_from(self._endings.judged(scores))

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_endings"]

    def _check_expert(self, expert: ExpertSteps) -> None:
        usable_rows(expert, with_next=self.demonstration_share > 0)
