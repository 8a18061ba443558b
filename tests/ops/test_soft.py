import numpy as np
import pytest
import torch as th
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import rel_entr, softmax
from scipy.stats import entropy

from sb3_trust.ops.soft_losses import critic_loss, distillation_loss, optimism_loss
from sb3_trust.ops.soft_values import kl_divergence, log_policy, mean_entropy, policy_value, smoothed, soft_value

seeds, temperatures = st.integers(0, 10**6), st.floats(0.05, 20)


def draw(seed):
    """Two (6, 4) tensors, and a mask."""
    rng = np.random.default_rng(seed)
    mask = rng.random((6, 4)) < 0.6
    mask[np.arange(6), rng.integers(4, size=6)] = True
    return *th.tensor(rng.normal(size=(2, 6, 4))), th.tensor(mask)


def assert_same_value_and_gradient(first, second, point):
    point = point.clone().requires_grad_()
    values = first(point), second(point)
    th.testing.assert_close(*values)
    th.testing.assert_close(*(th.autograd.grad(value, point) for value in values))


def valid_log_probs(logits, mask):
    """Each state's log-probabilities, with the invalid actions cut out rather than masked."""
    return [row[valid].log_softmax(0) for row, valid in zip(logits, mask, strict=True)]


@given(seeds, temperatures)
def test_the_soft_value_is_that_of_the_softmax_policy_and_no_policy_has_more(seed, temperature):
    q, other, mask = draw(seed)
    probs = softmax(np.where(mask, q / temperature, -np.inf), axis=1)
    best = soft_value(q, temperature, mask)
    np.testing.assert_allclose(best, (probs * q.numpy()).sum(1) + temperature * entropy(probs, axis=1), atol=1e-9)
    np.testing.assert_allclose(policy_value(q, log_policy(q / temperature, mask), temperature, mask), best, atol=1e-9)
    assert (policy_value(q, log_policy(other, mask), temperature, mask) <= best + 1e-9).all()


@given(seeds)
def test_entropy_and_kl_count_only_valid_actions(seed):
    first, second, mask = draw(seed)
    p, q = (softmax(np.where(mask, logits, -np.inf), axis=1) for logits in (first, second))
    assert mean_entropy(log_policy(first, mask), mask) == pytest.approx(entropy(p, axis=1).mean())
    kl = kl_divergence(log_policy(first, mask), log_policy(second, mask), mask)
    np.testing.assert_allclose(kl, rel_entr(p, q).sum(1), atol=1e-12)


def test_large_values_at_a_low_temperature_do_not_overflow():
    q = th.tensor([[1e4, -1e4, 2e4]])
    assert soft_value(q, 1e-6, th.tensor([[True, True, False]])).item() == pytest.approx(1e4)
    assert mean_entropy(log_policy(q / 1e-6)) == 0


@given(seeds)
def test_each_critic_is_compared_with_the_target_of_its_own_row_and_action(seed):
    rng = np.random.default_rng(seed)
    q, actions, targets = map(th.tensor, (rng.normal(size=(2, 6, 4)), rng.integers(4, size=6), rng.normal(size=6)))
    keep = th.arange(6) != 2

    def by_loops(q):
        return sum((critic[row, actions[row]] - targets[row]) ** 2 for critic in q for row in np.flatnonzero(keep)) / 12

    assert_same_value_and_gradient(lambda q: critic_loss(q, actions, targets, keep), by_loops, q)


@given(seeds, temperatures)
def test_masked_actions_give_the_actor_no_gradient(seed, temperature):
    logits, q, mask = draw(seed)

    def by_loops(logits):
        rows = zip(valid_log_probs(logits, mask), q, mask, strict=True)
        return sum(log.exp() @ (values[valid] - temperature * log) for log, values, valid in rows)

    assert_same_value_and_gradient(
        lambda logits: policy_value(q, log_policy(logits, mask), temperature, mask).sum(), by_loops, logits
    )


@given(seeds)
def test_masked_actions_give_the_distilled_policy_no_gradient(seed):
    logits, other, mask = draw(seed)
    teacher, weights = log_policy(other, mask).exp(), th.linspace(0.1, 1, 6, dtype=th.float64)

    def by_loops(logits):
        rows = zip(valid_log_probs(logits, mask), teacher, mask, weights, strict=True)
        return -sum(log @ (weight * probs[valid]) for log, probs, valid, weight in rows)

    assert_same_value_and_gradient(
        lambda logits: distillation_loss(log_policy(logits, mask), teacher, weights, mask), by_loops, logits
    )


@pytest.mark.parametrize(
    ("mask", "gradient"),
    [
        (None, [[-8 / 6, -5 / 6, 13 / 6], [1.5 / 6, 1.5 / 6, -3 / 6]]),
        (th.tensor([[True, True, False], [True, True, True]]), [[-3 / 4, 3 / 4, 0], [1.5 / 6, 1.5 / 6, -3 / 6]]),
    ],
)
def test_optimism_narrows_the_gaps_between_valid_actions_without_raising_their_mean(mask, gradient):
    q = th.tensor([[[1.0, 4.0, 9.0], [2.0, 2.0, -1.0]]] * 2, requires_grad=True)
    optimism_loss(q, mask).backward()
    th.testing.assert_close(q.grad, th.tensor([gradient] * 2))


def test_optimism_that_holds_the_best_value_only_raises_values():
    q = th.tensor([[[1.0, 4.0, 9.0], [2.0, 2.0, -1.0]]], requires_grad=True)
    optimism_loss(q, holds_best=True).backward()
    th.testing.assert_close(q.grad, th.tensor([[[-8 / 6, -5 / 6, 0], [0, 0, -3 / 6]]]))


def test_smoothing_spreads_its_share_over_the_valid_actions():
    np.testing.assert_allclose(smoothed(th.tensor([1.0, 0, 0]), 0.2, th.tensor([1, 1, 0]) > 0), [0.9, 0.1, 0], 1e-6)
