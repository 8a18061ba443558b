import numpy as np
import pytest
import torch as th
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import rel_entr, softmax
from scipy.stats import entropy

from sb3_trust.ops.soft_losses import actor_loss, critic_loss, distillation_loss, optimism_gradient
from sb3_trust.ops.soft_values import kl_divergence, log_policy, mean_entropy, policy_value, smoothed, soft_value

seeds, temperatures = st.integers(0, 10**6), st.floats(0.05, 20)


def draw(seed):
    """Two (6, 4) arrays, and a mask."""
    rng = np.random.default_rng(seed)
    mask = rng.random((6, 4)) < 0.6
    mask[np.arange(6), rng.integers(4, size=6)] = True
    return *rng.normal(size=(2, 6, 4)), mask


def assert_matches_autograd(loss, function, point):
    point = th.tensor(point, requires_grad=True)
    value = function(point)
    value.backward()
    assert loss.value == pytest.approx(value.item())
    np.testing.assert_allclose(loss.gradient, point.grad, atol=1e-10)


def valid_log_probs(logits, mask):
    """Each state's log-probabilities, with the invalid actions cut out rather than masked."""
    return [row[th.tensor(valid)].log_softmax(0) for row, valid in zip(logits, mask, strict=True)]


@given(seeds, temperatures)
def test_the_soft_value_is_that_of_the_softmax_policy_and_no_policy_has_more(seed, temperature):
    q, other, mask = draw(seed)
    probs = softmax(np.where(mask, q / temperature, -np.inf), axis=1)
    best = soft_value(q, temperature, mask)
    np.testing.assert_allclose(best, (probs * q).sum(1) + temperature * entropy(probs, axis=1), atol=1e-9)
    np.testing.assert_allclose(policy_value(q, log_policy(q / temperature, mask), temperature, mask), best, atol=1e-9)
    assert (policy_value(q, log_policy(other, mask), temperature, mask) <= best + 1e-9).all()


@given(seeds)
def test_entropy_and_kl_count_only_valid_actions(seed):
    first, second, mask = draw(seed)
    p, q = (softmax(np.where(mask, logits, -np.inf), axis=1) for logits in (first, second))
    assert mean_entropy(log_policy(first, mask), mask) == pytest.approx(entropy(p, axis=1).mean())
    kl = kl_divergence(log_policy(first, mask), log_policy(second, mask), mask)
    np.testing.assert_allclose(kl, rel_entr(p, q).sum(1), atol=1e-12)


@pytest.mark.filterwarnings("error")
def test_large_values_at_a_low_temperature_do_not_overflow():
    q = np.float32([[1e4, -1e4, 2e4]])
    assert soft_value(q, 1e-6, np.array([[True, True, False]])) == pytest.approx([1e4])
    assert mean_entropy(log_policy(q / 1e-6)) == 0


@given(seeds)
def test_each_critic_is_compared_with_the_target_of_its_own_row_and_action(seed):
    rng = np.random.default_rng(seed)
    q, actions, targets = rng.normal(size=(2, 6, 4)), rng.integers(4, size=6), rng.normal(size=6)
    keep = np.arange(6) != 2

    def by_loops(q):
        return sum((critic[row, actions[row]] - targets[row]) ** 2 for critic in q for row in np.flatnonzero(keep)) / 12

    assert_matches_autograd(critic_loss(q, actions, targets, keep), by_loops, q)


@given(seeds, temperatures)
def test_the_actors_gradient_is_that_of_its_loss(seed, temperature):
    logits, q, mask = draw(seed)

    def by_loops(logits):
        rows = zip(valid_log_probs(logits, mask), q, mask, strict=True)
        return sum(log.exp() @ (temperature * log - th.tensor(values[valid])) for log, values, valid in rows) / 6

    assert_matches_autograd(actor_loss(log_policy(logits, mask), q, temperature, mask), by_loops, logits)


@given(seeds)
def test_the_distillation_gradient_is_that_of_its_loss(seed):
    logits, other, mask = draw(seed)
    teacher, weights = np.exp(log_policy(other, mask)), np.linspace(0.1, 1, 6)

    def by_loops(logits):
        rows = zip(valid_log_probs(logits, mask), teacher, mask, weights, strict=True)
        return -sum(log @ th.tensor(weight * probs[valid]) for log, probs, valid, weight in rows)

    loss = distillation_loss(log_policy(logits, mask), teacher, weights[:, None], mask)
    assert_matches_autograd(loss, by_loops, logits)


def test_optimism_lifts_the_valid_actions_below_the_best_valid_one():
    q, mask = np.array([[[1.0, 4.0, 9.0], [2.0, 2.0, -1.0]]]), np.array([[True, True, False], [True, True, True]])
    np.testing.assert_allclose(optimism_gradient(q, mask), [[[-3 / 4, 0, 0], [0, 0, -3 / 6]]])


def test_smoothing_spreads_its_share_over_the_valid_actions():
    np.testing.assert_allclose(smoothed(np.array([1.0, 0, 0]), 0.2, np.array([True, True, False])), [0.9, 0.1, 0])
