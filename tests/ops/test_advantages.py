import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sb3_trust.ops.advantages import error_persistence, errors_of, generalized_advantages


@given(st.integers(0, 10_000), st.integers(1, 40), st.floats(0, 1), st.floats(0, 1))
def test_advantages_are_the_discounted_sums_of_errors_within_an_episode(seed, n_steps, gamma, gae_lambda):
    rng = np.random.default_rng(seed)
    rewards, values, dones = rng.normal(size=n_steps), rng.normal(size=n_steps + 1), rng.random(n_steps) < 0.2
    expected = np.zeros(n_steps)
    for start in range(n_steps):
        for t in range(start, n_steps):
            error = rewards[t] + (0 if dones[t] else gamma * values[t + 1]) - values[t]
            expected[start] += (gamma * gae_lambda) ** (t - start) * error
            if dones[t]:
                break
    assert np.allclose(generalized_advantages(rewards, values, dones, gamma, gae_lambda), expected, atol=1e-5)
    errors = rewards + gamma * ~dones * values[1:] - values[:-1]
    assert np.allclose(errors_of(expected, dones, gamma * gae_lambda), errors)


@pytest.mark.parametrize("echo", [0.0, 0.5, -0.5])
def test_the_persistence_of_errors_with_an_echo_is_that_of_a_moving_average(echo):
    noise = np.random.default_rng(0).normal(size=(50_001, 1, 1))
    persistence = error_persistence(7 + noise[1:] + echo * noise[:-1], np.zeros((50_000, 1, 1), bool), decay=0.9)
    assert persistence == pytest.approx(1 + 2 * 0.9 * echo / (1 + echo**2), rel=0.05)
