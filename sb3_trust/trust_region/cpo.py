"""Constrained Policy Optimization (Achiam et al. 2017)."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_trust.common.constructors import arguments
from sb3_trust.common.costs import CostLimit
from sb3_trust.common.hyperparameters import NON_NEGATIVE, Rule
from sb3_trust.ops.constrained_step import Step, StepCase, constrained_step, worst_scaled_violation
from sb3_trust.trust_region.aim import MIN_UPDATES_TO_SETTLE, settling_length
from sb3_trust.trust_region.batch import Batch
from sb3_trust.trust_region.constrained import COST_ARGUMENTS, ConstrainedAlgorithm
from sb3_trust.trust_region.critics import Critic
from sb3_trust.trust_region.feedback import in_proportion, next_terms
from sb3_trust.trust_region.local_model import LocalModel
from sb3_trust.trust_region.trpo import TRPO, Proposal

#: Above this many limits, a recovery step keeps its full length even while the other steps settle.
_CLEARLY_OVER = 1.1
_OWN_ARGUMENTS = (*COST_ARGUMENTS, "cost_feedback", "_init_setup_model")


class CPO(ConstrainedAlgorithm, TRPO):
    """Constrained Policy Optimization: TRPO's step, subject to a limit on each cost.

    The arguments not listed here are those of :class:`TRPO`.

    :param batch_size: twice TRPO's, for steadier critics: the step rests on the difference of their advantages
    :param cost_limit: the most that an episode's undiscounted cost may be on average. A number limits
        ``info["cost"]``, and a dict each of its keys. ``None`` takes the env's ``metadata["cost_limit"]``, or else 25.
        The attribute may be changed between updates.
    :param cost_margin: the share of the limit to leave free; ``"auto"`` sets it from how much the cost scatters,
        and shortens the steps in the last quarter of ``learn()``
    :param cost_feedback: the gain with which a lasting excess tightens the constraint. With this and ``cost_margin``
        at 0, the update is the paper's.
    :param cost_gamma: the discount factor of the cost critics; by default ``gamma``
    :param cost_gae_lambda: the costs' ``gae_lambda``; by default the reward's
    """

    _rules: ClassVar[dict[str, Rule]] = {"cost_feedback": NON_NEGATIVE}

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 1e-3,
        n_steps: int = 2048,
        batch_size: int = 256,
        gamma: float = 0.99,
        cg_max_steps: int = 15,
        cg_damping: float = 0.1,
        line_search_shrinking_factor: float = 0.8,
        line_search_max_iter: int = 10,
        n_critic_updates: int = 10,
        gae_lambda: float = 0.95,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        normalize_advantage: bool = True,
        target_kl: float = 0.01,
        sub_sampling_factor: int = 1,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        cost_limit: CostLimit | None = None,
        cost_margin: float | str = "auto",
        cost_feedback: float = 0.1,
        cost_gamma: float | None = None,
        cost_gae_lambda: float | None = None,
        min_std: float | Schedule = 0.0,
        joint_kl: bool = False,
        fast_path: bool = True,
    ) -> None:
        super().__init__(**arguments(locals(), without=_OWN_ARGUMENTS), _init_setup_model=False)
        self._set_cost_arguments(cost_limit, cost_margin, cost_gamma, cost_gae_lambda)
        self.cost_feedback = cost_feedback
        #: What is added to each episode cost's excess, where that cost is at its aim.
        self._feedback: list[float] = []
        self._last_case = int(StepCase.UNCONSTRAINED)
        #: Updates since a constraint last bound a step.
        self._free_steps = MIN_UPDATES_TO_SETTLE
        if _init_setup_model:
            self._setup_model()

    def _batch(self) -> Batch:
        batch = super()._batch()
        return replace(
            batch,
            advantages=np.vstack([batch.advantages, self._costs.advantages]),
            returns=np.vstack([batch.returns, self._costs.returns]),
        )

    def _propose(self, model: LocalModel) -> Proposal:
        basis, gradients = self._search_space(model)
        b = gradients[1:]
        c = self._violations()
        step = self._solve(model, basis, gradients, c)
        self._last_case = int(step.case)
        self._free_steps = self._free_steps + 1 if step.case is StepCase.UNCONSTRAINED else 0
        self.logger.record("train/step_case", self._last_case)

        def recovers(gains: np.ndarray) -> bool:
            # Asking each cost to fall would reject every length where two constraints are opposed.
            return worst_scaled_violation(b, c + gains[1:]) < worst_scaled_violation(b, c)

        def keeps_limits(gains: np.ndarray) -> bool:
            # Reward may be given up only to come back within a limit.
            return bool(np.all(gains[1:] <= np.maximum(-c, 0)) and (gains[0] > 0 or worst_scaled_violation(b, c) > 0))

        return Proposal(step.vector, recovers if step.case is StepCase.RECOVERY else keeps_limits)

    def _solve(self, model: LocalModel, basis: np.ndarray, gradients: np.ndarray, c: np.ndarray) -> Step:
        """The step in the weights, given the gradients in the coordinates of ``basis``."""
        step = constrained_step(gradients[0], gradients[1:], c, self._radius)
        return Step(step.vector @ basis, step.case)

    def _settles(self) -> bool:
        steps = self._total_timesteps - self._num_timesteps_at_start
        return self.cost_margin == "auto" and steps >= MIN_UPDATES_TO_SETTLE * self.n_steps * self.n_envs

    def _step_share(self) -> float:
        if not self._settles() or self._free_steps >= MIN_UPDATES_TO_SETTLE:
            return 1.0
        limits = np.array(list(self.cost_limits.values()))
        if self._last_case == StepCase.RECOVERY and np.any(self._costs.estimate.per_episode > _CLEARLY_OVER * limits):
            return 1.0
        start = self._num_timesteps_at_start
        return settling_length((self.num_timesteps - start) / (self._total_timesteps - start))

    def _violations(self) -> np.ndarray:
        """Each constraint's excess per step, which is the unit of the cost surrogates."""
        excess, limits = self._excess_over_aims()
        last_case = StepCase(self._last_case)
        terms = next_terms(np.array(self._feedback or 0.0), excess, limits, self.cost_feedback, last_case)
        self._feedback, costs = terms.tolist(), self._costs.estimate.per_episode
        feedback = in_proportion(terms, costs, costs - excess)
        self._record_costs("constraint/{}_feedback", feedback)
        # A shortened step weighs the excess more, or the feedback would outrun it and swing the cost about its aim.
        return (excess / np.sqrt(self._step_share()) + feedback) / self._costs.estimate.episode_length

    def _fit_critics(self, batch: Batch, critic: Critic) -> None:
        losses = self._fit(batch, [critic, self.cost_critics.as_critic(self.cost_optimizer)])
        self._record_costs("constraint/{}_value_loss", losses[1:])
