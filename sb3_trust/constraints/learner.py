"""The bases of learners that end ``learn()`` with a measured policy, and of those that also keep cost limits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback

from sb3_trust._alerts import warn
from sb3_trust.constraints.candidates import Candidate
from sb3_trust.constraints.constraints import Constraints
from sb3_trust.constraints.ledger import Ledger
from sb3_trust.constraints.trials import CONFIDENCE, Trials
from sb3_trust.core.algorithm import TrustAlgorithm
from sb3_trust.core.costs import CostLimit, limits_by_key
from sb3_trust.ops.observations import Obs
from sb3_trust.units.normalization import undoable_normalizer

#: The standard deviation, in half-widths of the Box, with which a policy explores around a controller, and with which
#: it merely acts as that controller.
_GENTLE_NOISE, _NO_NOISE = 0.2, 1e-6


class MeasuredAlgorithm(TrustAlgorithm):
    """Keeps a ledger of its episodes, and runs the trials. On a ``Residual`` env it starts as the controller.

    A subclass calls ``_count_step`` at each step and ``_trials.advance`` between updates, and is a ``Contestant``.
    """

    #: The last share of each ``learn()`` call, in which policies are on trial where there is something to decide.
    trial_share = 0.15
    _trials: Trials | None = None
    #: Whether the last trials fell back on the controller.
    _is_controller = False

    def _build_networks(self) -> None:
        super()._build_networks()
        self._ledger = Ledger((), self._stats_window_size)
        if (action := self._find_controller()) is not None:
            self._fix_action(action)
            if "log_std_init" not in self.policy_kwargs:
                self._set_noise(_GENTLE_NOISE)

    def _find_controller(self) -> np.ndarray | None:
        """The action with which the env's own controller acts, if it has one."""
        if self.env is None or not isinstance(self.action_space, spaces.Box):
            return None
        return self.env.get_attr("metadata", [0])[0].get("controller_action")

    def _fix_action(self, action: np.ndarray) -> None:
        """Make this the deterministic action in every state."""
        raise NotImplementedError

    def _set_noise(self, share: float) -> None:
        """Set the policy's standard deviation to a share of the Box's half-width."""
        raise NotImplementedError

    def _policy_weights(self) -> list[th.Tensor]:
        return list(self.policy.parameters())

    def _state_values(self, raw_obs: Obs) -> np.ndarray:
        raise NotImplementedError

    def _raw_obs(self) -> Obs:
        """The observations from which the envs take their next step."""
        normalizer = undoable_normalizer(self)
        return self._last_obs if normalizer is None else normalizer.unnormalize_obs(self._last_obs)  # type: ignore[arg-type]

    def _normalized(self, raw_obs: Obs) -> Obs:
        normalizer = undoable_normalizer(self)
        return raw_obs if normalizer is None else normalizer.normalize_obs(raw_obs)

    def _shift_costs(self, changes: np.ndarray, length: float) -> bool:
        return False

    def _limits(self) -> np.ndarray:
        return np.zeros(0)

    @property
    def _least_margin(self) -> float:
        return 0.0

    @property
    def _ends_with_average(self) -> bool:
        return False

    def _before_learning(self, reset_num_timesteps: bool) -> None:
        super()._before_learning(reset_num_timesteps)
        # While an imitation algorithm gives the rewards, nothing shows which of two policies is the better.
        self._controller_action = self._find_controller() if self._reward_source is None else None
        self._start_ledger(reset_num_timesteps)
        if self._is_controller:
            self._is_controller = False
            self._set_noise(_GENTLE_NOISE)

    def _start_ledger(self, reset_num_timesteps: bool) -> None:
        assert self.env is not None
        self._ledger.start(self.env, reset_num_timesteps or self._last_obs is None, reset_num_timesteps)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        total_timesteps, callback = super()._setup_learn(*args, **kwargs)
        self._trials = self._plan_trials(total_timesteps - self.num_timesteps)
        return total_timesteps, callback

    def _plan_trials(self, n_steps: int) -> Trials | None:
        """The trials of a call with that many steps."""
        raise NotImplementedError

    def _new_trials(self, n_steps: int, baseline: Candidate | None = None) -> Trials:
        """:param baseline: the policy to keep unless a better one is found. A controller takes its place."""
        pattern: tuple[bool, ...] = False, isinstance(self.action_space, spaces.Box)
        if self._controller_action is not None:
            baseline, pattern = Candidate.of(self._policy_weights()), (True,)
        share = self.trial_share
        trials = Trials(self, self._ledger, max(n_steps, 1), share, self._limits, self._least_margin, pattern)
        if share and baseline is not None:
            trials.start_with(baseline)
        return trials

    def _count_step(self, infos: Sequence[dict[str, Any]], dones: np.ndarray, rewards: np.ndarray) -> list[list[float]]:
        """Enter one step of every env, and return its (n_envs, n_costs) costs."""
        return self._ledger.observe(infos, dones, self._raw_rewards(rewards))

    def _raw_rewards(self, rewards: np.ndarray) -> np.ndarray | None:
        if self._reward_source is not None:
            return None
        return rewards if self._vec_normalize_env is None else self._vec_normalize_env.old_reward

    def _after_learning(self) -> None:
        trials, self._trials = self._trials, None
        # The weights that the trials choose are still ours to rescale in a later call.
        self._scaling.resume(self._scaled_layers(), self._vec_normalize_env)
        kept = None if trials is None else self._finish_trials(trials)
        self._scaling.pause(self._scaled_layers())
        is_baseline = trials is not None and kept is not None and kept is trials.baseline
        if not (self._report_costs(trials, kept) or is_baseline):
            rows = np.array([[each.length, *each.totals] for each in self._ledger.episodes])
            rows = rows.reshape(-1, 2 + len(self._limits())) - [0, 0, *self._limits()]
            returns = np.array([each.totals[0] for each in kept.episodes]) if kept else None
            self._warn_if_poor(rows, returns)
        if kept is not None:
            self.logger.dump(self.num_timesteps)

    def _finish_trials(self, trials: Trials) -> Candidate | None:
        kept, baseline, record = trials.finish(), trials.baseline, self.logger.record
        is_complete = self.num_timesteps >= self._total_timesteps
        if kept is None or (baseline is not None and len(baseline.episodes) < 2):
            if baseline is not None and is_complete:
                self._warn_of_no_comparison()
            return kept
        returns = {each: np.mean([episode.totals[0] for episode in each.episodes]) for each in (kept, trials.tried[0])}
        record("trial/n_policies", len(trials.tried) + (baseline is not None))
        record("trial/n_episodes", len(kept.episodes))
        record("trial/ep_rew_mean", returns[kept])
        if baseline is not None:
            record("trial/kept_incumbent", kept is baseline)
        if kept is baseline and self._controller_action is not None:
            self._fix_action(self._controller_action)
            self._set_noise(_NO_NOISE)
            self._is_controller = True
            warn(
                "Training found no policy that is clearly better than the controller and within the limits, so the "
                f"model now acts as the controller. That earns {returns[kept]:.4g} per episode, and the learnt policy "
                f"earned {returns[trials.tried[0]]:.4g}. Train for longer, or allow a wider max_deviation."
            )
        elif both := trials.returns_if_noise_is_needed(kept):
            self._has_diagnosed = True
            warn(
                f"The policy relies on its own noise: it earns {both[0]:.4g} per episode when it samples its actions, "
                f"but only {both[1]:.4g} deterministically. Certify and export it with deterministic=False, or train "
                "for longer."
            )
        return kept

    def _warn_of_no_comparison(self) -> None:
        other = "the one that learn() began with" if self._controller_action is None else "the controller"
        warn(
            f"learn() held too few episodes to compare the learnt policy with {other}, so it may be worse. Train for "
            "longer, or raise trial_share."
        )

    def _report_costs(self, trials: Trials | None, kept: Candidate | None) -> bool:
        """Returns whether it has warned."""
        return False

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_ledger", "_trials", "_controller_action"]


