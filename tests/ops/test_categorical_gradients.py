import numpy as np
import pytest
import torch as th
from hypothesis import given
from hypothesis import strategies as st

from sb3_trust.ops import categorical_gradients as categorical


def expected_gradient(logits, behaviour_logits, q, critic_q, c):
    """The mean gradient at the logits over the behaviour's actions, when returns are `q` and the critic `critic_q`."""
    n = len(logits)
    log_probs, behaviour = (categorical.log_softmax(np.tile(x, (n, 1))) for x in (logits, behaviour_logits))
    probs = np.exp(log_probs)
    value = probs[0] @ critic_q
    at_probs = categorical.policy_gradient(log_probs, behaviour, np.arange(n), q - value, critic_q - value, c)
    return np.exp(behaviour[0]) @ categorical.through_softmax(at_probs, probs)


def true_gradient(logits, q):
    return th.func.grad(lambda x: x.softmax(0) @ th.tensor(q))(th.tensor(logits)).numpy()


@pytest.mark.parametrize("c", [0.5, 1, 10])
@given(seed=st.integers(0, 10**6))
def test_policy_gradient_is_unbiased(c, seed):
    logits, behaviour_logits, q = 3 * np.random.default_rng(seed).normal(size=(3, 5))
    np.testing.assert_allclose(
        expected_gradient(logits, behaviour_logits, q, q, c), true_gradient(logits, q), atol=1e-9
    )


def test_critic_matters_only_where_a_weight_is_truncated():
    logits, behaviour_logits, q, wrong = np.zeros(2), np.log([0.9, 0.1]), np.array([0.0, 1.0]), np.array([1.0, 0.0])
    np.testing.assert_allclose(expected_gradient(logits, behaviour_logits, q, wrong, 10), [-0.25, 0.25])
    # With c = 1, four fifths of the second action's weight goes to the critic, which has the advantage's sign wrong.
    np.testing.assert_allclose(expected_gradient(logits, behaviour_logits, q, wrong, 1), [-0.05, 0.05])


@pytest.mark.parametrize("gap", [np.log(1e30), 1e4])
def test_vanishing_probabilities_give_finite_gradients(gap):
    extremes = categorical.log_softmax(np.array([[0, gap], [gap, 0]], np.float32))
    log_probs, behaviour, actions = extremes[[0, 0, 1, 1]], extremes[[0, 1, 0, 1]], np.zeros(4, int)
    with np.errstate(all="raise"):
        gradient = categorical.policy_gradient(log_probs, behaviour, actions, np.ones(4), np.ones((4, 2)), 10)
        squared_kl_gradient = categorical.kl_gradient(behaviour, log_probs) ** 2
    assert np.isfinite([gradient, squared_kl_gradient, categorical.entropy_gradient(log_probs)]).all()
