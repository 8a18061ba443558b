import numpy as np
import pytest
import torch as th
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import quad

from sb3_trust.ops.clipped_gaussian import clipped_log_prob, clipped_log_prob_and_gradients


@given(st.floats(-2, 2), st.floats(-1.5, 1))
def test_the_density_and_the_masses_on_the_bounds_add_up_to_one(mean, log_std):
    def probability(action, side=0.0):
        arrays = (np.array([[value]]) for value in (mean, log_std, action, side))
        return np.exp(clipped_log_prob_and_gradients(*arrays)[0][0])

    assert quad(probability, -1, 1)[0] + probability(-1.0, -1.0) + probability(1.0, 1.0) == pytest.approx(1)


@given(st.floats(-30, 30), st.floats(-5, 1))
def test_the_hand_gradients_are_autograds_far_into_the_tails(mean, log_std):
    actions, side = np.float32([[-1, 0.3, 1]]), np.float32([[-1, 0, 1]])
    means, log_stds = np.full((1, 3), mean, np.float32), np.full(3, log_std, np.float32)
    inputs = [th.tensor(array, requires_grad=True) for array in (means, log_stds)]
    expected = clipped_log_prob(inputs[0], inputs[1].exp(), th.tensor(actions), th.tensor(side))
    expected.backward()
    results = clipped_log_prob_and_gradients(means, log_stds, actions, side)
    for actual, wanted in zip(results, (expected.detach(), inputs[0].grad, inputs[1].grad[None]), strict=True):
        assert np.isfinite(actual).all()
        np.testing.assert_allclose(actual, wanted, rtol=1e-3, atol=1e-5)
