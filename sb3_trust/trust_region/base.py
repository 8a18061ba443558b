"""How the on-policy learners meet the ledger and the trials, and what those with cost limits share."""

import math
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import explained_variance
from stable_baselines3.common.vec_env import VecEnv

from sb3_trust.constraints.candidates import N_STRETCHES
from sb3_trust.constraints.constraints import WINDOW
from sb3_trust.constraints.learner import ConstrainedAlgorithm, MeasuredAlgorithm
from sb3_trust.constraints.trials import Trials
from sb3_trust.core.acting import Actor
from sb3_trust.core.hyperparameters import NONE, UNIT, Rule
from sb3_trust.core.on_policy import BatchedOnPolicyAlgorithm, predict_in_chunks, with_time_limit_bootstrap
from sb3_trust.core.rollouts import Rollout, StepObserver
from sb3_trust.ops.advantages import error_persistence, errors_of, generalized_advantages
from sb3_trust.ops.observations import Obs, count_obs, flatten_steps
from sb3_trust.trust_region.cost_critics import CostCritics
from sb3_trust.units.scaling import box_scales

#: The default ``gae_lambda`` moves within this range, by this step.
LAMBDA_RANGE, _LAMBDA_STEP = (0.5, 0.95), 0.02
#: The critics' errors pass for noise while their persistence is within this factor of 1.
_NOISE_LIKE = 1.35


class _OnPolicyLearner(MeasuredAlgorithm, BatchedOnPolicyAlgorithm):
    """Ends ``learn()`` with trials, of whole rollouts, if it has limits or a controller. Its update is ``_train``."""

    trial_share = 0.1

    def _fix_action(self, action: np.ndarray) -> None:
        head: Any = self.policy.action_net
        output = np.arctanh(self.policy.scale_action(action)) if self.policy.squash_output else action
        head.weight.detach().zero_()
        head.bias.detach().copy_(th.as_tensor(output).flatten())

    def _set_noise(self, share: float) -> None:
        log_std, half = self.policy.log_std.detach(), th.as_tensor(box_scales(self.action_space)[1])  # type: ignore[arg-type]
        log_std.copy_(math.log(share) + (half.log().mean() if self.use_sde else half.log()))
        if self.use_sde:
            self.policy.reset_noise()

    def _state_values(self, raw_obs: Obs) -> np.ndarray:
        return predict_in_chunks(self.policy.predict_values, self._normalized(raw_obs), self.device).ravel()

    def _plan_trials(self, n_steps: int) -> Trials | None:
        n_rollouts, share = n_steps / (self.n_steps * self.n_envs), self.trial_share
        if self._controller_action is not None and share:
            if share * n_rollouts >= 1:
                return self._new_trials(n_steps)
            self._warn_of_no_comparison()
        # A call of only a few updates is taken for a slice of a longer run, and keeps its last weights.
        is_long = n_rollouts >= N_STRETCHES
        return self._new_trials(n_steps) if share and is_long and len(self._limits()) else None

    def _start_observing(self) -> StepObserver | None:
        return self._count_step

    def _collect(self, env: VecEnv, callback: BaseCallback, n_steps: int) -> Rollout | None:
        if self._trials is None or self._trials.acting is None:
            return super()._collect(env, callback, n_steps)
        self.policy.set_training_mode(False)
        return self._collect_rollout(env, callback, _TrialActor(self, self._trials), n_steps, observer=self._count_step)

    def train(self) -> None:
        """Update the policy, unless it was on trial in this rollout or will be in the next."""
        if (trials := self._trials) is not None:
            was_on_trial = trials.acting is not None
            trials.advance(may_start=trials.baseline is not None or self._ends_with_average)
            if was_on_trial or trials.acting is not None:
                return
        self._train()

    def _train(self) -> None:
        raise NotImplementedError


