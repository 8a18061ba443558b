"""Trust Region Policy Optimization (Schulman et al. 2015)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import explained_variance

from sb3_trust._guards import restored_on_error
from sb3_trust.core import hyperparameters as rules
from sb3_trust.core.actor_critic import actor_critic_layers
from sb3_trust.fast import unchanged
from sb3_trust.ops.conjugate_gradient import conjugate_gradient
from sb3_trust.ops.constrained_step import natural_step
from sb3_trust.ops.observations import index_obs
from sb3_trust.ops.subspace import whitened_basis
from sb3_trust.trust_region.base import _OnPolicyLearner
from sb3_trust.trust_region.batch import Batch, whole_rollout
from sb3_trust.trust_region.critics import Critic, fit_critics, next_units, reward_critic, squared_error
from sb3_trust.trust_region.local_model import LocalModel, Trial
from sb3_trust.trust_region.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_trust.units.scaling import Scaled


@dataclass(frozen=True)
class Region:
    """The trust region of one update."""

    max_kl: float
    damping: float
    #: How many samples measure its shape, if not all. A rough shape serves, as the line search measures the KL on all.
    n_samples: int | None = None


@dataclass(frozen=True)
class Proposal:
    """A full-length step, and the test that the surrogates' gains must pass for some length of it to be taken."""

    step: np.ndarray
    accepts: Callable[[np.ndarray], bool]


