import warnings

import gymnasium as gym
import pytest

from sb3_trust import AIRL, ASAF, ASQF, CPO, DAC, GAIL, SQIL
from sb3_trust.demos import record_demonstrations
from sb3_trust.imitation import outcome
from tests.adversarial.toys import small


class Timer(gym.Env):
    """Every episode has the same length, so a policy cannot make up for demonstrations of another."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, length, terminates=True):
        self.length, self.terminates = length, terminates

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return 0, {}

    def step(self, action):
        self.age += 1
        ends = self.age == self.length
        return 0, 0.0, ends and self.terminates, ends and not self.terminates, {"cost": 0.0}


def verdicts(algorithm, shown, own, steps=384, **kwargs):
    demonstrations = record_demonstrations(lambda obs: 0, shown, 2)
    if algorithm in (ASAF, ASQF):
        model = algorithm("MlpPolicy", own, demonstrations, n_steps=128, n_epochs=1, seed=0)
    else:
        model = small(algorithm, own, demonstrations, **kwargs)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.learn(steps)
    return [str(each.message) for each in caught if "not learnt to imitate" in str(each.message)]


@pytest.fixture(autouse=True)
def short_runs_count(monkeypatch):
    monkeypatch.setattr(outcome, "FEWEST_STEPS", 300)


@pytest.mark.parametrize("algorithm", [ASAF, ASQF, GAIL, AIRL, DAC, SQIL])
def test_a_policy_that_ends_far_sooner_than_the_expert_is_reported_once(algorithm):
    (message,) = verdicts(algorithm, Timer(40, terminates=False), Timer(8))
    assert "about 8 steps" in message and "demonstrated ones 40." in message


def test_so_is_one_that_never_reaches_the_experts_goal():
    assert len(verdicts(ASAF, Timer(3), Timer(12, terminates=False))) == 1


@pytest.mark.parametrize(
    ("shown", "own", "steps"),
    [
        pytest.param(Timer(16), Timer(8), 384, id="somewhat shorter"),
        pytest.param(Timer(4), Timer(8), 384, id="somewhat longer"),
        pytest.param(Timer(2, terminates=False), Timer(12), 384, id="the recordings were cut off"),
        pytest.param(Timer(40), Timer(4), 256, id="a short run"),
        pytest.param(Timer(400), Timer(40), 384, id="too few late episodes"),
    ],
)
def test_nothing_is_said_without_clear_evidence(shown, own, steps):
    assert not verdicts(ASAF, shown, own, steps)


def test_a_learner_under_a_cost_limit_may_depart_from_the_expert():
    assert not verdicts(GAIL, Timer(40), Timer(8), learner=CPO)


def test_only_the_last_quarter_of_a_run_is_judged():
    assert outcome.latest_lengths([5] * 60 + [40, 60], 400).tolist() == [60, 40]
