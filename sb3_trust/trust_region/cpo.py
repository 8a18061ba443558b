"""Constrained Policy Optimization (Achiam et al. 2017)."""

from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_trust.constraints import Constraints
from sb3_trust.constraints.controller import integrate, relative_excess
from sb3_trust.core.constructors import arguments
from sb3_trust.core.costs import CostLimit
from sb3_trust.core.hyperparameters import NON_NEGATIVE, Rule
from sb3_trust.core.rollouts import Rollout, StepObserver
from sb3_trust.ops.constrained_step import Step, StepCase, constrained_step, worst_scaled_violation
from sb3_trust.trust_region.batch import Batch
from sb3_trust.trust_region.cost_critics import COST_RULES, cost_advantages, make_cost_critics, with_costs
from sb3_trust.trust_region.critics import Critic
from sb3_trust.trust_region.local_model import LocalModel
from sb3_trust.trust_region.trpo import TRPO, Proposal
from sb3_trust.units.scaling import Scaled

_OWN_ARGUMENTS = ("cost_limit", "cost_margin", "cost_feedback", "cost_gamma", "cost_gae_lambda", "_init_setup_model")


class CPO(TRPO):
    """Constrained Policy Optimization: TRPO's step, subject to a limit on each cost.

    The arguments not listed here are those of :class:`TRPO`.

    :param batch_size: twice TRPO's, for steadier critics: the step rests on the difference of their advantages
    :param cost_limit: the most that an episode's undiscounted cost may be on average. A number limits
        ``info["cost"]``, and a dict each of its keys. ``None`` takes the env's ``metadata["cost_limit"]``, or else 25.
        The attribute may be changed between updates.
    :param cost_margin: the share of the limit to leave free. ``"auto"`` sets it from the standard error of the cost's
        estimate, and shortens the steps in the last quarter of ``learn()``.
    :param cost_feedback: the gain of the integral term, which tightens a constraint while its cost stays too high.
        With this and ``cost_margin`` at 0, the update is the paper's.
    :param cost_gamma: the discount factor of the cost critics; by default ``gamma``
    :param cost_gae_lambda: the costs' ``gae_lambda``; by default the reward's
    """

    _rules: ClassVar[dict[str, Rule]] = {"cost_feedback": NON_NEGATIVE, **COST_RULES}
    #: Noise pays costs too. A wider start spends many updates on shrinking it, and meanwhile learns to do nothing.
    _first_noise = 0.5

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
        auto_scale: bool = True,
        use_masking: bool = False,
    ) -> None:
        super().__init__(**arguments(locals(), without=_OWN_ARGUMENTS), _init_setup_model=False)
        self.cost_limit, self.cost_margin, self.cost_feedback = cost_limit, cost_margin, cost_feedback
        self.cost_gamma, self.cost_gae_lambda = cost_gamma, cost_gae_lambda
        #: The logarithm of the factor by which each cost is overstated, to make up for the bias of the step.
        self._integrals: list[float] = []
        self._last_case = int(StepCase.UNCONSTRAINED)
        if _init_setup_model:
            self._setup_model()

    @property
    def cost_limits(self) -> dict[str, float]:
        """The present limit of each ``info`` key. To change one, set ``cost_limit``."""
        return self.constraints.limits

    def _build_networks(self) -> None:
        super()._build_networks()
        self.constraints = Constraints(self)
        self.cost_critics, self.cost_optimizer = make_cost_critics(self)

    def _scaled_layers(self) -> list[Scaled]:
        return [*super()._scaled_layers(), *self.cost_critics.scaled_layers()]

    def _before_learning(self, reset_num_timesteps: bool) -> None:
        self.constraints.start(reset_num_timesteps)

    def _after_learning(self) -> None:
        self.constraints.finish()

    def _start_observing(self) -> StepObserver:
        return self.constraints.observe

    def _store(self, rollout: Rollout, buffer: RolloutBuffer) -> None:
        super()._store(rollout, buffer)
        self._costs = cost_advantages(self, rollout, self.constraints.update())

    def _batch(self) -> Batch:
        return with_costs(super()._batch(), *self._costs)

    def _propose(self, model: LocalModel) -> Proposal:
        basis, gradients = self._search_space(model)
        b = gradients[1:]
        c = self._violations()
        step = self._solve(model, basis, gradients, c)
        self._last_case = int(step.case)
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

    def _step_share(self) -> float:
        share = self.constraints.step_share()
        if self._last_case != StepCase.RECOVERY:
            return min(share, super()._step_share())
        # Noise alone can call for a recovery step, and a full one would then undo the settling.
        return 1.0 if self.constraints.clearly_over.any() else share

    def _violations(self) -> np.ndarray:
        """Each constraint's excess per step, which is the unit of the cost surrogates."""
        constraints, estimate = self.constraints, self.constraints.estimate
        feedback = estimate.per_episode * np.expm1(self._integrate())
        constraints.record("constraint/{}_feedback", feedback)
        # A shortened step weighs the excess more, or the integral would outrun it and swing the cost about its aim.
        share = constraints.step_share() or 1.0
        return (constraints.excess / np.sqrt(share) + feedback) / estimate.episode_length

    def _integrate(self) -> np.ndarray:
        """Update the integral terms.

        The samples that predict a step's effect on a cost also chose the step, so the prediction is biased, and the
        cost would settle away from its aim. The term scales the cost that the step sees until it no longer does.
        """
        constraints, before = self.constraints, np.array(self._integrals or 0.0)
        aims, limits = constraints.aims, constraints.finite_limits
        # It may give back the margin but no more, and it stands still where it could not have changed the last step.
        lowest = np.log(np.divide(aims, limits, out=np.ones_like(aims), where=limits > 0))
        if self._last_case == StepCase.UNCONSTRAINED:
            lowest = np.maximum(lowest, np.minimum(before, 0))
        is_saturated = constraints.clearly_over & (self._last_case == StepCase.RECOVERY)
        excess = np.where(is_saturated, 0.0, constraints.relative_excess)
        integrals = integrate(before, excess, self.cost_feedback, lowest) * (self.cost_feedback > 0)
        self._integrals = integrals.tolist()
        return integrals

    def _fit_critics(self, batch: Batch, critic: Critic) -> None:
        losses = self._fit(batch, [critic, self.cost_critics.as_critic(self.cost_optimizer)])
        self.constraints.record("constraint/{}_value_loss", losses[1:])

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "constraints", "_costs"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        state_dicts, variables = super()._get_torch_save_params()
        return [*state_dicts, "cost_critics", "cost_optimizer"], variables

    def _get_plain_state(self) -> dict[str, Any]:
        return super()._get_plain_state() | {"constraints": self.constraints.get_state()}

    def _set_plain_state(self, state: dict[str, Any]) -> None:
        super()._set_plain_state(state)
        self.constraints.set_state(state["constraints"])
        if state.get("feedback"):  # format 1 held the terms in the costs' units
            shares = relative_excess(np.maximum(state["feedback"], 0.0), self.constraints.finite_limits, np.inf)
            self._integrals = np.log1p(shares).tolist()
