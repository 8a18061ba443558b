"""What DiscreteSAC, SoftQ and DistralSoftQ share: acting within masks, and the loop of critic updates."""

import math
from collections import defaultdict
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback

from sb3_trust._guards import require_finite
from sb3_trust.core.acting import masked_logits, sample_categorical
from sb3_trust.core.hyperparameters import FLAG, NON_NEGATIVE, NONE, POSITIVE, POSITIVE_INT, Rule, suggesting
from sb3_trust.core.off_policy import TrustOffPolicyAlgorithm
from sb3_trust.core.replay import BaseTrustBuffer, ReplayBatch, as_batch
from sb3_trust.core.rollouts import is_watched
from sb3_trust.fast import follow
from sb3_trust.ops.observations import Obs
from sb3_trust.ops.soft_losses import critic_loss, optimism_loss
from sb3_trust.ops.soft_values import valid_only
from sb3_trust.soft_q.accelerator import Accelerator
from sb3_trust.soft_q.acting import RolloutLogits
from sb3_trust.soft_q.networks import StackedNetwork
from sb3_trust.soft_q.policies import BaseSoftPolicy
from sb3_trust.soft_q.units import MEMORY, scaled_layers, start_below_endless_costs, units_of
from sb3_trust.units.descent import Descent
from sb3_trust.units.scaling import Scaled
from sb3_trust.units.values import next_sizes

#: The aids to exploration fade out over this share of ``learn()``, which leaves the rest for the values to settle.
_EXPLORING = 0.8


class Transitions(NamedTuple):
    """A batch as an update reads it.

    The observations, preprocessed for the networks, have one row a transition. The other tensors have the shape
    (batch,), or (n_tasks, batch) in Distral, and the masks have a further axis for the actions.
    """

    observations: Obs
    actions: th.Tensor
    rewards: th.Tensor
    #: What multiplies the next state's value: 0 at a terminal state
    discounts: th.Tensor
    next_observations: Obs
    masks: th.Tensor | None
    next_masks: th.Tensor | None
    #: False where the next mask was lost at a time limit, so that there is no target
    known: th.Tensor | None
    #: How many rows, at the end, come from demonstrations
    n_demonstrated: int


