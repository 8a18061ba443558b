"""Constrained Policy Optimization (Achiam et al. 2017)."""

from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_trust.core.constructors import arguments
from sb3_trust.core.costs import CostLimit
from sb3_trust.core.hyperparameters import NON_NEGATIVE, NONE, Rule
from sb3_trust.ops.constrained_step import Step, StepCase, constrained_step, worst_scaled_violation
from sb3_trust.ops.lagrangian import MAX_INTEGRAL, pid_step
from sb3_trust.trust_region.base import _CostCriticLearner
from sb3_trust.trust_region.batch import Batch
from sb3_trust.trust_region.cost_critics import with_costs
from sb3_trust.trust_region.critics import Critic
from sb3_trust.trust_region.local_model import LocalModel
from sb3_trust.trust_region.trpo import TRPO, Proposal, Region
from sb3_trust.units.scaling import Scaled

_OWN_ARGUMENTS = ("cost_feedback", "cost_gamma", "cost_gae_lambda", "_init_setup_model")
#: TRPO's trust region, which is CPO's too while there is no cost to keep.
_TRPO = Region(max_kl=0.01, damping=0.1)
#: Under a limit, much of each step goes to keeping it. So the default region widens to this KL of the whole action, and
#: is damped as much less.
_JOINT_KL = 0.03
#: The default region shrinks after a step from within the limits to this share over an aim, and grows back slowly.
_FAR_OVER, _SHRINKING, _GROWTH = 0.3, 0.5, 1.05
#: It also shrinks over this share of a long ``learn()`` call before the trials, as there is no time to recover from a
#: bad step, but never below this share of its KL.
_SETTLING, _LEAST_SHARE = 0.4, 0.1
#: The samples that measure the curvature. A convolutional network's is dear, and far smaller than TRPO's damping.
_N_SAMPLES, _N_IMAGES, _IMAGE_DAMPING = 1024, 256, 0.001


