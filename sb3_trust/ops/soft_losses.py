"""The losses of soft Q-learning, each with its gradient with respect to the network's outputs.

The gradients are short closed forms. With them a small network needs no autograd graph, which would cost more than
the network itself.
"""

from typing import NamedTuple

import numpy as np

from sb3_trust.ops.soft_values import valid_only


class Loss(NamedTuple):
    value: float
    gradient: np.ndarray


def critic_loss(q: np.ndarray, actions: np.ndarray, targets: np.ndarray, keep: np.ndarray | None = None) -> Loss:
    """Half the mean squared error of the actions taken, summed over the critics.

    :param q: (n_critics, batch, n_actions)
    :param actions: (batch,), or (n_critics, batch) where each critic has a batch of its own
    :param targets: shaped as ``actions``
    :param keep: shaped as ``actions``; a false entry gives no error, whatever its target
    """
    n_critics, batch_size, n_actions = q.shape
    taken = np.arange(0, q.size, n_actions).reshape(n_critics, batch_size) + actions
    errors = valid_only(q.take(taken) - targets, keep)
    slopes = errors / batch_size
    gradient = np.zeros(q.shape, q.dtype)
    gradient.put(taken, slopes)
    return Loss(float(np.vdot(errors, slopes)) / 2, gradient)


def optimism_gradient(q: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
    """Gradient of half the mean squared gap between each valid action's value and the best one's, held constant.

    :param q: (n_critics, batch, n_actions)
    :param mask: broadcasts to ``q``
    """
    best = (q if mask is None else np.where(mask, q, -np.inf)).max(-1, keepdims=True)
    n_valid = q.shape[-1] if mask is None else mask.sum(-1, keepdims=True, dtype=q.dtype)
    return valid_only(q - best, mask) / (q.shape[1] * n_valid)


def actor_loss(log_probs: np.ndarray, q: np.ndarray, temperature: float, mask: np.ndarray | None = None) -> Loss:
    """The batch's mean of Σ_a π(a) (T log π(a) − q(a)), and its gradient with respect to π's logits.

    :param log_probs: (batch, n_actions)
    :param q: (batch, n_actions)
    """
    probs = np.exp(log_probs)
    costs = valid_only(temperature * log_probs - q, mask)
    expected = (probs * costs).sum(-1, keepdims=True)
    return Loss(float(expected.sum()) / len(q), probs * (costs - expected) / len(q))


def distillation_loss(
    log_probs: np.ndarray, teacher: np.ndarray, weights: np.ndarray, mask: np.ndarray | None = None
) -> Loss:
    """The weighted sum of −Σ_a teacher(a) log π(a), and its gradient with respect to π's logits.

    :param log_probs: (..., n_actions)
    :param teacher: (..., n_actions), probabilities
    :param weights: (..., 1)
    """
    value = -float(np.vdot(weights * teacher, valid_only(log_probs, mask)))
    return Loss(value, weights * (np.exp(log_probs) - teacher))
