"""The part that a learner holds in order to train under cost limits."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, replace
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_trust._alerts import warn
from sb3_trust.constraints.candidates import FINAL_SHARE
from sb3_trust.constraints.env_check import EnvCheck
from sb3_trust.constraints.estimate import MEMORY, CostEstimate, CostEstimator
from sb3_trust.constraints.ledger import Ledger
from sb3_trust.constraints.measurement import measure
from sb3_trust.constraints.verdict import CLEAR, CostLimitWarning, Verdict
from sb3_trust.core.costs import DEFAULT_LIMIT, declared_limit, limits_by_key
from sb3_trust.core.hyperparameters import BELOW_ONE, one_of
from sb3_trust.core.log_keys import record_cost

#: Stands in for an infinite limit, so that the arithmetic stays finite.
_NO_LIMIT = 1e30
#: The latest estimates that are remembered, and the fewest episodes from which the margin is worked out.
WINDOW = 20
#: The least margin with Box actions. The deterministic policy is then the one that is deployed, and ``certify`` needs
#: about this much room to show that it is within a limit.
ROOM_TO_CERTIFY = 0.08
#: The most that one update's excess counts, in aims. One or two events of a rare cost reach this, and a lower cap would
#: let their mean settle above the aim. A cost that is clearly over counts as one aim, or it would wind an integral up.
_MAX_EXCESS = 3.0


class Constraints:
    """Counts a learner's costs, estimates them, and says what to steer them to.

    ``ConstrainedAlgorithm`` makes all the calls but ``update``, which the learner makes for each new estimate.

    :param model: an SB3 algorithm with the attributes ``cost_limit`` and ``cost_margin``, which are read anew at every
        update. A ``cost_limit`` of ``None`` is replaced by the env's own.
    :param limits: gives the limits to keep, where they are not the model's ``cost_limit``
    """

    #: These are set by ``update``. The arrays are (n_costs,).
    estimate: CostEstimate
    aims: np.ndarray
    excess: np.ndarray
    #: What an excess is measured against: usually the size of the aim.
    units: np.ndarray

    #: After this many updates the margin is fully open, however long ``learn()`` was meant to be.
    long_run = MEMORY

    def __init__(self, model: Any, limits: Callable[[], dict[str, float]] | None = None) -> None:
        (BELOW_ONE | one_of("auto")).check("cost_margin", model.cost_margin)
        explicit = model.cost_limit is not None
        if not explicit:
            model.cost_limit = declared_limit(model.env)
        if model.cost_limit is None:
            warn(f"No cost_limit was given, and the env's metadata has none: using {DEFAULT_LIMIT:g}.")
            model.cost_limit = DEFAULT_LIMIT
        self._model, self._read_limits = model, limits or self._models_limits
        self.ledger = Ledger(list(self._read_limits()), model._stats_window_size)
        self._check, self._estimator = EnvCheck(self.keys, explicit), CostEstimator(len(self.keys))
        self._estimates: deque[list[float]] = deque(maxlen=WINDOW)
        self.n_updates, self._has_controller = 0, False
        self._verdict: dict[str, Verdict] = {}

    def _models_limits(self) -> dict[str, float]:
        return limits_by_key(self._model.cost_limit)

    @property
    def keys(self) -> list[str]:
        return self.ledger.keys

    @property
    def limits(self) -> dict[str, float]:
        """The present limit of each ``info`` key."""
        limits = self._read_limits()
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

    @property
    def is_limited(self) -> np.ndarray:
        return self.finite_limits < _NO_LIMIT

    @property
    def is_idle(self) -> bool:
        """Whether the env has never reported a cost that has a finite limit."""
        return self._check.reported.isdisjoint(key for key, limit in self.limits.items() if limit < _NO_LIMIT)

    @property
    def least_margin(self) -> float:
        return ROOM_TO_CERTIFY if isinstance(self._model.action_space, spaces.Box) else 0.0

    @property
    def haste(self) -> float:
        """The factor on an integral term's gain.

        A controller's cost is often close to the limit from the start, so training pays while the term winds up.
        """
        return 2.5 if self._has_controller else 1.0

    def start(self, reset_num_timesteps: bool, has_controller: bool = False) -> None:
        """Call this before SB3's ``_setup_learn``, which may reset the envs.

        :param has_controller: whether the policy starts as one, and so has its whole margin from the start
        """
        model, self._has_controller = self._model, has_controller
        if self.ledger.start(model.env, reset_num_timesteps or model._last_obs is None, reset_num_timesteps):
            self._check.expect_new_env()

    def observe(
        self, infos: Sequence[dict[str, Any]], dones: np.ndarray, rewards: np.ndarray | None = None
    ) -> list[list[float]]:
        """Take in one step of every env, and return its (n_envs, n_costs) costs."""
        self._check.observe(infos)
        return self.ledger.observe(infos, dones, rewards)

    def update(self) -> np.ndarray:
        """Estimate the costs anew, set the aims and log both.

        :return: the (n_steps, n_envs, n_costs) costs since the last call
        """
        ledger, period = self.ledger, self.ledger.take()
        self._check.check(self._model.env, period.dones)
        self.estimate = estimate = self._estimator.update(period)
        self.n_updates += 1
        if not estimate.measured:
            self._estimates.clear()
        self._estimates.append(estimate.per_episode.tolist())
        self._set_aims(period.dones.size)
        self.excess = estimate.per_episode - self.aims
        if not estimate.measured:  # nothing shows yet that there is room to spend
            self.excess = np.where(self.is_limited, np.maximum(self.excess, 0), self.excess)
        self._judge()
        if ledger.recent_costs:
            self.record("rollout/ep_{}_mean", np.mean(ledger.recent_costs, axis=0))
        self.record("constraint/{}_limit", np.array(list(self.limits.values())))
        self.record("constraint/{}_estimate", estimate.per_episode)
        self.record("constraint/{}_aim", self.aims)
        self.record("constraint/{}_total", ledger.totals)
        return period.costs

    def _set_aims(self, period_steps: int) -> None:
        """The last part of ``learn()`` tells the final policy's cost only so well, so aim under the limit by that."""
        model, limits = self._model, self.finite_limits
        n_steps = max(FINAL_SHARE * (model._total_timesteps - model._num_timesteps_at_start), period_steps)
        episodes = self.ledger.latest(n_steps / 2, WINDOW)
        figures = measure(episodes, self.ledger) if episodes else None
        units = np.abs(limits) if figures is None else figures.units(limits)
        if model.cost_margin != "auto":
            margins = model.cost_margin * np.abs(limits)
        elif figures is None:
            margins = 0 * limits
        else:
            # The margin opens gradually, because the cost scatters most at the start, and room for that would pin the
            # policy down before it has found the reward. A callback may end training early, so the updates count too.
            opened = max(2 * model.num_timesteps / max(model._total_timesteps, 1), self.n_updates / self.long_run)
            opened = 1 if self._has_controller else min(opened, 1)
            margins = opened * figures.margins(limits, n_steps / figures.length, self.least_margin)
        self.aims, self.units = limits - margins, units - margins

    @property
    def relative_excess(self) -> np.ndarray:
        """The excess as a share of the aim, capped for an integral term. Where the aim is 0, only its sign is left."""
        shares = np.divide(self.excess, self.units, out=np.sign(self.excess), where=self.units > 0)
        return np.clip(shares, -1, np.where(self.clearly_over, 1, _MAX_EXCESS))

    @property
    def standard_excess(self) -> np.ndarray:
        """The excess over its own recent root mean square, which is about 1 while it lasts, be it large or small."""
        sizes = np.sqrt(np.square(np.array(self._estimates) - self.aims).mean(axis=0))
        return np.divide(self.excess, sizes, out=np.zeros_like(sizes), where=sizes > 0)

    @property
    def clearly_over(self) -> np.ndarray:
        """Whether each cost is over its limit by more than chance explains."""
        return np.array([verdict.clearly_over for verdict in self._verdict.values()])

    def _judge(self) -> None:
        estimate, history = self.estimate, np.array(self._estimates)[::-1]
        costs, errors, steady = estimate.per_episode, estimate.error, np.ones(len(self.keys), bool)
        if not estimate.measured:  # only what has been paid so far is certain
            self._set_verdict(costs, np.abs(costs) / (2 * CLEAR))
            return
        # The mean of more estimates is more precise than the newest, as far back as the cost has not moved.
        for window in (history[:count] for count in (4, WINDOW)):
            steady &= np.abs(window.mean(axis=0) - costs) <= CLEAR * errors
            costs = np.where(steady, window.mean(axis=0), costs)
            errors = np.where(steady, estimate.error / np.sqrt(len(window)), errors)
        self._set_verdict(costs, np.hypot(errors, estimate.length_error * costs))

    def _set_verdict(self, costs: Iterable[float], errors: Iterable[float]) -> None:
        has_ended = bool(self.ledger.episodes) or self.estimate.measured
        self._verdict = {
            key: Verdict(float(cost), float(error), limit, has_ended and key not in self._check.missing)
            for (key, limit), cost, error in zip(self.limits.items(), costs, errors, strict=True)
        }

    def verdict(self) -> dict[str, Verdict]:
        """What is known of each cost after the last update. It is empty before the first."""
        return dict(self._verdict)

    def finish(
        self,
        remedy: str | None = None,
        measured: tuple[np.ndarray, np.ndarray] | None = None,
        bounds: np.ndarray | None = None,
    ) -> bool:
        """Warn of each cost that ends clearly over its limit, and return whether any does, or may.

        :param remedy: what to advise, in place of what the latest estimates suggest
        :param measured: the costs and their standard errors, if the learner has measured its final policy itself
        :param bounds: what the costs may be, if those that may be over are worth a warning too
        """
        if self._model.num_timesteps >= self._model._total_timesteps:  # a callback may stop within the first episode
            self._check.warn_if_endless(self._model.env)
        if measured is not None:
            self._set_verdict(*measured)
        messages = []
        for index, (key, verdict) in enumerate(self._verdict.items()):
            paid = f"Training ended with {key!r} at {verdict.cost:.3g}"
            if verdict.clearly_over:
                advice = remedy or self._remedy(index, verdict)
                messages.append(f"{paid} per episode, over its limit of {verdict.limit:g}. {advice}")
            elif bounds is not None and replace(verdict, cost=bounds[index], error=0.0).clearly_over:
                messages.append(
                    f"{paid} ± {verdict.error:.2g} per episode, which may be over its limit of {verdict.limit:g}. "
                    "Measure it with certify(), or train for longer."
                )
        for message in messages:
            warn(message, CostLimitWarning)
        return bool(messages)

    def _remedy(self, index: int, verdict: Verdict) -> str:
        longer = "Train for longer, for example with learn(reset_num_timesteps=False)."
        if not verdict.is_measured:
            return "No episode has ended, so that is a guess. If the task never ends, wrap the env in TimeLimit."
        if self.n_updates < WINDOW:
            return f"The policy has had only {self.n_updates} updates. {longer}"
        history = [costs[index] for costs in self._estimates]
        if np.mean(history[: len(history) // 2 + 1]) > verdict.cost + CLEAR * verdict.error:
            return f"The cost was still falling. {longer}"
        if min(history) <= verdict.limit:
            return "The cost swings about its limit. Train for longer or on more envs, or set a wider cost_margin."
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
            "ledger": self.ledger.get_state(),
            "check": self._check.get_state(),
            "estimator": self._estimator.get_state(),
            "estimates": list(self._estimates),
            "n_updates": self.n_updates,
            "verdict": {key: list(astuple(each)) for key, each in self._verdict.items()},
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.ledger.set_state(state["ledger"])
        self.limits  # noqa: B018 (refuses other keys than the saved ones)
        self._check.set_state(state["check"])
        self._estimator.set_state(state["estimator"])
        self._estimates, self.n_updates = deque(state["estimates"], WINDOW), state["n_updates"]
        self._verdict = {key: Verdict(*values) for key, values in state["verdict"].items()}