class _TrialActor(Actor):
    """Acts as the controller, or as the policy with or without its noise, as the trials ask."""

    def __init__(self, model: _OnPolicyLearner, trials: Trials) -> None:
        super().__init__(model.policy, model.fast_path, model.sde_sample_freq)
        self._model, self._trials = model, trials
        self._noiseless = Actor(model.policy, model.fast_path, deterministic=True)

    def __call__(self, obs: Obs, masks: np.ndarray | None = None) -> np.ndarray:
        deterministic = self._trials.before_step(self._model._raw_obs)
        if self._trials.acting is self._trials.baseline:
            return np.array([self._model._controller_action] * count_obs(obs))
        actions = super().__call__(obs, masks)
        if deterministic.any():
            actions[deterministic] = self._noiseless(obs, masks)[deterministic]
        return actions

    def refresh(self) -> None:
        super().refresh()
        self._noiseless.refresh()


class _CostCriticLearner(ConstrainedAlgorithm, _OnPolicyLearner):
    """Keeps a critic for each cost."""

    _rules: ClassVar[dict[str, Rule]] = {"cost_gamma": UNIT | NONE, "cost_gae_lambda": UNIT | NONE}
    cost_gamma: float | None
    cost_gae_lambda: float | None
    #: Noise pays costs too. A wider start spends many updates on shrinking it, and meanwhile learns to do nothing.
    _first_noise = 0.5
    #: The ``gae_lambda`` that we have chosen. It stops adapting once the user sets another.
    _default_lambda: float | None = None

    def _setup_model(self) -> None:
        if self.gae_lambda is None:
            self.gae_lambda = self._default_lambda = LAMBDA_RANGE[1]
        super()._setup_model()

    def _build_networks(self) -> None:
        super()._build_networks()
        self.cost_critics = CostCritics(self.policy, len(self.constraints.keys)).to(self.device)
        settings = {"lr": self.lr_schedule(1), **self.policy.optimizer_kwargs}
        self.cost_optimizer = self.policy.optimizer_class(self.cost_critics.parameters(), **settings)

    def _store(self, rollout: Rollout, buffer: RolloutBuffer) -> None:
        """Keep the (n_costs, n_samples) advantages and returns of the costs too."""

        def value_of(obs: Obs) -> np.ndarray:
            return predict_in_chunks(self.cost_critics, obs, self.device)

        costs = self.constraints.update()
        buffer.gae_lambda, dones = self.gae_lambda, rollout.dones[..., None]
        super()._store(rollout, buffer)
        gamma = self.gamma if self.cost_gamma is None else self.cost_gamma
        gae_lambda = self.gae_lambda if self.cost_gae_lambda is None else self.cost_gae_lambda
        values = value_of(flatten_steps(rollout.observations)).reshape(costs.shape)
        all_values = np.concatenate([values, value_of(rollout.last_observations)[None]])
        costs = with_time_limit_bootstrap(costs, rollout, value_of, gamma)
        advantages = generalized_advantages(costs, all_values, dones, gamma, gae_lambda)
        self._costs = flatten_steps(advantages).T, flatten_steps(advantages + values).T
        if (
            self.gae_lambda == self._default_lambda
            and self.constraints.n_updates > WINDOW
            and not self.constraints.is_idle
        ):
            of_reward = errors_of(buffer.advantages[..., None], dones, self.gamma * self.gae_lambda)
            errors = np.dstack([of_reward, errors_of(advantages, dones, gamma * gae_lambda)])
            self._adapt_lambda(errors, dones, explained_variance(buffer.values.ravel(), buffer.returns.ravel()))

    def _adapt_lambda(self, errors: np.ndarray, dones: np.ndarray, explained: float) -> None:
        """Later errors make up for a wrong critic, but only add noise to a right one. So λ falls while it is right.

        :param explained: the share of the returns' variance that the critic predicts. Where that is high there is
            little noise to be rid of, so λ stays above it.
        """
        persistence = error_persistence(errors, dones)
        is_noise = ((persistence < _NOISE_LIKE) & (persistence > 1 / _NOISE_LIKE)).all()
        step = -_LAMBDA_STEP if is_noise else 2 * _LAMBDA_STEP
        self.gae_lambda = self._default_lambda = float(
            np.clip(np.fmax(self.gae_lambda + step, explained), *LAMBDA_RANGE)
        )
        self.logger.record("train/gae_lambda", self.gae_lambda)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_costs"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        state_dicts, variables = super()._get_torch_save_params()
        return [*state_dicts, "cost_critics", "cost_optimizer"], variables
