"""The cost API that CPO, PCPO and PPOLagrangian share."""

import warnings
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback

from sb3_trust.common.costs import DEFAULT_LIMIT, CostLimit, CostTracker, declared_limit, limits_by_key
from sb3_trust.common.hyperparameters import BELOW_ONE, NONE, UNIT, Rule, one_of
from sb3_trust.common.observations import Obs, flatten_steps
from sb3_trust.common.on_policy import BatchedOnPolicyAlgorithm, predict_in_chunks, with_time_limit_bootstrap
from sb3_trust.common.rollouts import Rollout, StepObserver
from sb3_trust.ops.advantages import generalized_advantages
from sb3_trust.trust_region.aim import Scatter
from sb3_trust.trust_region.cost_critics import CostCritics
from sb3_trust.trust_region.cost_estimate import CostEstimate, CostEstimator

COST_ARGUMENTS = ("cost_limit", "cost_margin", "cost_gamma", "cost_gae_lambda")
#: Stands in for an infinite limit, so that the arithmetic stays finite.
_NO_LIMIT = 1e30


@dataclass(frozen=True)
class RolloutCosts:
    """What the last rollout says of the costs. Arrays are (n_costs, n_samples), step by step."""

    advantages: np.ndarray
    returns: np.ndarray
    estimate: CostEstimate


class ConstrainedAlgorithm(BatchedOnPolicyAlgorithm):
    """Reads costs beside rewards, keeps a critic for each, and says what each episode cost should be steered to."""

    cost_limit: Any
    cost_margin: float | str
    cost_gamma: float | None
    cost_gae_lambda: float | None
    _costs: RolloutCosts
    _rules: ClassVar[dict[str, Rule]] = {
        "cost_margin": BELOW_ONE | one_of("auto"),
        "cost_gamma": UNIT | NONE,
        "cost_gae_lambda": UNIT | NONE,
    }

    def _set_cost_arguments(
        self, limit: CostLimit | None, margin: float | str, gamma: float | None, gae_lambda: float | None
    ) -> None:
        self.cost_limit, self.cost_margin, self.cost_gamma, self.cost_gae_lambda = limit, margin, gamma, gae_lambda

    @property
    def cost_limits(self) -> dict[str, float]:
        """The present limit of each ``info`` key. To change one, set ``cost_limit``."""
        limits, keys = limits_by_key(self.cost_limit), self._cost_tracker.keys
        if set(limits) != set(keys):
            raise ValueError(
                f"cost_limit names {list(limits)}, but the model has critics for {keys}. The limits can change, "
                "the keys cannot: build a new model, and load this one's policy.state_dict() into its policy."
            )
        return {key: limits[key] for key in keys}

    def _setup_model(self) -> None:
        super()._setup_model()
        explicit = self.cost_limit is not None
        if not explicit:
            self.cost_limit = declared_limit(self.env)
        if self.cost_limit is None:
            warnings.warn(
                f"No cost_limit was given, and the env's metadata has none: using {DEFAULT_LIMIT:g}.", stacklevel=4
            )
            self.cost_limit = DEFAULT_LIMIT
        if not hasattr(self, "_cost_tracker"):  # `load` has put back the saved ones
            keys = list(limits_by_key(self.cost_limit))
            self._cost_tracker = CostTracker(keys, explicit, self._stats_window_size)
            self._cost_estimator, self._cost_scatter = CostEstimator(), Scatter(len(keys))
        self._cost_tracker.expect_new_env()
        policy = self.policy
        self.cost_critics = CostCritics(policy, len(self.cost_limits)).to(self.device)
        optimizer_kwargs = {"lr": self.lr_schedule(1), **policy.optimizer_kwargs}
        self.cost_optimizer = policy.optimizer_class(self.cost_critics.parameters(), **optimizer_kwargs)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        self._cost_tracker.expect_new_env()

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        tracker = self._cost_tracker
        tracker.take()
        if reset_num_timesteps:  # the logs start anew, as SB3's do
            tracker.recent_episodes.clear()
            tracker.totals[:] = 0
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)

    def _start_observing(self) -> StepObserver:
        assert self._last_episode_starts is not None
        self._cost_tracker.start_rollout(self._last_episode_starts)
        return self._cost_tracker.observe

    def _store(self, rollout: Rollout, buffer: RolloutBuffer) -> None:
        super()._store(rollout, buffer)
        costs, lengths = self._cost_tracker.take()
        self._cost_tracker.check_keys()

        def value_of(obs: Obs) -> np.ndarray:
            return predict_in_chunks(self.cost_critics, obs, self.device)

        gamma = self.gamma if self.cost_gamma is None else self.cost_gamma
        gae_lambda = self.gae_lambda if self.cost_gae_lambda is None else self.cost_gae_lambda
        values = value_of(flatten_steps(rollout.observations)).reshape(costs.shape)
        advantages = generalized_advantages(
            with_time_limit_bootstrap(costs, rollout, value_of, gamma),
            np.concatenate([values, value_of(rollout.last_observations)[None]]),
            rollout.dones[..., None],
            gamma,
            gae_lambda,
        )
        estimate = self._cost_estimator.update(costs, lengths, self._cost_tracker.ages)
        self._costs = RolloutCosts(flatten_steps(advantages).T, flatten_steps(advantages + values).T, estimate)
        if self._cost_tracker.recent_episodes:
            self._record_costs("rollout/ep_{}_mean", np.mean(self._cost_tracker.recent_episodes, axis=0))
        self._record_costs("constraint/{}_limit", np.array(list(self.cost_limits.values())))
        self._record_costs("constraint/{}_estimate", estimate.per_episode)
        self._record_costs("constraint/{}_total", self._cost_tracker.totals)

    def _excess_over_aims(self) -> tuple[np.ndarray, np.ndarray]:
        """Each episode cost's excess over its aim, and the limits. Call it once an update."""
        estimate = self._costs.estimate
        limits = np.minimum(list(self.cost_limits.values()), _NO_LIMIT)
        margins = self._cost_scatter.margins(estimate, limits, 1 - self._current_progress_remaining, self._settles())
        aims = limits * (1 - (margins if isinstance(self.cost_margin, str) else self.cost_margin))
        self._record_costs("constraint/{}_aim", aims)
        excess = estimate.per_episode - aims
        # Until an episode has ended, nothing shows that there is room to spend.
        return (excess if estimate.measured else np.where(limits < _NO_LIMIT, np.maximum(excess, 0), excess)), limits

    def _settles(self) -> bool:
        """Whether the steps shorten towards the end of this ``learn()`` call."""
        return False

    def _record_costs(self, pattern: str, values: np.ndarray) -> None:
        for key, value in zip(self._cost_tracker.keys, values.tolist(), strict=True):
            self.logger.record(pattern.format(key), value)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_costs"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        state_dicts, variables = super()._get_torch_save_params()
        return [*state_dicts, "cost_critics", "cost_optimizer"], variables
