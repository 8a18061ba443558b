"""The part that a learner holds in order to train under cost limits."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from sb3_trust._alerts import warn
from sb3_trust.constraints import controller
from sb3_trust.constraints.estimate import CostEstimate, CostEstimator
from sb3_trust.constraints.tracker import CostTracker, Period
from sb3_trust.constraints.verdict import CLEAR, CostLimitWarning, Verdict
from sb3_trust.core.costs import DEFAULT_LIMIT, declared_limit, limits_by_key
from sb3_trust.core.hyperparameters import BELOW_ONE, one_of
from sb3_trust.core.log_keys import record_cost

#: Stands in for an infinite limit, so that the arithmetic stays finite.
_NO_LIMIT = 1e30


class Constraints:
    """Counts a learner's costs, estimates them, and says what to steer them to.

    The learner calls ``start`` and ``finish`` around ``learn()``, ``observe`` at every step, and ``update`` whenever it
    wants a new estimate. It saves ``get_state()`` in place of this object.

    :param model: an SB3 algorithm with the attributes ``cost_limit`` and ``cost_margin``, which are read anew at every
        update. A ``cost_limit`` of ``None`` is replaced by the env's own.
    """

    #: These are set by ``update``. The arrays are (n_costs,).
    period: Period
    estimate: CostEstimate
    aims: np.ndarray
    excess: np.ndarray

    def __init__(self, model: Any) -> None:
        (BELOW_ONE | one_of("auto")).check("cost_margin", model.cost_margin)
        explicit = model.cost_limit is not None
        if not explicit:
            model.cost_limit = declared_limit(model.env)
        if model.cost_limit is None:
            warn(f"No cost_limit was given, and the env's metadata has none: using {DEFAULT_LIMIT:g}.")
            model.cost_limit = DEFAULT_LIMIT
        self._model = model
        self._tracker = CostTracker(list(limits_by_key(model.cost_limit)), explicit, model._stats_window_size)
        self._estimator = CostEstimator(len(self.keys))
        self._estimates: deque[list[float]] = deque(maxlen=controller.WINDOW)
        self._n_updates = 0
        self._verdict: dict[str, Verdict] = {}
        self._env: Any = None
        self._reset_mark: object = None

    @property
    def keys(self) -> list[str]:
        return self._tracker.keys

    @property
    def limits(self) -> dict[str, float]:
        """The present limit of each ``info`` key."""
        limits = limits_by_key(self._model.cost_limit)
        if set(limits) != set(self.keys):
            raise ValueError(
                f"cost_limit names {list(limits)}, but the model has critics for {self.keys}. The limits can change, "
                "the keys cannot: build a new model, and load this one's policy.state_dict() into its policy."
            )
        return {key: limits[key] for key in self.keys}

    @property
    def finite_limits(self) -> np.ndarray:
        """The limits as an array, with a huge number in place of infinity."""
        return np.minimum(list(self.limits.values()), _NO_LIMIT)

    def start(self, reset_num_timesteps: bool) -> None:
        """Call this before SB3's ``_setup_learn``, which may reset the envs."""
        model, tracker = self._model, self._tracker
        tracker.take()
        if reset_num_timesteps:  # the logs start anew, as SB3's do
            tracker.recent_episodes.clear()
            tracker.totals[:] = 0
        if self._env is not model.env.unwrapped:
            self._env, self._reset_mark = model.env.unwrapped, None
            tracker.expect_new_env()
        if reset_num_timesteps or model._last_obs is None or tracker.n_envs != model.n_envs:
            self.restart_episodes()

    def restart_episodes(self) -> None:
        """The learner itself resets the envs before their next step."""
        self._tracker.restart(self._model.n_envs)
        self._reset_mark = None

    def observe(self, infos: Sequence[dict[str, Any]], dones: np.ndarray) -> list[list[float]]:
        """Take in one step of every env, and return its (n_envs, n_costs) costs."""
        # SB3's VecEnvs make a new list of options at every `reset()`, and give no other sign of one.
        mark = getattr(self._env, "_options", None)
        if mark is not self._reset_mark and self._reset_mark is not None:
            self._tracker.lose_track()
        self._reset_mark = mark
        return self._tracker.observe(infos, dones)

    def update(self) -> np.ndarray:
        """Estimate the costs anew, set the aims and log both.

        :return: the (n_steps, n_envs, n_costs) costs since the last call
        """
        tracker, limits = self._tracker, np.array(list(self.limits.values()))
        self.period = tracker.take()
        tracker.check_keys()
        self.estimate = estimate = self._estimator.update(self.period)
        self._n_updates += 1
        if not estimate.measured:
            self._estimates.clear()
        self._estimates.append(estimate.per_episode.tolist())
        trend = controller.trend(np.array(self._estimates))
        self.aims = self._aims(trend, self.finite_limits)
        self.excess = estimate.per_episode - self.aims
        if not estimate.measured:  # nothing shows yet that there is room to spend
            self.excess = np.where(limits < _NO_LIMIT, np.maximum(self.excess, 0), self.excess)
        self._judge(trend)
        if tracker.recent_episodes:
            self.record("rollout/ep_{}_mean", np.mean(tracker.recent_episodes, axis=0))
        self.record("constraint/{}_limit", limits)
        self.record("constraint/{}_estimate", estimate.per_episode)
        self.record("constraint/{}_aim", self.aims)
        self.record("constraint/{}_total", tracker.totals)
        return self.period.costs

    def _aims(self, trend: controller.Trend, limits: np.ndarray) -> np.ndarray:
        model = self._model
        if model.cost_margin != "auto":
            return limits * (1 - model.cost_margin)
        lasting = self.estimate.length_error * self.estimate.per_episode
        errors = controller.standard_errors(trend.scatter, lasting, self._is_long_call())
        progress = model.num_timesteps / max(model._total_timesteps, 1)
        return limits - controller.margins(errors, limits, progress, self._n_updates)

    @property
    def relative_excess(self) -> np.ndarray:
        """The excess as a share of the aim, capped for an integral term."""
        return controller.relative_excess(self.excess, self.aims, np.where(self.clearly_over, 1, controller.MAX_EXCESS))

    @property
    def standard_excess(self) -> np.ndarray:
        """The excess over its own recent root mean square, which is about 1 while it lasts, be it large or small."""
        sizes = np.sqrt(np.square(np.array(self._estimates) - self.aims).mean(axis=0))
        return np.divide(self.excess, sizes, out=np.zeros_like(sizes), where=sizes > 0)

    @property
    def clearly_over(self) -> np.ndarray:
        """Whether each cost is over its limit by more than chance explains."""
        return np.array([verdict.clearly_over for verdict in self._verdict.values()])

    def step_share(self) -> float:
        """The share of its length that the next step should keep.

        Steps shorten towards the end of ``learn()``, but not with a fixed ``cost_margin``, nor while no cost comes near
        its limit. No rollout measures the last step, so it is left out unless a cost is above its aim.
        """
        model = self._model
        start, steps = model._num_timesteps_at_start, model._total_timesteps - model._num_timesteps_at_start
        binds = np.any(np.array(self._estimates) > self.aims)
        if model.cost_margin != "auto" or not (self._is_long_call() and binds):
            return 1.0
        if model.num_timesteps >= model._total_timesteps and not np.any(self.excess > 0):
            return 0.0
        return controller.step_share((model.num_timesteps - start) / steps)

    def _is_long_call(self) -> bool:
        """A ``learn()`` call of only a few updates is taken for a slice of a longer run, and keeps its steps."""
        steps = self._model._total_timesteps - self._model._num_timesteps_at_start
        return steps >= controller.WINDOW * self.period.dones.size

    def _judge(self, trend: controller.Trend) -> None:
        estimate = self.estimate
        newest = estimate.per_episode
        if not estimate.measured:  # only what has been paid so far is certain
            self._set_verdict(newest, np.abs(newest) / (2 * CLEAR))
            return
        # The trend is more precise than the newest estimate, and the mean more so still, unless the cost has moved.
        costs, errors, steady = newest, estimate.error, np.ones(len(newest), bool)
        mean = np.mean(self._estimates, axis=0)
        for level, variance in ((trend.level, trend.leverage), (mean, 1 / len(self._estimates))):
            steady &= np.abs(level - costs) <= CLEAR * errors
            costs, errors = np.where(steady, level, costs), np.where(steady, estimate.error * np.sqrt(variance), errors)
        self._set_verdict(costs, np.hypot(errors, estimate.length_error * costs))

    def _set_verdict(self, costs: Iterable[float], errors: Iterable[float]) -> None:
        rows = zip(self.limits.items(), costs, errors, strict=True)
        self._verdict = {key: Verdict(float(cost), float(error), limit) for (key, limit), cost, error in rows}

    def verdict(self) -> dict[str, Verdict]:
        """What is known of each cost after the last update. It is empty before the first."""
        return dict(self._verdict)

    def finish(self, remedy: str | None = None, measured: tuple[np.ndarray, np.ndarray] | None = None) -> None:
        """Warn of each cost that ends clearly over its limit.

        :param remedy: what to advise, in place of what the latest estimates suggest
        :param measured: the costs and their standard errors, if the learner has measured its final policy itself
        """
        if measured is not None:
            self._set_verdict(*measured)
        for index, (key, verdict) in enumerate(self._verdict.items()):
            if verdict.clearly_over:
                warn(
                    f"Training ended with {key!r} at {verdict.cost:.3g} per episode, over its limit of "
                    f"{verdict.limit:g}. {remedy or self._remedy(index, verdict)}",
                    CostLimitWarning,
                )

    def _remedy(self, index: int, verdict: Verdict) -> str:
        longer = "Train for longer, for example with learn(reset_num_timesteps=False)."
        if self._n_updates < controller.WINDOW:
            return f"The policy has had only {self._n_updates} updates. {longer}"
        history = [costs[index] for costs in self._estimates]
        if np.mean(history[: len(history) // 2 + 1]) > verdict.cost + CLEAR * verdict.error:
            return f"The cost was still falling. {longer}"
        if min(history) <= verdict.limit:
            return "The cost swings about its limit. Use more envs or a larger n_steps, or set a wider cost_margin."
        return (
            "The cost has stopped falling. Check that some policy can meet the limit, and that the observation shows "
            "what causes the cost. Otherwise raise cost_limit, or start from a policy that is within it."
        )

    def record(self, pattern: str, values: np.ndarray) -> None:
        """Log a value for each cost, under ``pattern`` with the cost's key filled in."""
        for key, value in zip(self.keys, values.tolist(), strict=True):
            record_cost(self._model.logger, pattern, key, value)

    def get_state(self) -> dict[str, Any]:
        return {
            "tracker": self._tracker.get_state(),
            "estimator": self._estimator.get_state(),
            "estimates": list(self._estimates),
            "n_updates": self._n_updates,
            "verdict": {key: [each.cost, each.error, each.limit] for key, each in self._verdict.items()},
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self._tracker = CostTracker.from_state(state["tracker"], self._model._stats_window_size)
        self.limits  # noqa: B018 (refuses other keys than the saved ones)
        if "estimator" in state:
            self._estimator.set_state(state["estimator"])
        self._estimates = deque(state.get("estimates", ()), controller.WINDOW)
        self._n_updates = state["n_updates"]
        self._verdict = {key: Verdict(*values) for key, values in state.get("verdict", {}).items()}
