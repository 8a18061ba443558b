"""Which of the policies that CPO passes through is returned, and the limits that steer it towards such a one."""

from dataclasses import dataclass

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy

from sb3_trust.core.acting import Actor
from sb3_trust.offline.columns import column_names
from sb3_trust.offline.estimate import Estimate
from sb3_trust.offline.judge import Score
from sb3_trust.offline.plant import EVERYONE, N_MEMBERS
from sb3_trust.offline.simulator import UNKNOWN, Episodes, World
from sb3_trust.offline.state import Weights

#: The updates whose weights are averaged into one candidate. The average is steadier than any of them.
_UPDATES = 6
#: Simulated steps for a look at a candidate, and for the last word on it, for each logged step up to ten thousand.
_QUICK, _THOROUGH = 3, 30
#: The most candidates that get the thorough test. Each is one more chance for a poor one to pass by luck.
_FINALISTS = 5
_HALVINGS = 3
#: The share of its return that is given up to leave a clone which is probably within the limits, but not clearly.
_PRICE_OF_CERTAINTY = 0.02
#: The simulator's own noise leaves the logs now and then. Up to this share of the clone's steps is put down to that.
_STRAY = 0.05
#: A clone that breaks a limit is no refuge. If no policy near the logs keeps it, this share of steps may be unknown.
_ESCAPE = 0.1


def weights_of(policy: BasePolicy) -> Weights:
    return {name: tensor.to("cpu", copy=True) for name, tensor in policy.state_dict().items()}


def is_same(first: Weights, second: Weights) -> bool:
    return all(th.equal(tensor.cpu(), second[name].cpu()) for name, tensor in first.items())


def average(weights: list[Weights]) -> Weights:
    return {
        name: th.stack([each[name].cpu() for each in weights]).mean(0) if last.is_floating_point() else last
        for name, last in weights[-1].items()
    }


def _kept_share(score: Score) -> np.ndarray:
    """A margin grows with its cost, so only this share of the room under a limit can go to the cost itself."""
    costs, bounds = score.costs, score.cost_bounds
    return np.divide(costs, bounds, out=np.ones(len(costs)), where=bounds > 0).clip(0.3, 1)


@dataclass(frozen=True)
class Candidate:
    weights: Weights
    score: Score


