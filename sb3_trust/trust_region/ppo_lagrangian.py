"""PPO with Lagrange multipliers under PID control (Ray et al. 2019; Stooke et al. 2020)."""

from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_trust.common import hyperparameters as rules
from sb3_trust.common.constructors import arguments
from sb3_trust.common.costs import CostLimit
from sb3_trust.common.guards import finite_gradients, require_finite, restored_on_error
from sb3_trust.common.optimizers import fused
from sb3_trust.ops.lagrangian import lagrangian_advantages, pid_multipliers
from sb3_trust.trust_region.batch import whole_rollout
from sb3_trust.trust_region.constrained import COST_ARGUMENTS, ConstrainedAlgorithm
from sb3_trust.trust_region.critics import fit_critics
from sb3_trust.trust_region.value_units import next_units

_OWN_ARGUMENTS = (*COST_ARGUMENTS, "pid_kp", "pid_ki", "pid_kd", "fast_path", "_init_setup_model")


class PPOLagrangian(ConstrainedAlgorithm, PPO):
    """SB3's PPO on the reward's advantage less each cost's, weighted by a multiplier that a PID controller sets.

    The arguments not listed here are those of SB3's ``PPO``. The controller sees a cost's excess as a share of its
    limit, so its gains suit any unit of cost.

    :param cost_limit: as in :class:`CPO`
    :param cost_margin: as in :class:`CPO`
    :param pid_kp: the gain on the present excess
    :param pid_ki: the gain on the sum of past excesses; with the other two at 0, this is the plain Lagrangian method
    :param pid_kd: the gain on a rise of the excess
    :param cost_gamma: as in :class:`CPO`
    :param cost_gae_lambda: as in :class:`CPO`
    :param fast_path: as in :class:`TRPO`
    """

    _rules: ClassVar[dict[str, rules.Rule]] = {
        "batch_size": rules.POSITIVE_INT,
        "n_epochs": rules.POSITIVE_INT,
        "clip_range": rules.NON_NEGATIVE | rules.SCHEDULE,
        "clip_range_vf": rules.POSITIVE | rules.SCHEDULE | rules.NONE,
        "normalize_advantage": rules.FLAG,
        "ent_coef": rules.FINITE,
        "vf_coef": rules.NON_NEGATIVE,
        "max_grad_norm": rules.POSITIVE,
        "target_kl": rules.POSITIVE | rules.NONE,
        "pid_kp": rules.NON_NEGATIVE,
        "pid_ki": rules.NON_NEGATIVE,
        "pid_kd": rules.NON_NEGATIVE,
    }

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 3e-4,
        n_steps: int = 2048,
        batch_size: int = 64,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: float | Schedule = 0.2,
        clip_range_vf: float | Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        target_kl: float | None = None,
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
        pid_kp: float = 0.5,
        pid_ki: float = 0.05,
        pid_kd: float = 0.1,
        cost_gamma: float | None = None,
        cost_gae_lambda: float | None = None,
        fast_path: bool = True,
    ) -> None:
        # PPO's constructor would meet these with an AssertionError that names neither.
        rules.integer(2 if normalize_advantage else 1).check("batch_size", batch_size)
        rules.POSITIVE_INT.check("n_steps", n_steps)
        super().__init__(**arguments(locals(), without=_OWN_ARGUMENTS), _init_setup_model=False)
        self._set_cost_arguments(cost_limit, cost_margin, cost_gamma, cost_gae_lambda)
        self.pid_kp, self.pid_ki, self.pid_kd = pid_kp, pid_ki, pid_kd
        self.fast_path = fast_path
        self._value_units: list[float] = []
        self._integrals: list[float] = []
        self._last_errors: list[float] = []
        if _init_setup_model:
            self._setup_model()

    def train(self) -> None:
        """Set the multipliers, run PPO's epochs on the mixed advantage, then fit the cost critics."""
        buffer, costs = self.rollout_buffer, self._costs
        batch = whole_rollout(buffer)
        mixed = lagrangian_advantages(batch.advantages[0], costs.advantages, self._multipliers())
        mixed = mixed.reshape(buffer.buffer_size, buffer.n_envs).astype(np.float32)
        buffer.advantages = buffer.swap_and_flatten(mixed) if buffer.generator_ready else mixed
        optimizer = self.policy.optimizer
        with restored_on_error(self._trained_tensors()):
            with fused(optimizer, self.fast_path), finite_gradients(optimizer):
                super().train()
            require_finite("loss", self.logger.name_to_value["train/loss"])
            self._update_learning_rate(self.cost_optimizer)
            critics, obs = [self.cost_critics.as_critic(self.cost_optimizer)], batch.observations
            units = next_units(self._value_units, costs.returns)
            losses = fit_critics(
                self.policy, critics, obs, costs.returns, units, self.n_epochs, self.batch_size, self.fast_path
            )
        self._value_units = units
        self._record_costs("constraint/{}_value_loss", losses)

    def _multipliers(self) -> np.ndarray:
        excess, limits = self._excess_over_aims()
        # Capped at one limit, so that a start far above it does not wind the integral up. A limit of 0 leaves the sign.
        errors = np.clip(excess / np.maximum(limits, 1e-30), -1.0, 1.0)
        multipliers, integrals = pid_multipliers(
            errors,
            np.array(self._last_errors or errors),
            np.array(self._integrals or 0.0),
            self.pid_kp,
            self.pid_ki,
            self.pid_kd,
        )
        self._last_errors, self._integrals = errors.tolist(), integrals.tolist()
        self._record_costs("constraint/{}_multiplier", multipliers)
        return multipliers
