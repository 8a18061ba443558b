"""The end of training, and the multipliers, on a stand-in for the learner whose true costs are known."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch as th

from sb3_trust.constraints.multipliers import Multipliers
from sb3_trust.sac.episodes import EpisodeLog
from sb3_trust.sac.trials import Trials


class Learner:
    """Its one weight is its mean cost and its mean return. Its critics promise twice the change that they deliver."""

    trial_share, n_envs, _cost_keys, _was_reset, _actor_waits = 0.15, 1, ("cost",), True, False
    logger = SimpleNamespace(record=lambda *_: None)

    def __init__(self, cost):
        self.weight = th.nn.Parameter(th.tensor(cost, dtype=th.float64))
        self.actor = th.nn.ParameterList([self.weight])
        self.num_timesteps = self._n_updates = 0

    def _limits(self):
        return np.array([5.0])

    def _shift_costs(self, changes, length):
        self.weight.data += changes[0] / 2
        self.weight.data.clamp_(min=0.1)

    def learn(self, rng, n_episodes=300):
        trials = Trials(self, n_episodes, has_incumbent=False)
        for self.num_timesteps in range(1, n_episodes + 1):
            cost = self.weight.item()
            trials.episodes.add(None, np.array([cost]), [[float(rng.poisson(cost))]], [True])
            self._n_updates += not trials.holds_policy()
        trials.finish()
        return self.weight.item()


@pytest.mark.parametrize("cost", [2.0, 4.0, 5.5, 8.0])
def test_the_kept_policy_is_within_its_limit_and_does_not_waste_it(cost):
    rng = np.random.default_rng(0)
    kept = np.array([Learner(cost).learn(rng) for _ in range(30)])
    assert (kept <= 5).mean() >= 0.9
    assert kept.mean() > (2.3 if cost < 3 else 3.3)


@pytest.mark.parametrize(
    ("earlier", "last", "warns"),
    [(4.0, 0.0, True), (0.0, 0.0, False), (4.0, 3.5, False), (20.0, 0.0, False)],
    ids=["idle", "nothing-better-seen", "uses-its-limit", "better-only-over-the-limit"],
)
def test_an_idle_policy_is_reported_if_training_did_better_within_the_limit(earlier, last, warns, recwarn):
    learner = Learner(earlier)
    learner._shift_costs = lambda changes, length: None
    trials = Trials(learner, 300, has_incumbent=False)
    for learner.num_timesteps in range(1, 301):
        if learner.num_timesteps == 200:
            learner.weight.data.fill_(last)
        trials.episodes.add(None, np.array([learner.weight.item()]), [[learner.weight.item()]], [True])
        learner._n_updates += not trials.holds_policy()
    assert trials.finish().means[0] == last
    assert any("more cautious than its limits ask" in str(each.message) for each in recwarn) == warns


def log_of(lengths, n_envs=1):
    """Every step costs 1. `lengths` has a row of episodes for each env."""
    log, ends = EpisodeLog(n_envs, True, 1), np.cumsum(lengths, axis=1)
    for time in range(1, ends[:, -1].min() + 1):
        log.add(None, np.zeros(n_envs), [[1.0]] * n_envs, (ends == time).any(axis=1))
    return log


def test_short_episodes_do_not_count_more_often_for_ending_first():
    log = log_of(np.random.default_rng(0).choice([2, 30], (60, 30)), 60)
    assert np.mean([each.length for each in log.finished if each.start >= log.time - 40]) < 11
    assert np.mean([each.length for each in log.since(log.time - 80)]) == pytest.approx(16, abs=2.5)


@pytest.mark.parametrize("earlier", [4, 8])
def test_lengths_are_pooled_only_if_the_policy_has_had_no_effect_on_them(earlier):
    rng = np.random.default_rng(0)
    log = log_of([[*rng.geometric(1 / earlier, 500), *rng.geometric(1 / 4, 500)]])
    own = list(log.finished)[-50:]
    estimate = log.estimate(own)
    if earlier == 4:
        assert estimate.means[1] == pytest.approx(4, abs=0.25) and estimate.errors()[1] < 0.15
    else:
        assert estimate.means[1] == np.mean([each.length for each in own]) and estimate.errors()[1] > 0.3


@pytest.mark.parametrize("aim", [0.025, 5.0])
def test_the_multiplier_settles_rare_and_frequent_costs_at_their_aim(aim):
    rng, multipliers, paid = np.random.default_rng(0), Multipliers(1), []
    for _ in range(4000):
        paid.append(rng.poisson(2 * aim / multipliers.values[0]))
        multipliers.update(np.array([paid[-1]], float), np.array([aim]), 100, 100.0, np.ones(1))
    assert np.mean(paid[400:]) == pytest.approx(aim, rel=0.2)