class _SoftQCore(TrustOffPolicyAlgorithm):
    """A subclass gives ``_next_values``, and ``_update``, which takes one gradient step."""

    policy: BaseSoftPolicy
    action_space: spaces.Discrete
    #: Whether training runs without a callback or a subclass, which could change the networks between updates.
    _is_left_alone = False
    _n_frozen_networks = 0

    #: See ``optimism_loss``.
    _holds_best_value = False
    _rules: ClassVar[dict[str, Rule]] = {
        "target_update_interval": POSITIVE_INT,
        "max_grad_norm": POSITIVE | NONE,
        "optimism": NON_NEGATIVE,
        "fast_path": FLAG,
    }

    @suggesting("For Box actions, use SAC.")
    def __init__(
        self,
        *,
        n_steps: Any,
        target_update_interval: int,
        max_grad_norm: float | None,
        optimism: Any,
        fast_path: bool,
        auto_scale: bool,
        use_masking: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            support_multi_env=True, sde_support=False, supported_action_spaces=(spaces.Discrete,), **kwargs
        )
        self.n_steps = n_steps
        self.target_update_interval = target_update_interval
        self.max_grad_norm = max_grad_norm
        self.optimism = optimism
        self.fast_path = fast_path
        self.auto_scale = auto_scale
        self.use_masking = use_masking
        #: Each task's root mean square reward, once ``auto_scale`` has measured it
        self._reward_sizes: list[float] = []

    def _setup_model(self) -> None:
        super()._setup_model()
        self._rollout_logits: RolloutLogits | None = None
        self._share_coefficients()

    def _build_networks(self) -> None:
        # Values that start at 0 stay there until a reward comes, so the policy stays uniform.
        if self.auto_scale:
            for critic in self._critics():
                critic.zero_outputs()
        self._scaling.standardize_one_hot(self._scaled_layers())

    def _critics(self) -> list[StackedNetwork]:
        """The trained critics, and then their copies."""
        return [self.policy.critic, *self.policy.followers_of(self.policy.critic)]

    @property
    def _unit(self) -> Any:
        """The size of a typical reward: a number, or (n_tasks, 1, 1) for several tasks."""
        if not (self.auto_scale and self._reward_sizes):
            return 1.0
        units = units_of(self._reward_sizes)
        return units[0] if len(units) == 1 else th.tensor(units, device=self.device).view(-1, 1, 1)

    def _scaled_layers(self) -> list[Scaled]:
        policy, layers = self.policy, []
        for network in policy.trained_networks() if self.auto_scale else ():
            unit = self._unit if network is policy.critic else None
            layers += scaled_layers(network, policy.followers_of(network), unit)
        return layers

    def _measure_rewards(self, batch: Transitions) -> None:
        """Follow the rewards' unit. They are read from the batches, since normalising or relabelling changes them."""
        if self.auto_scale and self._reward_source is None:
            shape = (-1, batch.rewards.shape[-1])
            # One-hot states have no direction in which a network could extrapolate.
            if not self._reward_sizes and not isinstance(self.observation_space, spaces.Discrete):
                start_below_endless_costs(self._critics(), batch.rewards.view(shape), batch.discounts.view(shape))
            rewards = batch.rewards.numpy(force=True).reshape(shape)
            sizes = next_sizes(self._reward_sizes, rewards, 1 / (1 + MEMORY * self._n_updates))
            if not math.isfinite(sum(sizes)):
                require_finite("critic loss", sum(sizes))
            self._reward_sizes = sizes

    def _share_coefficients(self) -> None:
        """Copy the fixed coefficients to the policy, which holds them so that it can act, and be saved, by itself."""
        raise NotImplementedError

    def set_parameters(self, *args: Any, **kwargs: Any) -> None:
        super().set_parameters(*args, **kwargs)
        self._share_coefficients()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_rollout_logits", "_is_left_alone"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []

    def _before_learning(self, reset_num_timesteps: bool) -> None:
        if self.use_masking and not isinstance(self.replay_buffer, BaseTrustBuffer):
            raise ValueError(
                f"A {type(self.replay_buffer).__name__} cannot keep the env's action masks: "
                "leave replay_buffer_class as None, or pass HerReplayBuffer"
            )
        self._rollout_logits = None
        self._share_coefficients()

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the NumPy views would not follow the copied weights.
        return vars(self) | {"_rollout_logits": None}

    def _collect_and_train(self, callback: BaseCallback, log_interval: int) -> bool:
        self._is_left_alone = not is_watched(callback) and type(self).__module__.startswith("sb3_trust.")
        try:
            return super()._collect_and_train(callback, log_interval)
        finally:
            self._is_left_alone = False

    def _acting(self) -> RolloutLogits:
        acting = self._rollout_logits
        if acting is None or not (self._is_left_alone or acting.serves(self.policy, self.fast_path)):
            is_ours = type(self.policy) in self.policy_aliases.values()
            acting = self._rollout_logits = RolloutLogits(self.policy, self.fast_path, is_ours)
        return acting

    def _accelerator(self, acting: RolloutLogits) -> Accelerator | None:
        """The accelerator, if the networks, the losses and the optimizer are those that it knows."""
        policy, accelerator = self.policy, acting.accelerator
        if self._is_left_alone and accelerator is not None and accelerator.is_ready:
            return accelerator
        if acting.in_numpy is None or not self._has_stock_losses():
            return None
        if accelerator is None or not accelerator.serves(policy):
            if not Accelerator.suits(policy):
                return None
            accelerator = acting.accelerator = Accelerator(policy)
        accelerator.adopt(policy.optimizer, self._n_frozen_networks)
        return accelerator if accelerator.is_ready else None

    def _has_stock_losses(self) -> bool:
        """Whether the methods whose work the accelerator repeats are all as we wrote them."""
        raise NotImplementedError

    def _sample_action(
        self, learning_starts: int, action_noise: Any = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        if self.num_timesteps < learning_starts:
            logits = np.zeros((n_envs, self.policy.n_actions))
        elif self._scaling.is_waiting and self._scaling.hides(self._scaled_layers()):
            logits = self._acting()(self._scaling.blank(self._last_obs))
        else:
            logits = self._acting()(self._last_obs)
        masks = None if self._masking.env is None else self._masking.env.read()
        actions = sample_categorical(masked_logits(logits, masks))
        return actions, actions

    def _store_transition(self, replay_buffer: ReplayBuffer, *args: Any, **kwargs: Any) -> None:
        if isinstance(replay_buffer, BaseTrustBuffer):
            if (env := self._masking.env) is not None:
                replay_buffer.add_masks(env.masks, env.next_masks)
            elif replay_buffer.action_masks is not None:
                replay_buffer.add_masks(*np.ones((2, self.n_envs, self.policy.n_actions), dtype=bool))
        super()._store_transition(replay_buffer, *args, **kwargs)

    @th.enable_grad()
    def _train(self, gradient_steps: int, batch_size: int) -> None:
        # Switching every module's mode, and back for the next rollout, takes as long as a small update.
        if not (acting := self._acting()).is_stock:
            self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        logs = defaultdict(list)
        for samples in self._sample_batches(gradient_steps, batch_size):
            batch = self._prepare(as_batch(samples))
            self._measure_rewards(batch)
            self._share_coefficients()
            accelerator = self._accelerator(acting)
            for key, value in self._update(batch, accelerator).items():
                logs[key].append(value)
            self._n_updates += 1
            if self._n_updates % self.target_update_interval == 0:
                self._follow(self.policy.critic_target, self.policy.critic, self.tau, accelerator)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for key, values in logs.items():
            self.logger.record(f"train/{key}", sum(values) / len(values))

    @staticmethod
    def _follow(follower: StackedNetwork, leader: StackedNetwork, rate: float, accelerator: Accelerator | None) -> None:
        if accelerator is None:
            follow(follower, leader, rate)
        else:
            accelerator.follow(follower, rate)

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return (-1,)

    def _prepare(self, batch: ReplayBatch) -> Transitions:
        shape, n_actions = self._batch_shape, self.policy.n_actions
        masks = next_masks = known = None
        if batch.action_masks is not None and batch.next_action_masks is not None:
            masks, next_masks = (
                each.reshape(*shape, n_actions) for each in (batch.action_masks, batch.next_action_masks)
            )
            known = next_masks.any(-1)
            next_masks = next_masks | ~known.unsqueeze(-1)
        full = self.gamma if batch.discounts is None else batch.discounts
        discounts = batch.dones.logical_not() * full
        return Transitions(
            observations=self.policy._preprocess(batch.observations),
            actions=batch.actions.long().reshape(shape),
            rewards=valid_only(batch.rewards.reshape(shape), known),
            discounts=discounts.reshape(shape),
            next_observations=self.policy._preprocess(batch.next_observations),
            masks=masks,
            next_masks=next_masks,
            known=known,
            n_demonstrated=batch.n_demonstrated,
        )

    def _update(self, batch: Transitions, accelerator: Accelerator | None) -> dict[str, float]:
        """Take one gradient step, and return what to log."""
        raise NotImplementedError

    def _next_values(self, batch: Transitions) -> th.Tensor:
        """V(s′), in the shape of the batch's rewards."""
        raise NotImplementedError

    @property
    def _exploration_share(self) -> float:
        """What is left of the aids to exploration: 1 after the warm-up, and 0 for the last part of ``learn()``."""
        steps_left = self._current_progress_remaining * self._total_timesteps
        done = 1 - steps_left / max(self._total_timesteps - self.learning_starts, 1)
        return min(max(1 - done / _EXPLORING, 0.0), 1.0)

    def _critic_loss(self, q: th.Tensor, targets: th.Tensor, batch: Transitions) -> th.Tensor:
        """The critics' regression loss. Under ``auto_scale``, its first two arguments count in typical rewards.

        :param q: (n_critics, batch, n_actions) values of the batch's observations
        :param targets: r + γ (1 − terminal) V(s′), in the shape of the batch's rewards
        """
        return critic_loss(q, batch.actions, targets, batch.known)

    def _critic_objective(self, q: th.Tensor, batch: Transitions) -> tuple[th.Tensor, float]:
        """What the critics descend, and for the log their regression loss in the rewards' own unit."""
        unit = self._unit
        with th.no_grad():
            targets = th.addcmul(batch.rewards, batch.discounts, self._next_values(batch))
            targets /= unit if isinstance(unit, float) else unit[..., 0]
        q = q / unit
        loss = self._critic_loss(q, targets, batch)
        logged = loss.item() * (unit**2 if isinstance(unit, float) else unit.square().mean().item())
        if not math.isfinite(logged):
            require_finite("critic loss", logged)
        # An action whose value starts too low is never tried, and so never corrected, unless the gap is narrowed.
        if (lift := self.optimism * self._exploration_share) > 0:
            loss = loss.add(optimism_loss(q, batch.masks, self._holds_best_value), alpha=lift)
        return loss, logged

    def _descent_of(self, network: StackedNetwork, max_norm: float | None) -> Descent:
        """The networks share one optimizer, but each has its own loss, and its gradient is clipped by itself."""
        is_alone = len(self.policy.trained_networks()) == 1
        return self._descent(self.policy.optimizer, max_norm, only=None if is_alone else list(network.parameters()))