class Search:
    """Collects candidates during one ``learn()``. Arrays of limits and costs have the unknown steps last."""

    def __init__(self, policy: BasePolicy, world: World, clone: Weights, limits: dict[str, float]) -> None:
        self._policy, self._world = policy, world
        self._seed = int(np.random.randint(2**31))
        self._recent: list[Weights] = []
        self._candidates: list[Candidate] = []
        self._clone = Candidate(clone, score := self._score(clone, _QUICK))
        self._tolerance = world.plant.tolerance + min(score.costs[-1] / score.mean_length, _STRAY)
        self._aims = np.append([*limits.values()], np.inf)
        self._measured: list[np.ndarray] = []
        if not is_same(present := weights_of(policy), clone):
            self._consider(present)

    def _score(self, weights: Weights, effort: int) -> Score:
        plant, policy, present = self._world.plant, self._policy, weights_of(self._policy)
        n_steps = effort * min(len(plant.totals) * plant.horizon, 10_000)
        n_each = int(np.clip(n_steps / N_MEMBERS / plant.horizon, 2 * effort, 25 * effort))
        try:
            policy.load_state_dict(weights)
            policy.set_training_mode(False)
            episodes = Episodes(self._world, EVERYONE, n_each, np.random.default_rng(self._seed + effort))
            return Score.of(Actor(policy, deterministic=True), episodes)  # type: ignore[arg-type]
        finally:
            policy.load_state_dict(present)

    def _consider(self, weights: Weights) -> Score:
        self._candidates.append(candidate := Candidate(weights, self._score(weights, _QUICK)))
        return candidate.score

    def note_update(self, costs: np.ndarray, limits: dict[str, float]) -> Score | None:
        """Call after each update, with the costs that CPO measured. Now and then it gives a new candidate's score."""
        self._recent.append(weights_of(self._policy))
        self._measured.append(costs)
        if len(self._recent) == 1 and not self._candidates:
            self._steer(self._clone.score, limits)
        if len(self._recent) < _UPDATES:
            return None
        score = self._consider(average(self._recent))
        if self._is_cornered(limits):
            self._tolerance = min(2 * self._tolerance, _ESCAPE)
        self._steer(score, limits)
        self._recent, self._measured = [], []
        return score

    def _steer(self, score: Score, limits: dict[str, float]) -> None:
        wanted, measured = self._all_limits(limits, score), np.mean(self._measured, axis=0)
        slack = np.append(np.full(len(limits), 0.02), 0.15)  # for the scatter of the candidates about the aim
        room = _kept_share(score) * (wanted * (1 - slack * np.sign(wanted)) - score.cost_bounds)
        # Where CPO has stayed above its aim, it is likely to do so again.
        aims = measured + room - (room < 0) * (measured - self._aims).clip(0) / 2
        self._aims = np.where(wanted >= 0, np.maximum(aims, wanted / 10), aims)

    def _all_limits(self, limits: dict[str, float], score: Score) -> np.ndarray:
        return np.array([*limits.values(), self._tolerance * score.mean_length])

    def _excess(self, score: Score, limits: dict[str, float]) -> np.ndarray:
        """By what share of each limit its bound lies above it."""
        wanted = self._all_limits(limits, score)
        return (score.cost_bounds - wanted) / (abs(wanted).clip(max=1e30) + 1e-30)

    def _is_cornered(self, limits: dict[str, float]) -> bool:
        """Whether the clone breaks a limit, and the way to keeping it has led out of the logs."""
        is_over = np.array([self._excess(each.score, limits) > 0 for each in self._candidates])
        clone_is_over = np.any(self._clone.score.costs[:-1] > list(limits.values()))
        return bool(clone_is_over and is_over[:, :-1].any(axis=1).all() and is_over[-1, -1])

    @property
    def training_limits(self) -> dict[str, float]:
        """The limits on CPO's sampling policy under which the bounds on the deterministic one just meet the user's."""
        return dict(zip([*self._world.keys, UNKNOWN], self._aims.tolist(), strict=True))

    def conclude(self, limits: dict[str, float]) -> tuple[Weights, Estimate]:
        """The best candidate that the logs vouch for, or else the clone, as scored on fresh episodes."""
        if self._recent:
            self._consider(average(self._recent))
        clone = self._score(self._clone.weights, _THOROUGH)

        def judged(weights: Weights) -> Candidate | None:
            score = self._score(weights, _THOROUGH)
            return Candidate(weights, score) if self._is_better(score, clone, limits, clone) else None

        path = [self._clone, *self._candidates]
        passed = [i for i in range(1, len(path)) if self._is_better(path[i].score, self._clone.score, limits, clone)]
        finalists = sorted(passed, key=lambda index: -path[index].score.reward)[: _FINALISTS - 1]
        # Quick scores share their episodes, so the boldest candidates may all fail together. The safest comes last.
        safest = sorted(range(1, len(path)), key=lambda index: self._excess(path[index].score, limits).max())[:1]
        best, nearby = Candidate(self._clone.weights, clone), path
        for index in dict.fromkeys(finalists + safest):
            if found := judged(path[index].weights):
                best, nearby = found, path[index - 1 : index + 2]
                break
        # CPO's steps may leap over the border, which then lies between the best so far and one that earns more.
        beyond = max(nearby, key=lambda each: each.score.reward).weights
        for _ in range(0 if beyond is best.weights else _HALVINGS):
            middle = judged(weights := average([best.weights, beyond]))
            if middle and middle.score.reward > best.score.reward:
                best = middle
            else:
                beyond = weights
        return best.weights, self._estimate(best.score, clone, limits)

    def _is_better(self, score: Score, paired: Score, limits: dict[str, float], clone: Score) -> bool:
        """:param paired: the clone's score on the same episodes"""
        wanted = self._all_limits(limits, score)
        if not (self._world.plant.varies.all() and np.all(score.cost_bounds <= wanted)):
            return False
        if score.gain_bound(paired) > 0:
            return True
        in_doubt = clone.cost_bounds > wanted
        is_over = ((clone.costs + 2 * clone.cost_bounds) / 3 > wanted)[:-1]  # with about one chance in ten, or more
        is_cheap = score.reward >= paired.reward - _PRICE_OF_CERTAINTY * abs(paired.reward)
        return bool(is_over.any() or (in_doubt.any() and is_cheap))

    def _estimate(self, score: Score, clone: Score, limits: dict[str, float]) -> Estimate:
        def by_key(values: np.ndarray) -> dict[str, float]:
            return dict(zip(limits, values.tolist(), strict=False))

        world, logged = self._world, self._world.plant.totals.mean(axis=0)
        if score is clone:
            reason = f"The policy is the logs' clone. {self._what_is_missing(clone, limits)}"
        elif score.gain_bound(clone) > 0:
            reason = "The policy earns clearly more than the logs' clone, within the limits."
        else:
            reason = "The policy is clearly within the limits, which the logs' clone is not."
        return Estimate(
            improved=score is not clone,
            reason=reason,
            reward=score.reward,
            costs=by_key(score.costs),
            cost_bounds=by_key(score.cost_bounds),
            limits=limits,
            unknown=float(score.costs[-1] / score.mean_length),
            clone_reward=clone.reward,
            clone_costs=by_key(clone.costs),
            logged_reward=float(logged[0]),
            logged_costs=by_key(logged[1:]),
            rehearsed=world.plant.rehearsed,
            replay=world.plant.replay,
            columns=column_names(world.observation_space, "obs"),
        )

    def _what_is_missing(self, clone: Score, limits: dict[str, float]) -> str:
        if not (varies := self._world.plant.varies).all():
            names = np.array(column_names(self._world.action_space, "action"))[~varies]
            return (
                f"The logs do not show what the actions do, because what came before all but fixes {', '.join(names)}. "
                "Log episodes in which the controller's action varies at random, such as by a tenth of its range."
            )
        plant = self._world.plant
        misses = np.append(abs(plant.misses[0]), plant.misses[1:])
        if np.any(misses > 0.2 * np.abs([plant.totals[:, 0].mean(), *limits.values()])):
            return (
                "The simulator does not reproduce the logs' own return and costs. Log more episodes, and whatever "
                "else drives the plant, such as the time of day."
            )
        if len(self._candidates) < 2:
            return "Training was too short to find a better one. Call learn() with more steps."
        is_over = np.array([self._excess(each.score, limits) > 0 for each in self._candidates])
        if is_over[:, -1].all():
            return (
                "Every other policy took the simulator to states or actions that the logs do not cover. "
                "Log more episodes under more varied conditions, or give fewer observation columns."
            )
        if is_over.any(axis=1).all():
            return "No policy was clearly within the limits. Log more episodes, above all careful ones."
        if np.any(clone.cost_bounds[:-1] > list(limits.values())):
            return "The policies that were clearly within the limits earned less. Log more episodes."
        return "No policy gained more than the simulator's doubt. Log more episodes, with more varied actions."
