"""End ``learn()`` with a policy that has been measured, and not merely with the last weights.

A *baseline*, such as the controller in use, runs at the start of the call, when there is nothing yet to lose. At the
end, the average of the last stretches is frozen and runs episodes. If those show it over a limit, or far under, another
policy is tried. The best one whose episodes were within the limits is kept.
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch as th

from sb3_trust.constraints.candidates import CLEARLY, Candidate, Stretches
from sb3_trust.constraints.ledger import Episode, Ledger
from sb3_trust.constraints.measurement import MAX_MARGIN, Measurement, measure
from sb3_trust.ops.observations import Obs, concatenate_obs, index_obs, map_obs

#: A policy passes if, at this confidence, its costs are within their limits.
CONFIDENCE = 0.95
#: At this one, a policy has to earn more than another to be preferred. With many episodes it is one standard error.
_LIKELY = 0.84
#: Trials start only where this many episodes fit into them.
FEWEST_EPISODES = 5
#: How often the episodes so far are looked at, and how often the learner is asked for a bolder policy.
_N_LOOKS, _MOST_LOOSENINGS = 20, 2
#: The share of the trials that a policy runs before it is judged. Each early look is a chance to drop a good one.
_FAIR_SHARE = 0.1
#: A cost may jump anywhere between two policies, so a blend keeps at least this share of each.
_LEAST_SHARE = 0.25

Measured = tuple[Candidate, Measurement]


class Contestant(Protocol):
    """What the trials need of a learner."""

    def _policy_weights(self) -> list[th.Tensor]:
        """The weights that decide the actions."""

    def _state_values(self, raw_obs: Obs) -> np.ndarray:
        """The critic's values of a batch of the env's observations."""

    def _shift_costs(self, changes: np.ndarray, length: float) -> bool:
        """Move the policy so that an episode's costs should change by this much, or return ``False``."""


def _earns_far_more(one: Measurement, other: Measurement) -> bool:
    """Whether the other clearly falls short by more than half of this one's return."""
    gap = one.means[0] - other.means[0] - np.hypot(one.leeways(CLEARLY), other.leeways(CLEARLY))[0]
    return bool(gap > abs(one.means[0]) / 2)


def _best(pairs: list[Measured], qualifies: Callable[[Measurement], bool]) -> Measured | None:
    return max((pair for pair in pairs if qualifies(pair[1])), key=lambda pair: pair[1].means[0], default=None)


