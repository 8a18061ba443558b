"""A constant in the reward does not hide what the actions earn."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from hypothesis import given
from hypothesis import strategies as st

from sb3_trust.sac import SAC
from sb3_trust.sac.units import constant_value
from tests.sac.toys import QUICK, Peak


class EndlessPeak(Peak):
    def step(self, action):
        obs, reward, is_last, _, info = super().step(action)
        return obs, reward, False, is_last, info


@given(st.floats(4, 1000), st.sampled_from([-1, 1]), st.floats(0.1, 0.99))
def test_all_but_three_spreads_of_a_constant_are_taken_out(size, sign, gamma):
    rewards, discounts = sign * size + th.tensor([-1.0, 1.0]).double(), th.full((2,), gamma, dtype=th.float64)
    assert constant_value(rewards, discounts) == pytest.approx(sign * (size - 3) / (1 - gamma))


@pytest.mark.parametrize(
    ("rewards", "discounts"),
    [
        ([1, 3], [0.9, 0.9]),
        ([-1, -1], [0.9, 0.9]),
        ([0, 0], [0.9, 0.9]),
        ([99, 101] * 5, [0.9] * 9 + [0]),
        ([9, 8], [1, 1]),
    ],
    ids=["small", "nothing else", "no reward", "pays for survival", "no discount"],
)
def test_other_constants_stay(rewards, discounts):
    assert constant_value(th.tensor(rewards), th.tensor(discounts)) == 0


def test_the_peak_is_found_under_a_large_constant():
    env = gym.wrappers.TransformReward(EndlessPeak(), lambda reward: reward + 20_000)
    model = SAC("MlpPolicy", env, gamma=0.9, **QUICK).learn(2000)
    np.testing.assert_allclose(model.predict(np.float32([2]), deterministic=True)[0], [3, 8], atol=1)
