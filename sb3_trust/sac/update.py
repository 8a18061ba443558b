"""One update of Soft Actor-Critic: its losses, and the steps of the critics, the actor and the temperature."""

import math
from collections.abc import Iterator
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import sac as sb3
from torch.nn import functional

from sb3_trust.core.demo_replay import batches_at_once
from sb3_trust.core.off_policy import TrustOffPolicyAlgorithm
from sb3_trust.core.replay import ReplayBatch, as_batch, map_batches
from sb3_trust.core.replay_loop import ReplayLoop
from sb3_trust.core.temperature import within_bounds
from sb3_trust.fast import follow, unchanged
from sb3_trust.ops.observations import Obs
from sb3_trust.sac import schedules
from sb3_trust.sac.accelerator import Accelerator, ActorObjective
from sb3_trust.sac.cloning import imitation_error
from sb3_trust.sac.networks import (
    Choice,
    action_values,
    choice_values,
    choose,
)
from sb3_trust.sac.units import Units
from sb3_trust.units.descent import Descent

#: The most gradient steps whose targets are computed in one pass.
_GROUP = 10
#: The critics' updates before a cloned actor starts to follow them. Untrained critics would undo the cloning.
_HEAD_START = 500


class _SoftActorCritic(TrustOffPolicyAlgorithm, sb3.SAC, ReplayLoop):  # type: ignore[misc]
    """What ``SAC`` computes from replayed steps. The critics of any costs follow those of the reward."""

    actor: Any
    critic: Any
    policy_delay: int
    critic_reduction: str
    cloning_weight: float | None
    demonstrations: Any
    _units: Units
    _is_cloned = False
    _accelerator: Accelerator | None = None

    def _train(self, gradient_steps: int, batch_size: int) -> None:
        self.policy.set_training_mode(True)
        self._update_learning_rate([self.actor.optimizer, self.critic.optimizer])
        descend_actor, descend_critic = self._descents()
        self._accelerator = self._present_accelerator()
        critic_losses, actor_losses, surpluses = [], [], []
        with np.errstate(over="ignore", invalid="ignore"):  # each loss and gradient is checked
            for batch, targets in self._batches_with_targets(gradient_steps, batch_size):
                critic_losses.append(self._step_critics(batch, targets, descend_critic))
                self._n_updates += 1
                if self._n_updates % self.policy_delay == 0 and not self._actor_waits:
                    loss, log_prob = self._step_actor(batch, descend_actor)
                    actor_losses.append(loss)
                    surpluses.append(-log_prob.mean().item() - self._target_entropy(batch.action_masks))
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/ent_coef", self._temperature)
        self.logger.record("train/critic_loss", fmean(critic_losses))
        if actor_losses:
            self.logger.record("train/actor_loss", fmean(actor_losses))
            self._learn_temperature(surpluses)

    def _batches_with_targets(self, n_batches: int, batch_size: int) -> Iterator[tuple[ReplayBatch, th.Tensor]]:
        """The target critics move slowly, so several batches share one pass through them, and then one move."""
        batches, interval = map(as_batch, self._sample_batches(n_batches, batch_size)), self.target_update_interval
        size = min(_GROUP, math.ceil(0.2 * interval / self.tau), batches_at_once(self.replay_buffer, batch_size))
        while group := list(islice(batches, size)):
            joined = group[0] if len(group) == 1 else map_batches(lambda *parts: th.cat(parts), *group)
            with th.no_grad():
                targets = self._critic_targets(joined)
            n_moves = (self._n_updates + len(group)) // interval - self._n_updates // interval
            yield from zip(group, targets.split([len(batch.rewards) for batch in group], dim=1), strict=True)
            follow(self.critic_target, self.critic, 1 - (1 - self.tau) ** n_moves)

    def _step_critics(self, batch: ReplayBatch, targets: th.Tensor, descend: Descent) -> float:
        if self._accelerator is None:
            return descend(self._critic_loss(batch, targets), "critic loss")
        loss = self._accelerator.critic_backward(batch, targets, self._critic_units())
        return descend.along_gradients(loss, "critic loss")

    def _step_actor(self, batch: ReplayBatch, descend: Descent) -> tuple[float, th.Tensor]:
        """Returns the loss, and the log-probabilities of the actor's actions."""
        if self._accelerator is None:
            choice = self._choose(batch.observations, batch.action_masks)
            return descend(self._actor_loss(batch, choice), "actor loss"), choice.log_prob
        loss, log_prob = self._accelerator.actor_backward(batch, self._actor_objective(batch))
        return descend.along_gradients(loss, "actor loss"), log_prob

    def _critic_targets(self, batch: ReplayBatch) -> th.Tensor:
        """Each critic's (n_members, batch) targets. The reward's is r + γ (Q̄(s′, a′) − α log π(a′|s′))."""
        if self._accelerator is None:
            actions, log_prob = self._choose(batch.next_observations, batch.next_action_masks)
            values = choice_values(self.critic_target, batch.next_observations, actions)
        else:
            values, log_prob = self._accelerator.next_values(batch.next_observations)
        discounts = self._discounts(batch)
        future = self._reward_value(values) - self._temperature_in_targets * log_prob
        n_critics = self.critic.n_critics
        targets = (batch.rewards.flatten() + discounts * future).expand(n_critics, -1)
        return th.cat([targets, self._cost_targets(batch, discounts, values[n_critics:])])

    def _cost_targets(self, batch: ReplayBatch, discounts: th.Tensor, next_values: th.Tensor) -> th.Tensor:
        return next_values

    def _critic_loss(self, batch: ReplayBatch, targets: th.Tensor) -> th.Tensor:
        """Half the sum of the critics' mean squared errors, each in its own unit."""
        weights = targets.new_tensor([[1 / unit] for unit in self._critic_units()])
        if batch.next_action_masks is not None:  # an empty mask means that the next state's mask is not known
            weights = weights * batch.next_action_masks.any(dim=1)
        values = action_values(self.critic, batch.observations, batch.actions)
        return functional.mse_loss(values * weights, targets * weights) * (len(values) / 2)

    def _actor_loss(self, batch: ReplayBatch, choice: Choice) -> th.Tensor:
        """(α log π − Q + Σ λ Q_cost) / (1 + Σ λ) for the actor's own ``choice`` of actions, and any cloning term.

        Each value is in its own unit.
        """
        values = choice_values(self.critic, batch.observations, choice.actions)
        objective, n_critics = self._actor_objective(batch), self.critic.n_critics
        if objective.takes_minimum:
            values = th.cat([self._reward_value(values).expand(n_critics, -1), values[n_critics:]])
        # The sum over the critics is one product, because each torch call costs more than its arithmetic.
        loss = choice.log_prob.addmv(values.T, values.new_tensor(objective.critics), beta=objective.entropy).mean()
        if objective.cloning:
            loss = loss + objective.cloning * imitation_error(self.actor, batch, slice(-batch.n_demonstrated, None))
        return loss

    def _actor_objective(self, batch: ReplayBatch) -> ActorObjective:
        multipliers, units, n_critics = self._cost_multipliers(), self._units, self.critic.n_critics
        share = 1 / (1 + sum(multipliers))
        costs = [share * multiplier / unit for multiplier, unit in zip(multipliers, units.costs, strict=True)]
        return ActorObjective(
            entropy=share * self._temperature / units.reward,
            critics=[-share / (n_critics * units.reward)] * n_critics + costs,
            takes_minimum=self.critic_reduction == "min",
            cloning=self._cloning_weight() if batch.n_demonstrated else 0.0,
        )

    def _cost_multipliers(self) -> list[float]:
        return []

    def _cloning_weight(self) -> float:
        if self.cloning_weight is not None:
            return self.cloning_weight
        return 0.0 if self.demonstrations is None else schedules.cloning_weight(self._current_progress_remaining)

    def _choose(self, obs: Obs, masks: th.Tensor | None = None) -> Choice:
        if self.use_sde:
            self.actor.reset_noise()
        return choose(self.actor, obs, masks)

    def _reward_value(self, values: th.Tensor) -> th.Tensor:
        """Reduce all critics' (n_members, batch) values to the (batch,) value of the reward."""
        values = values[: self.critic.n_critics]
        return values.mean(dim=0) if self.critic_reduction == "mean" else values.amin(dim=0)

    def _discounts(self, batch: ReplayBatch) -> th.Tensor:
        """What multiplies each next state's value. It is 0 at a terminal state."""
        return ((1 - batch.dones) * (self.gamma if batch.discounts is None else batch.discounts)).flatten()

    @property
    def _temperature(self) -> float:
        """The weight α of the entropy. As in SB3, it is in the reward's raw units."""
        return self.ent_coef_tensor.item() if self.log_ent_coef is None else math.exp(self.log_ent_coef.item())

    @property
    def _temperature_in_targets(self) -> float:
        """A learnt α is left out until a first reward has given the values a unit, and always for Discrete actions.

        Their entropy is never negative, and so would pay the agent for staying alive.
        """
        has_unit = self._units.sizes[0] > 0 or not self.auto_scale or self._reward_source is not None
        counts = self.log_ent_coef is None or (has_unit and isinstance(self.action_space, spaces.Box))
        return self._temperature if counts else 0.0

    @th.no_grad()
    def _entropy_bonus(self, obs: Obs) -> float:
        """What the critics' targets add to a step's reward in these states, on average."""
        return -self._temperature_in_targets * self._choose(obs).log_prob.mean().item()

    def _target_entropy(self, masks: th.Tensor | None) -> float:
        return schedules.target_entropy(self.target_entropy, self._current_progress_remaining, self.action_space, masks)

    def _learn_temperature(self, surpluses: list[float]) -> None:
        """Take one step for all of an update's actor steps: down if their entropies exceeded the target."""
        if self.log_ent_coef is None or self.ent_coef_optimizer is None:
            return
        before, surplus = self._temperature, fmean(surpluses)
        # It has to follow the values' changes of size, so it learns three times as fast as the networks start.
        self.ent_coef_optimizer.param_groups[0]["lr"] = min(3 * float(self.lr_schedule(1)) * len(surpluses), 0.1)
        self.logger.record("train/ent_coef_loss", math.log(before) * surplus)
        self.log_ent_coef.grad = th.full_like(self.log_ent_coef, surplus)
        Descent(self.ent_coef_optimizer, fast_path=self.fast_path).step("temperature's loss")
        if self.auto_scale:
            self.log_ent_coef.data.fill_(math.log(within_bounds(self._temperature, before, self._units.reward)))

    @property
    def _actor_waits(self) -> bool:
        return self._is_cloned and self._n_updates <= _HEAD_START

    def _descents(self) -> tuple[Descent, Descent]:
        """What steps the actor, and what steps the critics, during one update."""
        frames = self._scaling.frames(self._scaled_layers())
        actor, critic = (Descent(each.optimizer, frames, self.fast_path) for each in (self.actor, self.critic))
        return actor, critic

    def _present_accelerator(self) -> Accelerator | None:
        """The accelerator, if the networks and the losses are those that it knows."""
        if not (self.fast_path and _has_stock_losses(self)):
            return None
        networks = self.actor, self.critic, self.critic_target
        if self._accelerator is not None and self._accelerator.serves(*networks):
            return self._accelerator
        return Accelerator.of(*networks)

    def _critic_units(self) -> list[float]:
        return [self._units.reward] * self.critic.n_critics + self._units.costs


#: The methods whose work the accelerator repeats. It is not used once any of them is overridden.
_has_stock_losses = unchanged(_SoftActorCritic, "_critic_loss", "_actor_loss", "_choose", "_reward_value")
