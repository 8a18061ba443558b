"""Which of the policies that CPO passes through is returned, and the limits that steer it towards such a one."""

from dataclasses import dataclass

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy

from sb3_trust.core.acting import Actor
from sb3_trust.offline.columns import column_names
from sb3_trust.offline.estimate import Estimate
from sb3_trust.offline.judge import BIAS, Score
from sb3_trust.offline.plant import EVERYONE, N_MEMBERS, TRAINERS
from sb3_trust.offline.simulator import UNKNOWN, Episodes, World
from sb3_trust.offline.state import Weights

#: The updates whose weights are averaged into one candidate. The average is steadier than any of them.
_UPDATES = 6
#: Simulated steps for a look at a candidate, and for the last word on it, for each logged step up to ten thousand.
_QUICK, _THOROUGH = 2, 10
#: The most candidates that get the thorough test. Each is one more chance for a poor one to pass by luck.
_FINALISTS = 6
_HALVINGS = 2
#: The share of its return that is given up to leave a clone which is probably within the limits, but not clearly.
_PRICE_OF_CERTAINTY = 0.02
#: The simulator's own noise leaves the logs now and then. Up to this share of the clone's steps is put down to that.
_STRAY = 0.05


def weights_of(policy: BasePolicy) -> Weights:
    return {name: tensor.to("cpu", copy=True) for name, tensor in policy.state_dict().items()}


def is_same(first: Weights, second: Weights) -> bool:
    return all(th.equal(tensor.cpu(), second[name].cpu()) for name, tensor in first.items())


def average(weights: list[Weights]) -> Weights:
    return {
        name: th.stack([each[name].cpu() for each in weights]).mean(0) if last.is_floating_point() else last
        for name, last in weights[-1].items()
    }


@dataclass(frozen=True)
class Candidate:
    weights: Weights
    score: Score


class Search:
    """Collects candidates during one ``learn()``. Arrays of limits and costs have the unknown steps last."""

    def __init__(self, policy: BasePolicy, world: World, clone: Weights) -> None:
        self._policy, self._world = policy, world
        self._seed = int(np.random.randint(2**31))
        self._recent: list[Weights] = []
        self._candidates: list[Candidate] = []
        self._clone = Candidate(clone, score := self._score(clone, _QUICK))
        self._tolerance = world.plant.tolerance + min(score.costs[-1] / score.mean_length, _STRAY)
        present = weights_of(policy)
        if is_same(present, clone):
            self._steer_by(self._clone)
        else:
            self._consider(present)

    def _score(self, weights: Weights, effort: int, deterministic: bool = True) -> Score:
        plant, policy, present = self._world.plant, self._policy, weights_of(self._policy)
        n_steps = effort * min(len(plant.totals) * plant.horizon, 10_000)
        n_each = int(np.clip(n_steps / N_MEMBERS / plant.horizon, 2 * effort, 25 * effort))
        try:
            policy.load_state_dict(weights)
            policy.set_training_mode(False)
            members, rng = EVERYONE if deterministic else TRAINERS, np.random.default_rng(self._seed + effort)
            actor = Actor(policy, deterministic=deterministic)  # type: ignore[arg-type]
            return Score.of(actor, Episodes(self._world, members, n_each, rng))
        finally:
            policy.load_state_dict(present)

    def _consider(self, weights: Weights) -> Score:
        self._candidates.append(candidate := Candidate(weights, self._score(weights, _QUICK)))
        self._steer_by(candidate)
        return candidate.score

    def _steer_by(self, candidate: Candidate) -> None:
        self._latest = candidate.score
        self._sampled_costs = self._score(candidate.weights, _QUICK, deterministic=False).totals.mean(axis=(0, 1))[1:]

    def note_update(self) -> Score | None:
        """Call after each update. Now and then it gives the score of a new candidate."""
        self._recent.append(weights_of(self._policy))
        if len(self._recent) < _UPDATES:
            return None
        weights, self._recent = average(self._recent), []
        return self._consider(weights)

    def _all_limits(self, limits: dict[str, float], score: Score) -> np.ndarray:
        return np.array([*limits.values(), self._tolerance * score.mean_length])

    def training_limits(self, limits: dict[str, float]) -> dict[str, float]:
        """The limits on CPO's sampling policy under which the bounds on the deterministic one just meet ``limits``."""
        wanted, latest = self._all_limits(limits, self._latest), self._latest
        # A margin grows with its cost, so only a part of the room under a limit can go to the cost itself.
        part = np.divide(latest.costs, latest.cost_bounds, out=np.ones(len(wanted)), where=latest.cost_bounds > 0)
        aims = self._sampled_costs + part.clip(0.3, 1) * (wanted * (1 - 0.02 * np.sign(wanted)) - latest.cost_bounds)
        aims = np.where(wanted >= 0, np.maximum(aims, wanted / 10), aims)
        return dict(zip([*limits, UNKNOWN], aims.tolist(), strict=True))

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
        for index in sorted(passed, key=lambda index: -path[index].score.reward)[:_FINALISTS]:
            if best := judged(path[index].weights):
                # CPO's steps may leap over the border, which then lies between this candidate and a neighbour.
                beyond = max(path[index - 1 : index + 2], key=lambda each: each.score.reward).weights
                for _ in range(0 if beyond is best.weights else _HALVINGS):
                    middle = judged(weights := average([best.weights, beyond]))
                    if middle and middle.score.reward > best.score.reward:
                        best = middle
                    else:
                        beyond = weights
                return best.weights, self._estimate(best.score, clone, limits)
        return self._clone.weights, self._estimate(clone, clone, limits)

    def _is_better(self, score: Score, paired: Score, limits: dict[str, float], clone: Score) -> bool:
        """:param paired: the clone's score on the same episodes"""
        wanted = self._all_limits(limits, score)
        if not (self._world.plant.varies.all() and np.all(score.cost_bounds <= wanted)):
            return False
        if score.gain_bound(paired) > 0:
            return True
        in_doubt = (clone.cost_bounds > wanted)[:-1]
        is_over = in_doubt & (clone.costs + BIAS * abs(clone.costs) > wanted)[:-1]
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
        if np.any(abs(plant.misses) > 0.2 * abs(plant.totals.mean(axis=0))):
            return (
                "The simulator does not reproduce the logs' own return and costs. Log more episodes, and whatever "
                "else drives the plant, such as the time of day."
            )
        if len(self._candidates) < 2:
            return "Training was too short to find a better one. Call learn() with more steps."
        is_over = np.array([each.score.cost_bounds > self._all_limits(limits, each.score) for each in self._candidates])
        if is_over[:, -1].all():
            return (
                "Every other policy took the simulator to states or actions that the logs do not cover. "
                "Log more episodes under more varied conditions, or give fewer observation columns."
            )
        if is_over.any(axis=1).all():
            return "No policy was clearly within the limits. Log more episodes, above all careful ones."
        return "No policy gained more than the simulator's doubt. Log more episodes, with more varied actions."
