"""End ``learn()`` with a policy that has been measured, and not merely with the last weights.

An actor wanders about a good policy, and its cost swings with it. So its weights are averaged over a late stretch of
training. The average is then frozen and runs episodes. If those show it over a limit, or far under, it is moved and
tried again. At the end, the best policy whose own episodes were within the limits is kept.
"""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np
import torch as th

from sb3_trust._alerts import warn
from sb3_trust.constraints.controller import MAX_MARGIN
from sb3_trust.sac.episodes import Episode, EpisodeLog, Estimate

#: A policy passes if, at this confidence, its costs are within their limits.
CONFIDENCE = 0.95
#: Training aims this many of the trial's standard errors under a limit, so that nine policies in ten pass.
AIM_ERRORS = 3.0
#: Fewer episodes say nothing of their own spread.
FEWEST_EPISODES = 5
#: How often the episodes so far are looked at.
_N_LOOKS = 10


@dataclass
class Candidate:
    weights: list[th.Tensor]
    episodes: list[Episode] = field(default_factory=list)


def aims_for(limits: np.ndarray, estimate: Estimate, n_episodes: float) -> np.ndarray:
    """The costs at which a policy like this one is likely to pass a trial of that many episodes."""
    costs, errors = np.abs(estimate.means[1:]), estimate.errors(max(n_episodes, 1))[1:]
    shares = np.divide(costs, costs + AIM_ERRORS * errors, out=np.ones_like(costs), where=errors > 0)
    return limits * np.maximum(shares, 1 - MAX_MARGIN)


def upper_bounds(estimate: Estimate, n_episodes: float | None = None) -> np.ndarray:
    from scipy.special import stdtrit  # slow to import

    quantile = stdtrit(max((n_episodes or estimate.n_episodes) - 1, 1), CONFIDENCE)
    return (estimate.means + quantile * estimate.errors(n_episodes))[1:]


