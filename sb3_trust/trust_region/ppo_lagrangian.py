"""PPO with Lagrange multipliers under PID control (Ray et al. 2019; Stooke et al. 2020)."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, RolloutBufferSamples, Schedule
from stable_baselines3.common.utils import explained_variance

from sb3_trust._guards import restored_on_error
from sb3_trust.core import hyperparameters as rules
from sb3_trust.core.actor_critic import actor_critic_layers, evaluate_actions
from sb3_trust.core.constructors import arguments
from sb3_trust.core.costs import CostLimit
from sb3_trust.ops.lagrangian import clipped_surrogate, lagrangian_advantages, pid_step
from sb3_trust.trust_region.base import _CostCriticLearner
from sb3_trust.trust_region.batch import Batch, whole_rollout
from sb3_trust.trust_region.cost_critics import with_costs
from sb3_trust.trust_region.critics import fit_critics, next_units
from sb3_trust.units.scaling import Scaled

_OWN_ARGUMENTS = (
    *("cost_gamma", "cost_gae_lambda", "pid_kp", "pid_ki", "pid_kd"),
    *("fast_path", "auto_scale", "use_masking", "_init_setup_model"),
)


class PPOLagrangian(_CostCriticLearner, PPO):
    """PPO on the reward's advantage less each cost's, weighted by a multiplier that rises while the cost is too high.

    The arguments not listed here are those of SB3's ``PPO``.

    :param target_kl: as in ``PPO``, but on by default, because one long step can carry the cost far past its limit
    :param cost_limit: as in :class:`CPO`
    :param cost_margin: as in :class:`CPO`
    :param pid_kp: the gain on the present excess, which is measured against its own recent size. The gains act on
        log(1 + multiplier).
    :param pid_ki: the gain on the sum of past excesses; with the other two at 0, this is the plain Lagrangian method.
        A multiplier sets how fast the cost moves, so that term alone swings the cost about its aim.
    :param pid_kd: the gain on a rise of the excess
    :param gae_lambda: as in :class:`CPO`
    :param cost_gamma: as in :class:`CPO`
    :param cost_gae_lambda: as in :class:`CPO`
    :param fast_path: as in :class:`TRPO`
    :param auto_scale: as in :class:`TRPO`
    :param use_masking: as in :class:`TRPO`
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
        **dict.fromkeys(("pid_kp", "pid_ki", "pid_kd"), rules.NON_NEGATIVE),
    }

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 1e-3,
        n_steps: int = 2048,
        batch_size: int = 256,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float | None = None,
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
        target_kl: float | None = 0.02,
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
        pid_kp: float = 1.0,
        pid_ki: float = 0.05,
        pid_kd: float = 0.0,
        cost_gamma: float | None = None,
        cost_gae_lambda: float | None = None,
        fast_path: bool = True,
        auto_scale: bool = True,
        use_masking: bool = False,
    ) -> None:
        # PPO's constructor would meet these with an AssertionError that names neither.
        rules.integer(2 if normalize_advantage else 1).check("batch_size", batch_size)
        rules.POSITIVE_INT.check("n_steps", n_steps)
        super().__init__(**arguments(locals(), without=_OWN_ARGUMENTS), _init_setup_model=False)
        self.cost_gamma, self.cost_gae_lambda = cost_gamma, cost_gae_lambda
        self.pid_kp, self.pid_ki, self.pid_kd = pid_kp, pid_ki, pid_kd
        self.fast_path, self.auto_scale, self.use_masking = fast_path, auto_scale, use_masking
        #: The typical size of the reward's return, and then of each cost's.
        self._value_units: list[float] = []
        self._integrals: list[float] = []
        self._last_errors: list[float] = []
        if _init_setup_model:
            self._setup_model()

    def _scaled_layers(self) -> list[Scaled]:
        return [
            *actor_critic_layers(self.policy, self.auto_scale, self._reward_unit),
            *self.cost_critics.scaled_layers(),
        ]

    @property
    def _reward_unit(self) -> float:
        return (self._value_units[0] if self.auto_scale and self._value_units else 0.0) or 1.0

    def _train(self) -> None:
        """Set the multipliers, run PPO's epochs on the mixed advantage, then fit the cost critics."""
        buffer = self.rollout_buffer
        batch = with_costs(whole_rollout(buffer), *self._costs)
        mixed = lagrangian_advantages(batch.advantages[0], batch.advantages[1:], self._multipliers())
        mixed = mixed.reshape(buffer.buffer_size, buffer.n_envs).astype(np.float32)
        buffer.advantages = buffer.swap_and_flatten(mixed) if buffer.generator_ready else mixed
        self._value_units = next_units(self._value_units, batch.returns)
        self._update_learning_rate([self.policy.optimizer, self.cost_optimizer])
        with restored_on_error(self._trained_tensors()):
            self._run_epochs()
            self._fit_cost_critics(batch)
        returns = batch.returns[0]
        self.logger.record("train/explained_variance", explained_variance(returns - batch.advantages[0], returns))
        if hasattr(self.policy, "log_std"):
            self.logger.record("train/std", self.policy.log_std.exp().mean().item())
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _loss(self, batch: RolloutBufferSamples, masks: th.Tensor | None) -> tuple[th.Tensor, dict[str, th.Tensor]]:
        """PPO's loss on a minibatch, and the figures to log. ``batch.advantages`` already holds the costs."""
        actions = batch.actions.long().flatten() if isinstance(self.action_space, spaces.Discrete) else batch.actions
        values, log_probs, entropies = evaluate_actions(self.policy, batch.observations, actions, masks)
        values, advantages, log_ratios = values.flatten(), batch.advantages, log_probs - batch.old_log_prob
        if self.normalize_advantage and len(advantages) > 1:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        ratios, clip_range = log_ratios.exp(), self._scheduled(self.clip_range)
        policy_loss = -clipped_surrogate(ratios, advantages, clip_range).mean()
        if self.clip_range_vf is not None:
            reach = self._scheduled(self.clip_range_vf)
            values = values.clamp(batch.old_values - reach, batch.old_values + reach)
        value_loss = ((values - batch.returns) / self._reward_unit).square().mean()
        entropy_loss = log_probs.mean() if entropies is None else -entropies.mean()
        loss = policy_loss + self.ent_coef * entropy_loss + self.vf_coef * value_loss
        with th.no_grad():
            return loss, {
                "policy_gradient_loss": policy_loss,
                "value_loss": value_loss * self._reward_unit**2,
                "entropy_loss": entropy_loss,
                "approx_kl": (ratios - 1 - log_ratios).mean(),
                "clip_fraction": ((ratios - 1).abs() > clip_range).float().mean(),
            }

    def _scheduled(self, schedule: Any) -> float:
        return schedule(self._current_progress_remaining)

    def _minibatches(self) -> Iterator[tuple[RolloutBufferSamples, th.Tensor | None]]:
        buffer: Any = self.rollout_buffer
        if buffer.action_masks is None:
            yield from ((samples, None) for samples in buffer.get(self.batch_size))
            return
        # `get` does not tell which rows it drew, so here it only flattens the buffer.
        next(buffer.get(1))
        masks = buffer.to_torch(buffer.swap_and_flatten(buffer.action_masks))
        for rows in th.as_tensor(np.random.permutation(len(masks))).split(self.batch_size):
            yield buffer._get_samples(rows.numpy()), masks[rows]

    def _run_epochs(self) -> None:
        self.policy.set_training_mode(True)
        descent = self._descent(self.policy.optimizer, self.max_grad_norm)
        logs: dict[str, list[float]] = defaultdict(list)
        too_far = False
        for _ in range(self.n_epochs):
            logs["approx_kl"].clear()  # SB3 logs the last epoch's
            for minibatch, masks in self._minibatches():
                loss, figures = self._loss(minibatch, masks)
                for name, value in figures.items():
                    logs[name].append(value.item())
                if too_far := self.target_kl is not None and logs["approx_kl"][-1] > 1.5 * self.target_kl:
                    break
                descent(loss)
            self._n_updates += 1
            if too_far:
                break
        for name, values in logs.items():
            self.logger.record(f"train/{name}", float(np.mean(values)))
        self.logger.record("train/loss", loss.item())
        for name in ("clip_range", "clip_range_vf"):
            if getattr(self, name) is not None:
                self.logger.record(f"train/{name}", self._scheduled(getattr(self, name)))

    def _fit_cost_critics(self, batch: Batch) -> None:
        critics, frames = (
            [self.cost_critics.as_critic(self.cost_optimizer)],
            self._scaling.frames(self._scaled_layers()),
        )
        data = batch.observations, batch.returns[1:], self._value_units[1:]
        losses = fit_critics(self.policy, critics, *data, self.n_epochs, self.batch_size, self.fast_path, frames)
        self.constraints.record("constraint/{}_value_loss", losses)

    def _multipliers(self) -> np.ndarray:
        errors, gains = self.constraints.standard_excess, (self.pid_kp, self.pid_ki, self.pid_kd)
        outputs, integrals = pid_step(
            errors, np.array(self._integrals or 0.0), *gains, np.array(self._last_errors or errors)
        )
        self._last_errors, self._integrals = errors.tolist(), integrals.tolist()
        multipliers = np.expm1(np.maximum(outputs, 0.0))
        self.constraints.record("constraint/{}_multiplier", multipliers)
        return multipliers
