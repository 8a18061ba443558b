"""How the on-policy learners meet the ledger and the trials, and what those with cost limits share."""

import math
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_trust.constraints.candidates import N_STRETCHES, Candidate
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
    """Under limits, it ends a long ``learn()`` call with the average of its last policies.

    It runs trials, of whole rollouts, only to compare its deterministic policy with a controller.
    """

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
        n_rollouts = n_steps / (self.n_steps * self.n_envs)
        if self._controller_action is not None and self.trial_share:
            if self.trial_share * n_rollouts >= 1:
                return self._new_trials(n_steps, self.trial_share)
            self._warn_of_no_comparison()
        # A call of only a few updates is taken for a slice of a longer run, and keeps its last weights.
        return self._new_trials(n_steps, 0.0) if len(self._limits()) and n_rollouts >= N_STRETCHES else None

    def _finish_trials(self, trials: Trials) -> Candidate | None:
        if trials.baseline is not None:
            return super()._finish_trials(trials)
        if (
            self.num_timesteps < self._total_timesteps
            or not self._ends_with_average
            or not (average := trials.final_average())
        ):
            return None
        average.load_into(self._policy_weights())
        return average if len(average.training) > 1 else None

    def _start_observing(self) -> StepObserver | None:
        return self._count_step

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        while (trials := self._trials) is not None and trials.acting is not None:
            callback.on_rollout_start()
            actor = _TrialActor(self, trials)
            if self._collect_rollout(env, callback, actor, n_rollout_steps, observer=self._count_step) is None:
                return False
            self._count_frozen_rollout()
            if self.num_timesteps >= self._total_timesteps:
                return False
            trials.advance()
        goes_on = super().collect_rollouts(env, callback, rollout_buffer, n_rollout_steps)
        if goes_on and trials is not None:
            trials.advance()
            if trials.acting is not None:  # an update would change the policy on trial
                return self.collect_rollouts(env, callback, rollout_buffer, n_rollout_steps)
        return goes_on


class _TrialActor(Actor):
    """Acts as the controller, or else deterministically."""

    def __init__(self, model: _OnPolicyLearner, trials: Trials) -> None:
        super().__init__(model.policy, model.fast_path, deterministic=True)
        self._model, self._trials = model, trials

    def __call__(self, obs: Obs, masks: np.ndarray | None = None) -> np.ndarray:
        self._trials.before_step(self._model._raw_obs)
        if self._trials.acting is self._trials.baseline:
            return np.array([self._model._controller_action] * count_obs(obs))
        return super().__call__(obs, masks)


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
            self._adapt_lambda(np.dstack([of_reward, errors_of(advantages, dones, gamma * gae_lambda)]), dones)

    def _adapt_lambda(self, errors: np.ndarray, dones: np.ndarray) -> None:
        """Later errors make up for a wrong critic, but only add noise to a right one. So λ falls while it is right."""
        persistence = error_persistence(errors, dones)
        is_noise = ((persistence < _NOISE_LIKE) & (persistence > 1 / _NOISE_LIKE)).all()
        step = -_LAMBDA_STEP if is_noise else 2 * _LAMBDA_STEP
        self.gae_lambda = self._default_lambda = float(np.clip(self.gae_lambda + step, *LAMBDA_RANGE))
        self.logger.record("train/gae_lambda", self.gae_lambda)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_costs"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        state_dicts, variables = super()._get_torch_save_params()
        return [*state_dicts, "cost_critics", "cost_optimizer"], variables