class CPO(_CostCriticLearner, TRPO):
    """Constrained Policy Optimization: TRPO's step, subject to a limit on each cost.

    The arguments not listed here are those of :class:`TRPO`.

    :param batch_size: twice TRPO's, for steadier critics: the step rests on the difference of their advantages
    :param gae_lambda: by default it starts at 0.95, and falls as far as 0.5 while the critics' errors are mere noise
    :param target_kl: by default 0.03 for the whole action, but no less than TRPO's 0.01 for each of its dimensions.
        That default shrinks towards the end of a long ``learn()`` call.
    :param cg_damping: by default TRPO's 0.1, less where the default ``target_kl`` is wider, and 0.001 for images
    :param cost_limit: the most that an episode's undiscounted cost may be on average. A number limits
        ``info["cost"]``, and a dict each of its keys. ``None`` takes the env's ``metadata["cost_limit"]``, or else 25.
        The attribute may be changed between updates.
    :param cost_margin: the share of the limit to leave free. ``"auto"`` sets it from the noise of the cost, and ends a
        long ``learn()`` call with the average of its last policies.
    :param cost_feedback: the gain of the integral term, which tightens a constraint while its cost stays too high.
        With this and ``cost_margin`` at 0, the update is the paper's.
    :param cost_gamma: the discount factor of the cost critics; by default ``gamma``
    :param cost_gae_lambda: the costs' ``gae_lambda``; by default the reward's
    """

    _rules: ClassVar[dict[str, Rule]] = {"cost_feedback": NON_NEGATIVE, "cg_damping": NON_NEGATIVE | NONE}
    _default_kl: float | None = None
    _trust, _was_within = 1.0, False

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 1e-3,
        n_steps: int = 2048,
        batch_size: int = 256,
        gamma: float = 0.99,
        cg_max_steps: int = 15,
        cg_damping: float | None = None,
        line_search_shrinking_factor: float = 0.8,
        line_search_max_iter: int = 10,
        n_critic_updates: int = 10,
        gae_lambda: float | None = None,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        normalize_advantage: bool = True,
        target_kl: float | None = None,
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
        self.cost_feedback, self.cost_gamma, self.cost_gae_lambda = cost_feedback, cost_gamma, cost_gae_lambda
        #: The logarithm of the factor by which each cost is overstated, to make up for the bias of the step.
        self._integrals: list[float] = []
        self._last_case = int(StepCase.UNCONSTRAINED)
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        if self.target_kl is None:
            self._require_spaces()
            self.target_kl = self._default_kl = max(_TRPO.max_kl, _JOINT_KL / self._kl_divisor)
        super()._setup_model()

    def _region(self) -> Region:
        is_default, given = self.target_kl == self._default_kl, self.cg_damping
        if self.constraints.is_idle:
            return Region(_TRPO.max_kl if is_default else self.target_kl, _TRPO.damping if given is None else given)
        max_kl, damping, n_samples = self.target_kl, _TRPO.damping, _N_SAMPLES
        if is_default:
            damping *= _TRPO.max_kl / max_kl
            max_kl *= self._kl_share
        if any(isinstance(module, th.nn.Conv2d) for module in self.policy.modules()):
            damping, n_samples = _IMAGE_DAMPING, _N_IMAGES
        return Region(max_kl, damping if given is None else given, n_samples)

    @property
    def _kl_share(self) -> float:
        """The share of the default ``target_kl`` that the next step may use."""
        left = self._current_progress_remaining if self._trials and self.cost_margin == "auto" else 1.0
        settled = float(np.interp(left - self.trial_share, (0, _SETTLING), (_LEAST_SHARE, 1)))
        return min(self._trust, settled) if self.target_kl == self._default_kl else 1.0

    def _adapt_trust(self) -> None:
        """A step that has carried a cost from within its limit to far over it was too long for the linear model."""
        constraints = self.constraints
        is_far = bool((constraints.clearly_over & (constraints.relative_excess > _FAR_OVER)).any())
        factor = _GROWTH if not is_far else _SHRINKING if self._was_within else 1.0
        self._trust = min(max(self._trust * factor, _LEAST_SHARE), 1.0)
        self._was_within = all(verdict.within for verdict in constraints.verdict().values())

    def _scaled_layers(self) -> list[Scaled]:
        return [*super()._scaled_layers(), *self.cost_critics.scaled_layers()]

    def _train(self) -> None:
        self._adapt_trust()
        super()._train()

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
        return 1.0 if self._last_case == StepCase.RECOVERY else super()._step_share()

    def _violations(self) -> np.ndarray:
        """Each constraint's excess per step, which is the unit of the cost surrogates."""
        constraints, estimate = self.constraints, self.constraints.estimate
        units = np.where(constraints.units > 0, constraints.units, np.abs(estimate.per_episode))
        # The bias that the integral makes up for is in proportion to the step's length.
        feedback = units * np.expm1(self._integrate()) * np.sqrt(self._kl_share) * constraints.is_limited
        constraints.record("constraint/{}_feedback", feedback)
        return (constraints.excess + feedback) / estimate.episode_length

    def _integrate(self) -> np.ndarray:
        """Update the integral terms.

        The samples that predict a step's effect on a cost also chose the step, so the prediction is biased, and the
        cost would settle away from its aim. The term adds to the cost that the step sees until it no longer does.
        """
        constraints, before = self.constraints, np.array(self._integrals or 0.0)
        # It may give back the margin but no more, and it stands still where it could not have changed the last step.
        margins, units = constraints.finite_limits - constraints.aims, constraints.units
        lowest = -np.log1p(np.divide(margins, units, out=np.zeros_like(units), where=units > 0))
        if self._last_case == StepCase.UNCONSTRAINED:
            lowest = np.maximum(lowest, np.minimum(before, 0))
        is_saturated = constraints.clearly_over & (self._last_case == StepCase.RECOVERY)
        errors = np.where(is_saturated, 0.0, constraints.relative_excess)
        gain = self.cost_feedback * constraints.haste
        integrals = pid_step(errors, before, 0.0, gain, bounds=(lowest, MAX_INTEGRAL))[1]
        self._integrals = (integrals * (gain > 0)).tolist()
        return np.array(self._integrals)

    def _fit_critics(self, batch: Batch, critic: Critic) -> None:
        losses = self._fit(batch, [critic, self.cost_critics.as_critic(self.cost_optimizer)])
        self.constraints.record("constraint/{}_value_loss", losses[1:])
