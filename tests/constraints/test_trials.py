"""The end of training, on a stand-in for the learner whose true costs are known."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch as th

from sb3_trust.constraints.candidates import Candidate
from sb3_trust.constraints.ledger import Ledger
from sb3_trust.constraints.measurement import measure
from sb3_trust.constraints.multipliers import Multipliers
from sb3_trust.constraints.trials import Trials

LIMIT = 5.0


def new_ledger(n_envs=1):
    ledger = Ledger(["cost"], 100)
    ledger.start(SimpleNamespace(unwrapped=None, num_envs=n_envs), resets=True, restarts_logs=True)
    return ledger


class Learner:
    """Its one weight is its mean return and its mean cost. Its critics promise twice the change that they deliver.

    :param course: maps the share of training that is done to the weight
    """

    def __init__(self, course, seed=0, delivered=0.5):
        self.weight = th.nn.Parameter(th.zeros((), dtype=th.float64))
        self.course, self.rng, self.delivered = course, np.random.default_rng(seed), delivered

    def _policy_weights(self):
        return [self.weight]

    def _state_values(self, raw_obs):
        return raw_obs[:, 0]

    def _shift_costs(self, changes, length):
        self.weight.data.add_(changes[0] * self.delivered).clamp_(min=0.1)
        return bool(self.delivered)

    def episode(self, weight, start, deterministic):
        """Its return and its cost."""
        return weight, float(self.rng.poisson(weight))

    def learn(self, n_episodes=300, share=0.15, baseline=None, **options):
        ledger = new_ledger()
        self.trials = trials = Trials(self, ledger, n_episodes, share, lambda: np.array([LIMIT]), **options)
        if baseline is not None:
            trials.start_with(Candidate([th.tensor(baseline)]))
        for done, start in enumerate(self.rng.normal(size=(n_episodes, 1, 1))):
            if trials.acting is None:
                self.weight.data.fill_(self.course(done / n_episodes))
            deterministic = trials.acting is not None and trials.before_step(start.copy)[0]
            reward, cost = self.episode(self.weight.item(), start.item(), deterministic)
            ledger.observe([{"cost": cost}], np.array([True]), np.array([reward]))
            trials.advance()
        trials.finish()
        return self.weight.item()


@pytest.mark.parametrize("cost", [2.0, 4.0, 5.5, 8.0])
def test_the_kept_policy_is_within_its_limit_and_does_not_waste_it(cost):
    kept = np.array([Learner(lambda _: cost, seed).learn() for seed in range(30)])
    assert (kept <= LIMIT).mean() >= 0.9
    assert kept.mean() > (2.8 if cost < 3 else 3.3)


@pytest.mark.parametrize("last", [0.0, 15.0], ids=["idle", "far_over"])
def test_training_that_swings_between_idling_and_excess_ends_between_them_without_the_critics_help(last):
    def course(progress):
        return last if progress > 0.5 else 15.0 - last

    kept = np.array([Learner(course, seed, delivered=0).learn(600) for seed in range(10)])
    assert (kept > 2).all() and (kept <= LIMIT).mean() >= 0.9


@pytest.mark.parametrize(
    ("course", "expected"),
    [
        (lambda progress: 3.0 + (-1) ** round(progress * 400), 3.0),
        (lambda progress: 4.0 if progress >= 0.85 else 1.0, 4.0),
        (lambda progress: 20.0 if progress >= 0.95 else 3.0, 3.0),
    ],
    ids=["wandering", "still_learning", "late_excess"],
)
def test_the_average_leaves_out_the_stretches_that_were_clearly_worse(course, expected):
    learner = Learner(course)
    learner.learn(400, share=0)
    assert learner.trials.final_average().weights[0] == pytest.approx(expected)


def test_an_average_that_breaks_the_limit_which_its_parts_kept_is_not_returned():
    class Ridge(Learner):
        def episode(self, weight, start, deterministic):
            return 1.0, float(self.rng.poisson(4 if abs(weight) > 0.9 else 9))

    for seed in range(5):
        assert abs(Ridge(lambda progress: (-1) ** int(progress * 20), seed, delivered=0).learn(2000, 0.1)) == 1


def test_a_deterministic_policy_that_costs_more_than_the_sampled_one_is_brought_within_the_limit_too():
    class Faster(Learner):
        def episode(self, weight, start, deterministic):
            return weight, weight * (1.5 if deterministic else 1) + 0.1 * start

    assert Faster(lambda _: 4.5).learn() == pytest.approx(4.7, abs=0.3)
    assert 2.5 < Faster(lambda _: 4.5).learn(pattern=(False, True)) < LIMIT / 1.5


@pytest.mark.parametrize(("baseline", "learnt", "kept"), [(2.0, 2.2, 2.2), (2.2, 2.0, 2.2), (9.0, 2.0, 2.0)])
def test_the_baseline_stays_unless_it_is_beaten_or_over_a_limit_however_much_the_starts_differ(baseline, learnt, kept):
    class Weather(Learner):
        def episode(self, weight, start, deterministic):
            return weight + 10 * start + 0.1 * self.rng.normal(), weight

    for seed in range(5):
        assert Weather(lambda _: learnt, seed, delivered=0).learn(baseline=baseline) == pytest.approx(kept)


def ledger_of(lengths):
    """Every step costs 1. `lengths` has a row of episodes for each env."""
    ledger, ends = new_ledger(len(lengths)), np.cumsum(lengths, axis=1)
    for time in range(1, ends[:, -1].min() + 1):
        ledger.observe([{"cost": 1.0}] * len(lengths), (ends == time).any(axis=1))
    return ledger


def test_short_episodes_do_not_count_more_often_for_ending_first():
    ledger = ledger_of(np.random.default_rng(0).choice([2, 30], (60, 30)))
    assert np.mean([each.length for each in ledger.episodes if each.start >= ledger.time - 40]) < 11
    assert np.mean([each.length for each in ledger.since(ledger.time - 80)]) == pytest.approx(16, abs=2.5)


@pytest.mark.parametrize("earlier", [4, 8])
def test_lengths_are_pooled_only_if_the_policy_has_had_no_effect_on_them(earlier):
    rng = np.random.default_rng(0)
    ledger = ledger_of([[*rng.geometric(1 / earlier, 500), *rng.geometric(1 / 4, 500)]])
    own = list(ledger.episodes)[-50:]
    figures = measure(own, ledger)
    if earlier == 4:
        assert figures.means[1] == pytest.approx(4, abs=0.25) and figures.errors()[1] < 0.15
    else:
        assert figures.means[1] == np.mean([each.length for each in own]) and figures.errors()[1] > 0.3


@pytest.mark.parametrize("aim", [0.025, 5.0])
def test_the_multiplier_settles_rare_and_frequent_costs_at_their_aim(aim):
    rng, multipliers, paid = np.random.default_rng(0), Multipliers(1), []
    for _ in range(4000):
        paid.append(rng.poisson(2 * aim / multipliers.values[0]))
        multipliers.update(np.array([paid[-1] - aim]), np.array([aim]), np.ones(1), 100, 100.0, np.inf)
    assert np.mean(paid[400:]) == pytest.approx(aim, rel=0.2)


def test_haste_winds_the_multiplier_up_as_fast_as_that_many_updates():
    hasty, usual = Multipliers(1), Multipliers(1)
    estimate = np.array([1.0]), np.array([5.0]), np.ones(1), 100, 100.0, np.inf
    hasty.update(*estimate, haste=3)
    for _ in range(3):
        usual.update(*estimate)
    assert hasty.values == pytest.approx(usual.values) and usual.values[0] > Multipliers(1).values[0]