class Trials:
    """The trials of one ``learn()`` call.

    :param n_steps: those of the call, over all envs
    :param share: the last share of them, in which the trials run. The baseline runs for half as long.
    :param limits: gives the present limit of each cost
    :param least_margin: the share of a limit that a policy is never moved into
    :param pattern: which episodes are to be deterministic, in turn. Both kinds must keep the limits.
    """

    def __init__(
        self,
        learner: Contestant,
        ledger: Ledger,
        n_steps: int,
        share: float,
        limits: Callable[[], np.ndarray],
        least_margin: float = 0.0,
        pattern: tuple[bool, ...] = (False,),
    ) -> None:
        self._learner, self._ledger, self._limits, self._least_margin = learner, ledger, limits, least_margin
        self._n_steps, self._budget, self._pattern = n_steps, share * n_steps, pattern
        self._start = self._since = ledger.time
        self._stretches = Stretches(ledger)
        self.baseline: Candidate | None = None
        #: The policy on trial, or ``None`` while the learner trains.
        self.acting: Candidate | None = None
        #: The learnt policies that have been on trial.
        self.tried: list[Candidate] = []
        self._waiting: Candidate | None = None
        self._next_look = self._budget
        self._n_tightenings = self._n_loosenings = 0
        #: By an episode's env and start: whether it was deterministic, and its first observation.
        self._deterministic: dict[tuple[int, int], bool] = {}
        self._first_obs: dict[tuple[int, int], Obs] = {}

    def start_with(self, baseline: Candidate) -> None:
        """Run a policy that is to be kept unless a better one is found. The present weights wait until it is done."""
        self.baseline, self._waiting = baseline, Candidate.of(self._learner._policy_weights())
        self._try(baseline)

    @property
    def _remaining(self) -> int:
        return self._n_steps - (self._ledger.time - self._start) * len(self._ledger.ages)

    def before_step(self, raw_obs: Callable[[], Obs]) -> np.ndarray:
        """Call this before each step of a trial. Returns the envs in which to act deterministically."""
        ledger = self._ledger
        for env, age in enumerate(ledger.ages):
            if age == 0:
                self._deterministic[env, ledger.time] = self._pattern[len(self._deterministic) % len(self._pattern)]
                if self.baseline is not None:
                    self._first_obs[env, ledger.time] = map_obs(np.array, index_obs(raw_obs(), slice(env, env + 1)))
        return np.array(
            [self._deterministic.get((env, ledger.time - age), False) for env, age in enumerate(ledger.ages)]
        )

    def advance(self, may_start: bool = True) -> None:
        """Call this before each update, and leave the update out while a policy is ``acting``."""
        if self.acting is None:
            self._stretches.add(self._learner._policy_weights(), 1 - self._remaining / self._n_steps)
            if may_start and 0 < self._remaining <= self._budget and self._has_time():
                self._try(self.final_average() or Candidate.of(self._learner._policy_weights()))
        elif self._waiting is not None:
            if self._n_steps - self._remaining >= self._budget / 2:
                self._count_episodes(self.acting)
                self._waiting.load_into(self._learner._policy_weights())
                self.acting = self._waiting = None
        elif self._remaining <= self._next_look:
            self._next_look = self._remaining - self._budget / _N_LOOKS
            if self._count_episodes(self.acting) > 1 and (other := self._next_candidate(self.acting)) is not None:
                self._try(other)

    def final_average(self) -> Candidate | None:
        return self._stretches.final_average(self._limits())

    def _episodes_left(self, length: float) -> float:
        """Each env has an episode under way, which does not count."""
        return self._remaining / length - len(self._ledger.ages)

    def _has_time(self) -> bool:
        lengths = [episode.length for episode in self._ledger.latest(self._budget, 1)]
        return bool(lengths) and self._episodes_left(float(np.mean(lengths))) >= FEWEST_EPISODES

    def _try(self, candidate: Candidate) -> None:
        candidate.load_into(self._learner._policy_weights())
        self.acting, self._since = candidate, self._ledger.time
        if candidate is not self.baseline:
            self.tried.append(candidate)

    def _count_episodes(self, acting: Candidate) -> int:
        acting.episodes = self._ledger.since(self._since)
        return len(acting.episodes)

    def _kinds(self, candidate: Candidate) -> tuple[list[Episode], list[Episode]]:
        """Its sampled episodes, and its deterministic ones."""
        kinds: tuple[list[Episode], list[Episode]] = [], []
        for episode in candidate.episodes:
            kinds[self._deterministic.get((episode.env, episode.start), False)].append(episode)
        return kinds

    def measure(self, candidate: Candidate) -> Measurement:
        """The figures of all its evidence that agrees. Of two kinds of episode that differ, the dearer counts."""
        ledger, episodes, kinds = self._ledger, candidate.episodes, self._kinds(candidate)
        if min(map(len, kinds)) > 1:
            sampled, deterministic = (measure(kind, ledger) for kind in kinds)
            lead = deterministic.lead_over(sampled, CLEARLY)[1:]
            if (lead > 0).any():
                return sampled.or_higher(deterministic)
            episodes = kinds[0] if lead.any() else episodes
        own = measure(episodes, ledger)
        if len(candidate.training) < 2:
            return own
        differs = own.lead_over(measure(candidate.training, ledger), CLEARLY)[1:].any()
        return own if differs else measure(candidate.training + episodes, ledger)

    def returns_if_noise_is_needed(self, candidate: Candidate) -> tuple[float, float] | None:
        """Its sampled and its deterministic return, if the second is far lower."""
        if min(map(len, kinds := self._kinds(candidate))) < 2:
            return None
        sampled, deterministic = (measure(kind, self._ledger) for kind in kinds)
        return (sampled.means[0], deterministic.means[0]) if _earns_far_more(sampled, deterministic) else None

    def _violation(self, figures: Measurement, doubt: float = 0.0) -> float:
        """The worst excess, as a share of its limit.

        :param doubt: 1 for the most that it may be, and −1 for the least
        """
        limits, costs = self._limits(), (figures.means + doubt * figures.leeways(CONFIDENCE))[1:]
        return ((costs - limits) / np.maximum(figures.units(limits), 1e-30)).max(initial=-np.inf)

    def _is_within(self, figures: Measurement, doubt: float = 1.0) -> bool:
        """:param doubt: 1 if the costs have to be shown within the limits, and −1 if only not shown over them"""
        return self._violation(figures, doubt) <= 1e-9

    def _next_candidate(self, acting: Candidate) -> Candidate | None:
        """A policy that promises more than going on with the acting one."""
        figures, limits = self.measure(acting), self._limits()
        costs, n_left = figures.means[1:], self._episodes_left(figures.length)
        # A few episodes suffice only to show that a policy is far off.
        is_far = abs(self._violation(figures)) > MAX_MARGIN and (
            self._is_within(figures) == self._is_within(figures, -1)
        )
        n_needed = max(FEWEST_EPISODES, _FAIR_SHARE * self._budget / figures.length)
        if not len(limits) or n_left < 2 or (len(acting.episodes) < n_needed and not is_far):
            return None
        aims = limits - figures.margins(limits, max(n_left, self._budget / 2 / figures.length), self._least_margin)
        # More episodes can still move the mean, so give up on a policy only when it has little chance to pass.
        n_final = figures.n_episodes + n_left
        chance = np.sqrt(1 - figures.n_episodes / n_final) * figures.leeways(0.75)
        fails = ((figures.means + figures.leeways(CONFIDENCE, n_final) - chance)[1:] > limits) & (costs > aims)
        is_early = self._remaining >= self._budget / 2
        # A policy that was moved late has too few episodes to pass, which is no reason to move it again.
        if fails.any() and (is_early or not self._n_tightenings or ((costs - figures.errors()[1:]) > limits).any()):
            return self._safer(acting, figures, aims, fails)
        # Each further candidate is another chance to pass by luck, so after a failure only a waste is put right.
        if not self._is_within(figures) or (self._n_tightenings and not is_far) or n_left < FEWEST_EPISODES:
            return None
        room = np.where((figures.means + figures.leeways(CLEARLY))[1:] < aims, aims - costs, 0.0)
        return self._bolder(acting, figures, aims, room) if room.any() else self._better_stretch(figures, within=True)

    def _safer(self, acting: Candidate, figures: Measurement, aims: np.ndarray, fails: np.ndarray) -> Candidate | None:
        self._n_tightenings += 1

        def is_safer(theirs: Measurement) -> bool:
            is_lower = (figures.lead_over(theirs, CLEARLY)[1:] > 0) & (theirs.means[1:] < aims)
            return bool(is_lower[fails].all()) and self._violation(theirs) <= 0

        # The learner's own move gives up less return than a blend with a policy that wastes its limits. But the critics
        # may be wrong, so every other attempt rests on measured policies alone.
        trusts_critics, excess = self._n_tightenings % 2 == 1, self._violation(figures)
        others = [pair for pair in self._others(acting) if not trusts_critics or self._violation(pair[1]) > -MAX_MARGIN]
        if other := _best(others, is_safer):
            return self._blend(*other, acting, figures, aims)
        stretches = self._untried_stretches()
        if not trusts_critics and excess > MAX_MARGIN and (stretch := _best(stretches, self._is_within)):
            return Candidate(stretch[0].weights)
        # The critics promise more than they deliver, so ask for more each time.
        if shifted := self._shifted((aims - figures.means[1:]) * fails * 1.5 ** (self._n_tightenings - 1), figures):
            return shifted
        if excess > 0:
            stretch = _best(stretches, lambda theirs: bool((theirs.means[1:] <= aims).all()))
            return None if stretch is None else Candidate(stretch[0].weights)
        stretch = _best(stretches, is_safer)
        return None if stretch is None else self._blend(*stretch, acting, figures, aims)

    def _bolder(self, acting: Candidate, figures: Measurement, aims: np.ndarray, room: np.ndarray) -> Candidate | None:
        for other, theirs in sorted(self._others(acting), key=lambda pair: self._violation(pair[1])):
            if (theirs.means[1:] > aims).any() and theirs.lead_over(figures, CLEARLY)[0] > 0:
                return self._blend(acting, figures, other, theirs, aims)
        if (stretch := self._better_stretch(figures, within=self._violation(figures) > -MAX_MARGIN)) is not None:
            return stretch
        self._n_loosenings += 1
        return self._shifted(room, figures) if self._n_loosenings <= _MOST_LOOSENINGS else None

    def _others(self, acting: Candidate) -> list[Measured]:
        return [(each, self.measure(each)) for each in self.tried if each is not acting]

    def _untried_stretches(self) -> list[Measured]:
        return [
            (stretch, figures)
            for stretch, figures in self._stretches.measured()
            if figures is not None and all(stretch.weights is not each.weights for each in self.tried)
        ]

    def _better_stretch(self, figures: Measurement, within: bool) -> Candidate | None:
        """A stretch of training that clearly earned more. Of many, one seems to by chance, so the test is strict."""
        pairs = [pair for pair in self._untried_stretches() if pair[1].lead_over(figures, 0.999)[0] > 0]
        pairs = [pair for pair in pairs if self._violation(pair[1]) <= 0 or not within]
        best = max(pairs, key=lambda pair: (-max(self._violation(pair[1]), 0), pair[1].means[0]), default=None)
        return None if best is None else Candidate(best[0].weights)

    @staticmethod
    def _blend(safe: Candidate, low: Measurement, bold: Candidate, high: Measurement, aims: np.ndarray) -> Candidate:
        """The policy between two at which the first cost should reach its aim."""
        is_over = high.means[1:] > np.maximum(aims, low.means[1:])
        share = ((aims - low.means[1:])[is_over] / (high.means - low.means)[1:][is_over]).min(initial=1)
        return Candidate.of(safe.weights).move_towards(bold.weights, np.clip(share, _LEAST_SHARE, 1 - _LEAST_SHARE))

    def _shifted(self, changes: np.ndarray, figures: Measurement) -> Candidate | None:
        has_moved = self._learner._shift_costs(changes, figures.length)
        return Candidate.of(self._learner._policy_weights()) if has_moved else None

    def finish(self) -> Candidate | None:
        """Leave the best policy in the learner, and return it, if a learnt one has been measured."""
        if self.acting is not None:
            self._count_episodes(self.acting)
        entries = [each for each in self.tried if len(each.episodes) > 1]
        if not entries:
            return None
        if self.baseline is not None and len(self.baseline.episodes) > 1:
            entries.append(self.baseline)
            self._remove_luck_of_start(entries)
        best = self._unless_idle(max(entries, key=self._rank), entries)
        best.load_into(self._learner._policy_weights())
        return best

    def _rank(self, candidate: Candidate) -> tuple[bool, float]:
        # The baseline is in use, so it has the benefit of the doubt.
        figures, doubt = self.measure(candidate), -1 if candidate is self.baseline else 1
        if not self._is_within(figures, doubt):
            return False, -self._violation(figures, 1)
        own = measure(candidate.episodes, self._ledger)
        return True, own.means[0] - doubt * own.leeways(_LIKELY)[0]

    def _unless_idle(self, best: Candidate, entries: list[Candidate]) -> Candidate:
        """Doing nothing passes every trial. It yields to one that earns far more, if its mean cost was within."""
        figures = self.measure(best)
        excesses = {each: self._violation(self.measure(each)) for each in entries}
        rivals = [each for each in entries if excesses[each] <= 0 and _earns_far_more(self.measure(each), figures)]
        return best if best is self.baseline else min(rivals, key=excesses.__getitem__, default=best)

    def _remove_luck_of_start(self, candidates: list[Candidate]) -> None:
        """Take out of each return the part that its first state's value explains."""
        firsts = [concatenate_obs([self._first_obs[e.env, e.start] for e in each.episodes]) for each in candidates]
        values = [self._learner._state_values(obs).astype(float) for obs in firsts]
        returns = [np.array([episode.totals[0] for episode in each.episodes]) for each in candidates]
        # The slope is fitted within the candidates, so that their differences do not enter it.
        x, y = (np.concatenate([part - part.mean() for part in parts]) for parts in (values, returns))
        middle = np.concatenate(values).mean()
        slope = x @ y / (x @ x) if x.std() > 1e-5 * abs(middle) else 0.0
        for candidate, own in zip(candidates, values, strict=True):
            candidate.episodes = [
                episode._replace(totals=[episode.totals[0] - slope * (value - middle), *episode.totals[1:]])
                for episode, value in zip(candidate.episodes, own.tolist(), strict=True)
            ]