class Trials:
    """The end of one ``learn()`` call.

    :param model: a ``SAC``. If it has cost limits, it has ``_limits`` and ``_shift_costs`` too.
    :param end: the value of ``num_timesteps`` at which the call ends
    :param has_incumbent: whether the present policy is to be kept unless a better one is found
    """

    def __init__(self, model: Any, end: int, has_incumbent: bool) -> None:
        self._model, self._end, self._first_update = model, end, model._n_updates
        #: The steps that the trials have. The weights are averaged over as many before them.
        self.budget = model.trial_share * (end - model.num_timesteps)
        self.episodes = EpisodeLog(model.n_envs, model._was_reset, len(model._cost_keys))
        self._incumbent = self._snapshot() if has_incumbent else None
        self._average: Candidate | None = None
        #: The weights that training ended with, until they are tried, and its return while it was averaged.
        self._last: Candidate | None = None
        self._training_return = -np.inf
        self._n_averaged = self._n_failures = self._n_loosenings = 0
        self._candidates: list[Candidate] = []
        self._acting: Candidate | None = None
        #: When the acting candidate took over, and the episodes that it had run before.
        self._since, self._earlier = 0, list[Episode]()
        self._next_look = 0.0
        self._is_too_short = False

    @property
    def is_running(self) -> bool:
        return self._acting is not None

    @property
    def kept_incumbent(self) -> bool:
        return self._incumbent is not None and self._acting is self._incumbent

    @property
    def _remaining(self) -> int:
        return self._end - self._model.num_timesteps

    def _limits(self) -> np.ndarray:
        return self._model._limits() if self._model._cost_keys else np.zeros(0)

    def holds_policy(self) -> bool:
        """Call this before each update, and leave the update out if it says so."""
        if self._acting is None:
            if self._remaining > 2 * self.budget or self._is_too_short:
                return False
            self._add_to_average()
            if self._remaining > self.budget or not self._start():
                return False
        elif self._remaining <= self._next_look:
            self._next_look = self._remaining - self.budget / _N_LOOKS
            self._look(self._acting)
        return True

    def _snapshot(self) -> Candidate:
        return Candidate([weight.detach().clone() for weight in self._model.actor.parameters()])

    def _add_to_average(self) -> None:
        self._n_averaged += 1
        present = self._snapshot()
        self._average = self._average or present
        for mean, weight in zip(self._average.weights, present.weights, strict=True):
            mean.lerp_(weight.to(mean), 1 / self._n_averaged)

    def _episodes_left(self, length: float) -> float:
        """Each env has an episode under way, which does not count."""
        return self._remaining / length - self._model.n_envs

    def _start(self) -> bool:
        recent = self.episodes.latest(self.budget, 1)
        needed = FEWEST_EPISODES * (1 if self._incumbent is None else 2)
        has_learnt = self._model._n_updates > self._first_update and not self._model._actor_waits
        if not (has_learnt and recent and self._episodes_left(fmean(each.length for each in recent)) >= needed):
            self._is_too_short = True
            return False
        assert self._average is not None
        self._last, self._training_return = self._snapshot(), fmean(each.totals[0] for each in recent)
        self._candidates = [self._average] if self._incumbent is None else [self._incumbent, self._average]
        if self._incumbent is not None:
            self.episodes.state_values = self._model._state_values
        self._try(self._candidates[0])
        self._next_look = self._remaining - self.budget / _N_LOOKS
        return True

    def _try(self, candidate: Candidate) -> None:
        with th.no_grad():
            for weight, value in zip(self._model.actor.parameters(), candidate.weights, strict=True):
                if weight.requires_grad:
                    weight.copy_(value)
        self._acting, self._since, self._earlier = candidate, self.episodes.time, candidate.episodes

    def _look(self, acting: Candidate) -> None:
        acting.episodes = self._earlier + self.episodes.since(self._since)
        if len(acting.episodes) < FEWEST_EPISODES:
            return
        newest = self._candidates[-1]
        if acting is self._incumbent:
            if not newest.episodes or not self._incumbent_leads():
                self._try(newest)
        elif self._incumbent is not None and self._remaining < self.budget / 2 and self._incumbent_leads():
            self._try(self._incumbent)  # it is about to be chosen, so its episodes are the ones that matter
        elif self._last is not None and self._averaging_has_hurt(acting):
            self._candidates.append(self._last)
            self._try(self._last)
            self._last = None
        elif (changes := self._wanted_changes(self.episodes.estimate(acting.episodes))) is not None:
            self._model._shift_costs(*changes)
            self._candidates.append(self._snapshot())
            self._try(self._candidates[-1])

    def _averaging_has_hurt(self, acting: Candidate) -> bool:
        """Whether a policy that has passed earns less than training did, as a blend of two ways to act may."""
        estimate = self.episodes.estimate(acting.episodes)
        has_time = self._remaining >= self.budget / 2 and self._episodes_left(estimate.length) >= FEWEST_EPISODES
        passes = bool((upper_bounds(estimate) <= self._limits()).all())
        return has_time and passes and estimate.means[0] + estimate.errors()[0] < self._training_return

    def _wanted_changes(self, estimate: Estimate) -> tuple[np.ndarray, float] | None:
        """How far to move the acting policy's costs, and its episodes' length, or ``None`` to go on with it."""
        limits, costs, n_left = self._limits(), estimate.means[1:], self._episodes_left(estimate.length)
        if not len(limits) or n_left < FEWEST_EPISODES:
            return None
        aims = aims_for(limits, estimate, max(n_left, self.budget / 2 / estimate.length))
        n_final, is_early = estimate.n_episodes + n_left, self._remaining >= self.budget / 2
        # More episodes can still move the mean, so give up on a policy only when it has less than a third of a chance.
        leeway = np.sqrt(estimate.errors() ** 2 - estimate.errors(n_final) ** 2)[1:] / 2
        fails = (upper_bounds(estimate, n_final) - leeway > limits) & (costs > aims)
        # A policy that was moved late has too few episodes to pass, which is no reason to move it again.
        if fails.any() and (is_early or not self._n_failures or (costs > limits).any()):
            # The cost critics promise more than they deliver, so ask for more after each failure.
            self._n_failures += 1
            return np.minimum(aims - costs, 0) * 1.5 ** (self._n_failures - 1), estimate.length
        has_room = np.isfinite(limits).any() and (upper_bounds(estimate) < aims).all()
        if has_room and is_early and not self._n_failures and self._n_loosenings < 2:
            self._n_loosenings += 1
            return aims - costs, estimate.length
        return None

    def _estimates(self) -> list[tuple[Candidate, Estimate]]:
        measured = [each for each in self._candidates if len(each.episodes) >= FEWEST_EPISODES]
        if self._incumbent is not None and len(measured) > 1:
            measured_fairly = _without_luck_of_start(measured)
            return list(zip(measured, map(self.episodes.estimate, measured_fairly), strict=True))
        return [(each, self.episodes.estimate(each.episodes)) for each in measured]

    def _incumbent_leads(self) -> bool:
        """Whether it has the highest return, and is not known to be over a limit."""
        pairs = self._estimates()
        return self._best(pairs)[0] is self._incumbent and pairs[0][1].means[0] >= pairs[-1][1].means[0]

    def _best(self, pairs: list[tuple[Candidate, Estimate]]) -> tuple[Candidate, Estimate]:
        limits = self._limits()

        def rank(pair: tuple[Candidate, Estimate]) -> tuple[bool, float]:
            candidate, estimate = pair
            bounds, errors = upper_bounds(estimate), estimate.errors()
            if candidate is self._incumbent:
                # It copies a controller that is in use, so it has the benefit of one standard error's doubt.
                bounds, errors = (estimate.means - errors)[1:], -errors
            if (bounds <= limits * (1 + 1e-9)).all():
                return True, estimate.means[0] - errors[0]
            return False, -(estimate.means[1:] / np.where(limits > 0, limits, 1e-9)).max()

        return max(pairs, key=rank)

    def finish(self) -> Estimate | None:
        """Leave the best policy in the actor, and return its figures if it was measured."""
        model = self._model
        if self._acting is not None:
            self._acting.episodes = self._earlier + self.episodes.since(self._since)
        if pairs := self._estimates():
            best, estimate = self._best(pairs)
            if best is not self._acting:
                self._try(best)
            model.logger.record("trial/n_policies", len(self._candidates))
            model.logger.record("trial/n_episodes", estimate.n_episodes)
            model.logger.record("trial/ep_rew_mean", estimate.means[0])
            if self._incumbent is not None:
                model.logger.record("trial/kept_incumbent", self.kept_incumbent)
            self._warn_if_idle(estimate)
            return estimate
        if self._incumbent is not None and model._actor_waits:
            self._try(self._incumbent)
        elif self._incumbent is not None and self._is_too_short and self.budget > 0:
            warn(
                f"The last {self.budget:.0f} steps held too few episodes to compare the learnt policy with the one "
                "that learn() began with, so it may be worse. Train for longer, or raise trial_share.",
            )
        return None

    def _warn_if_idle(self, kept: Estimate) -> None:
        """Doing nothing passes most trials, and an actor that swings between that and excess may end with it."""
        limits, training = self._limits(), self.episodes.estimate(list(self.episodes.finished))
        wastes_limits = len(limits) > 0 and (kept.means[1:] < (1 - MAX_MARGIN) * limits).all()
        shortfall, error = training.means[0] - kept.means[0], np.hypot(training.errors()[0], kept.errors()[0])
        if wastes_limits and (training.means[1:] <= limits).all() and shortfall > AIM_ERRORS * error:
            warn(
                f"Training ended with a policy that is more cautious than its limits ask. It earns {kept.means[0]:.3g} "
                f"per episode, where training averaged {training.means[0]:.3g} within the limits. Train for longer, or "
                "with another seed.",
            )


def _without_luck_of_start(candidates: list[Candidate]) -> list[list[Episode]]:
    """The candidates' episodes, with the part of each return taken out that its first state's value explains."""
    values = [np.array([each.start_value for each in candidate.episodes]) for candidate in candidates]
    returns = [np.array([each.totals[0] for each in candidate.episodes]) for candidate in candidates]
    # The slope is fitted within the candidates, so that their differences do not enter it.
    x, y = (np.concatenate([part - part.mean() for part in parts]) for parts in (values, returns))
    slope, middle = max(x @ y / (x @ x), 0.0) if x.any() else 0.0, np.concatenate(values).mean()
    return [
        [
            Episode(each.start, [each.totals[0] - slope * (value - middle), *each.totals[1:]], each.length)
            for each, value in zip(candidate.episodes, own, strict=True)
        ]
        for candidate, own in zip(candidates, values, strict=True)
    ]