class ConstrainedAlgorithm(MeasuredAlgorithm):
    """Gives a learner its ``constraints``. List it before the learner's class: ``class X(ConstrainedAlgorithm, TRPO)``.

    The subclass calls ``constraints.update()`` for each new estimate of the costs, and pushes them towards the aims.

    :param cost_limit: as in :class:`~sb3_trust.CPO`
    :param cost_margin: as in :class:`~sb3_trust.CPO`
    """

    def __init__(
        self, *args: Any, cost_limit: CostLimit | None = None, cost_margin: float | str = "auto", **kwargs: Any
    ) -> None:
        self.cost_limit, self.cost_margin = cost_limit, cost_margin
        super().__init__(*args, **kwargs)

    @property
    def cost_limits(self) -> dict[str, float]:
        """The present limit of each ``info`` key. To change one, set ``cost_limit``."""
        return limits_by_key(self.cost_limit)  # type: ignore[arg-type]

    def _training_limits(self) -> dict[str, float]:
        """The limits that training keeps."""
        return self.cost_limits

    def _setup_model(self) -> None:
        self._check_hyperparameters()
        self._require_spaces()
        self.constraints = Constraints(self, self._training_limits)
        super()._setup_model()
        self._ledger = self.constraints.ledger

    def _limits(self) -> np.ndarray:
        return self.constraints.finite_limits

    @property
    def _ends_with_average(self) -> bool:
        return self.cost_margin == "auto" and not self.constraints.is_idle

    def _start_ledger(self, reset_num_timesteps: bool) -> None:
        self.constraints.start(reset_num_timesteps, self._controller_action is not None)

    @property
    def _least_margin(self) -> float:
        return self.constraints.least_margin

    def _count_step(self, infos: Sequence[dict[str, Any]], dones: np.ndarray, rewards: np.ndarray) -> list[list[float]]:
        return self.constraints.observe(infos, dones, self._raw_rewards(rewards))

    def _report_costs(self, trials: Trials | None, kept: Candidate | None) -> bool:
        if trials is None or kept is None:
            return self.constraints.finish()
        figures = trials.measure(kept)
        costs, errors = figures.means[1:], figures.errors()[1:]
        self.constraints.record("trial/ep_{}_mean", costs)
        remedy = (
            "None of the policies that were tried was within it. Train for longer, check that some policy can meet the "
            "limit and that the observation shows what causes the cost, or start from a controller that is within it."
        )
        # A controller in use has the benefit of the doubt, and so has a cost that never occurred in the trial.
        bounds = costs + figures.leeways(CONFIDENCE)[1:] * (costs != 0) * (kept is not trials.baseline)
        return self.constraints.finish(remedy, (costs, errors), bounds)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "constraints"]

    def _get_plain_state(self) -> dict[str, Any]:
        return super()._get_plain_state() | {"constraints": self.constraints.get_state()}

    def _set_plain_state(self, state: dict[str, Any]) -> None:
        super()._set_plain_state(state)
        self.constraints.set_state(state["constraints"])