class TRPO(_OnPolicyLearner):
    """Trust Region Policy Optimization, with the arguments of sb3-contrib's.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"`` or an ``ActorCriticPolicy`` class
    :param env: the env to learn from, or its id
    :param learning_rate: of the critic; a number, or a function of the progress remaining
    :param n_steps: steps that each env takes for an update
    :param batch_size: minibatch size of the critic's fit
    :param gamma: discount factor
    :param cg_max_steps: most steps of conjugate gradients
    :param cg_damping: added to the diagonal of the Fisher matrix
    :param line_search_shrinking_factor: by which a rejected step is shortened
    :param line_search_max_iter: most lengths to try
    :param n_critic_updates: epochs of the critic's fit
    :param gae_lambda: the advantage estimate's trade of bias against variance
    :param use_sde: whether to explore with gSDE
    :param sde_sample_freq: steps between draws of gSDE's noise; -1 draws once a rollout
    :param rollout_buffer_class: a ``RolloutBuffer`` class, if not SB3's own
    :param rollout_buffer_kwargs: its further arguments
    :param normalize_advantage: whether to standardise the reward's advantages
    :param target_kl: the largest KL divergence of an update; see ``joint_kl``
    :param sub_sampling_factor: the policy's step uses one sample in this many
    :param stats_window_size: episodes that the ``rollout/`` logs average over
    :param tensorboard_log: the folder for TensorBoard's logs
    :param policy_kwargs: further arguments of the policy
    :param verbose: 0 is silent, 1 prints the logs
    :param seed: for the random generators and the env
    :param device: where the networks run
    :param min_std: no step lowers a Gaussian policy's standard deviation below this; a number, or a function of the
        progress remaining. It keeps a policy exploring that would settle on its first safe habit.
    :param joint_kl: ``True`` bounds the KL of the whole action, as the paper does. ``False`` bounds its mean over the
        dimensions of a Box or MultiBinary action, as sb3-contrib does.
    :param fast_path: ``False`` computes the same things through plain torch, and gives callbacks all of SB3's locals
    :param auto_scale: whether to learn alike whatever the units of the observations, actions and rewards
    :param use_masking: whether to keep to the env's ``action_masks()`` or ``info["action_mask"]``
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    _rules: ClassVar[dict[str, rules.Rule]] = {
        "batch_size": rules.POSITIVE_INT,
        "cg_max_steps": rules.POSITIVE_INT,
        "cg_damping": rules.NON_NEGATIVE,
        "line_search_shrinking_factor": rules.OPEN_UNIT,
        "line_search_max_iter": rules.POSITIVE_INT,
        "n_critic_updates": rules.NON_NEGATIVE_INT,
        "normalize_advantage": rules.FLAG,
        "target_kl": rules.POSITIVE,
        "sub_sampling_factor": rules.POSITIVE_INT,
        "min_std": rules.NON_NEGATIVE | rules.SCHEDULE,
        "joint_kl": rules.FLAG,
    }

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 1e-3,
        n_steps: int = 2048,
        batch_size: int = 128,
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
        min_std: float | Schedule = 0.0,
        joint_kl: bool = False,
        fast_path: bool = True,
        auto_scale: bool = True,
        use_masking: bool = False,
    ) -> None:
        super().__init__(
            policy,
            env,
            learning_rate,
            n_steps,
            gamma,
            gae_lambda,
            ent_coef=0.0,
            vf_coef=0.0,
            max_grad_norm=0.0,
            use_sde=use_sde,
            sde_sample_freq=sde_sample_freq,
            rollout_buffer_class=rollout_buffer_class,
            rollout_buffer_kwargs=rollout_buffer_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=False,
            supported_action_spaces=(spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary),
        )
        self.batch_size = batch_size
        self.cg_max_steps = cg_max_steps
        self.cg_damping = cg_damping
        self.line_search_shrinking_factor = line_search_shrinking_factor
        self.line_search_max_iter = line_search_max_iter
        self.n_critic_updates = n_critic_updates
        self.normalize_advantage = normalize_advantage
        self.target_kl = target_kl
        self.sub_sampling_factor = sub_sampling_factor
        self.min_std = min_std
        self.joint_kl = joint_kl
        self.fast_path = fast_path
        self.auto_scale = auto_scale
        self.use_masking = use_masking
        self._value_units: list[float] = []
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        super()._setup_model()
        if self.min_std and (self.use_sde or not hasattr(self.policy, "log_std")):
            raise ValueError("min_std needs a Gaussian policy: Box actions, without gSDE")

    def _scaled_layers(self) -> list[Scaled]:
        return actor_critic_layers(self.policy, self.auto_scale)

    def _surrogates(self, distribution: Distribution, ratios: th.Tensor, advantages: th.Tensor) -> th.Tensor:
        """Each sample's objective. The step raises the mean of row 0, and any further rows are the costs'.

        :param distribution: the policy's, for the batch
        :param ratios: (batch,): π(a|s) / π_old(a|s)
        :param advantages: (n_signals, batch), which is the result's shape too
        """
        return ratios * advantages

    def _value_loss(self, values: th.Tensor, returns: th.Tensor) -> th.Tensor:
        """Each critic's loss, from (n_signals, batch) predictions and targets in units of their typical size."""
        return squared_error(values, returns)

    def _train(self) -> None:
        """Take one step within the trust region, then fit the critics."""
        # Dropout or batch statistics would make the measured KL that of another policy than the one that acts.
        self.policy.set_training_mode(False)
        batch = self._batch()
        with restored_on_error(self._trained_tensors()):
            model = self._local_model(batch)
            trial = self._line_search(model, self._propose(model))
            self._fit_critics(batch, reward_critic(self.policy, model.parameters))
        self._n_updates += 1
        self._log_update(batch, trial)

    def _batch(self) -> Batch:
        return whole_rollout(self.rollout_buffer)

    def _local_model(self, batch: Batch) -> LocalModel:
        rows: slice | np.ndarray = slice(None)
        if self.sub_sampling_factor > 1:
            rows = np.random.permutation(len(batch.actions))[:: self.sub_sampling_factor]
        advantages = batch.advantages[:, rows].astype(np.float64)
        # A cost's advantages are centred, but keep their unit, which is that of its limit.
        centred = advantages[0 if self.normalize_advantage else 1 :]
        centred -= centred.mean(axis=1, keepdims=True)
        if self.normalize_advantage:
            advantages[0] /= advantages[0].std() + 1e-8
        masks = None if batch.masks is None else batch.masks[rows]
        chosen = Batch(index_obs(batch.observations, rows), batch.actions[rows], advantages, batch.returns, masks)
        frames, n_curving = self._scaling.frames(self._scaled_layers()), self._region().n_samples
        return LocalModel(self.policy, chosen, self._surrogates, frames, self.fast_path, n_curving)

    def _propose(self, model: LocalModel) -> Proposal:
        basis, gradients = self._search_space(model)
        return Proposal(natural_step(gradients[0], self._radius) @ basis, lambda gains: gains[0] > 0)

    def _search_space(self, model: LocalModel) -> tuple[np.ndarray, np.ndarray]:
        """A basis of the natural gradients' span in which the trust region is a ball, and the gradients in it."""
        solved = conjugate_gradient(lambda vectors: self._curvature(model, vectors), model.gradients, self.cg_max_steps)
        solutions, products = (part.cpu().double().numpy() for part in solved)
        basis = whitened_basis(solutions, products)
        return basis, model.gradients.cpu().double().numpy() @ basis.T

    def _curvature(self, model: LocalModel, vectors: th.Tensor) -> th.Tensor:
        """Products with the damped Fisher matrix."""
        return model.fisher_product(vectors) / self._kl_divisor + self._region().damping * vectors

    def _region(self) -> Region:
        return Region(self.target_kl, self.cg_damping)

    @property
    def _radius(self) -> float:
        return math.sqrt(2 * self._region().max_kl)

    @property
    def _kl_divisor(self) -> int:
        averaged = not self.joint_kl and isinstance(self.action_space, spaces.Box | spaces.MultiBinary)
        return get_action_dim(self.action_space) if averaged else 1

    def _step_share(self) -> float:
        """The share of the proposed step at which the line search starts."""
        return 1.0 if self._reward_source is None else self._reward_source.step_share()

    def _line_search(self, model: LocalModel, proposal: Proposal) -> Trial | None:
        """Take the longest length that passes. If none does, leave the weights exactly as they were."""
        step = proposal.step * self._step_share()
        if min_std := self.min_std(self._current_progress_remaining) if callable(self.min_std) else self.min_std:
            step = model.bounded_below(step, self.policy.log_std, math.log(min_std))
        for attempt in range(self.line_search_max_iter if step.any() else 0):
            model.move(step * self.line_search_shrinking_factor**attempt)
            trial = model.measure()
            if trial.joint_kl <= self._region().max_kl * self._kl_divisor and proposal.accepts(trial.gains):
                return trial
        model.restore()
        return None

    def _fit_critics(self, batch: Batch, critic: Critic) -> None:
        self._fit(batch, [critic])

    def _fit(self, batch: Batch, critics: list[Critic]) -> np.ndarray:
        self._update_learning_rate([critic.optimizer for critic in critics])
        units = next_units(self._value_units, batch.returns)
        losses = fit_critics(
            self.policy,
            critics,
            batch.observations,
            batch.returns,
            units,
            self.n_critic_updates,
            self.batch_size,
            self.fast_path,
            self._scaling.frames(self._scaled_layers()),
            squared_error if _has_stock_value_loss(self) else self._value_loss,
        )
        self._value_units = units
        self.logger.record("train/value_loss", float(losses[0]))
        return losses

    def _log_update(self, batch: Batch, trial: Trial | None) -> None:
        returns, advantages = batch.returns[0], batch.advantages[0]
        joint_kl, gain = (0.0, 0.0) if trial is None else (trial.joint_kl, trial.gains[0])
        before = 0.0 if self.normalize_advantage else advantages.mean()
        self.logger.record("train/policy_objective", float(before + gain))
        self.logger.record("train/kl_divergence_loss", joint_kl / self._kl_divisor)
        self.logger.record("train/joint_kl", joint_kl)
        self.logger.record("train/is_line_search_success", float(trial is not None))
        self.logger.record("train/explained_variance", float(explained_variance(returns - advantages, returns)))
        if hasattr(self.policy, "log_std"):
            self.logger.record("train/std", self.policy.log_std.exp().mean().item())
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")


#: Only the squared error has an accelerator.
_has_stock_value_loss = unchanged(TRPO, "_value_loss")
