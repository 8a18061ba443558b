"""A run that ends badly says so, once, and a good one says nothing."""

import gymnasium as gym
import numpy as np
import pytest

from sb3_trust import SAC, TRPO, ACERTrust, DiscreteSAC
from sb3_trust.core.outcome import diagnose
from tests.contract.toys import ToyEnv

TIMES = np.linspace(0, 1, 400)


def run_of(returns, excesses=None, seed=0):
    noisy = returns + np.random.default_rng(seed).normal(0, 5, len(TIMES))
    return np.column_stack([np.full(len(TIMES), 100), noisy, *([] if excesses is None else [excesses])])


@pytest.mark.parametrize(
    ("returns", "words"),
    [
        (100 * TIMES, "still rising"),
        (-30 * TIMES, "that it began with"),
        (np.where(TIMES < 0.8, 100 * np.minimum(4 * TIMES, 1), 30), "that it had reached"),
    ],
)
def test_a_return_that_is_rising_or_has_fallen_is_named(returns, words):
    assert words in diagnose(run_of(returns))


@pytest.mark.parametrize("returns", [0 * TIMES, 100 * np.tanh(3 * TIMES), 1000 + 10 * TIMES])
def test_a_return_that_has_levelled_off_is_rarely_taken_for_a_poor_one(returns):
    assert sum(diagnose(run_of(returns, seed=seed)) is not None for seed in range(100)) <= 3


@pytest.mark.parametrize(("lucky", "is_stuck"), [([], True), ([100, 200], True), ([100, 370, 390], False)])
def test_a_run_that_never_found_the_reward_says_so(lucky, is_stuck):
    episodes = np.tile([500.0, -500.0], (400, 1))
    episodes[lucky, 1] = -400
    assert ("has not found the reward" in str(diagnose(episodes))) == is_stuck


def test_a_run_that_ends_with_the_best_return_in_every_episode_says_nothing():
    assert diagnose(np.column_stack([np.full(400, 100), np.minimum(2000 * TIMES, 500)])) is None


def test_a_return_that_was_earned_over_a_limit_is_no_loss():
    assert diagnose(run_of(np.where(TIMES < 0.25, 100, 50), excesses=np.where(TIMES < 0.25, 1, -1))) is None


def test_the_final_policys_own_episodes_count_in_place_of_the_last_ones():
    assert "return of 1 " in diagnose(run_of(100 * np.tanh(9 * TIMES)), np.array([0.0, 1, 2]))


@pytest.mark.parametrize(
    ("algorithm", "action", "settings"),
    [
        (TRPO, "box", {"n_steps": 128}),
        (SAC, "box", {"learning_starts": 1000, "buffer_size": 9}),
        (DiscreteSAC, "discrete", {"learning_starts": 1000, "buffer_size": 9}),
        (ACERTrust, "discrete", {"replay_ratio": 0, "n_steps": 128}),
    ],
)
def test_each_family_says_so_once(algorithm, action, settings, monkeypatch, recwarn):
    monkeypatch.setattr("sb3_trust.core.outcome._FEWEST_STEPS", 100)
    env = ToyEnv(action=action, tamper=lambda env, step: step.update(reward=-float(env.total_steps)))
    algorithm("MlpPolicy", gym.Wrapper(env), seed=0, **settings).learn(256).learn(128, reset_num_timesteps=False)
    assert sum("that it began with" in str(each.message) for each in recwarn) == 1
