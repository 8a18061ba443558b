"""Gradients with respect to the probabilities of a categorical policy.

Distributions are passed as float64 log-probabilities of shape (n_samples, n_actions), from `log_softmax`.
"""

import numpy as np

# The smallest probability is about 1e-130, so that even the square of a ratio of two is finite in float64.
MIN_LOG_PROB = -300.0


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Log-probabilities in float64, no lower than `MIN_LOG_PROB`."""
    shifted = np.maximum(logits - logits.max(-1, keepdims=True), MIN_LOG_PROB, dtype=np.float64)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def policy_gradient(
    log_probs: np.ndarray,
    behaviour_log_probs: np.ndarray,
    actions: np.ndarray,
    return_advantages: np.ndarray,
    advantages: np.ndarray,
    c: float,
) -> np.ndarray:
    """Truncated importance sampling with bias correction: with every weight constant, the gradient of

        min(c, ρ(a)) (Qret − V) log π(a) + Σ_b max(0, π(b) − c μ(b)) (Q(b) − V) log π(b)

    :param actions: (n_samples,), the action a that the behaviour policy μ took
    :param return_advantages: (n_samples,), Qret − V
    :param advantages: (n_samples, n_actions), Q − V
    """
    taken = np.arange(len(actions)), actions
    ratios = np.exp(log_probs - behaviour_log_probs)
    gradient = (1 - np.minimum(c, ratios) / ratios) * advantages
    gradient[taken] += np.minimum(c, ratios[taken]) * return_advantages * np.exp(-log_probs[taken])
    return gradient


def entropy_gradient(log_probs: np.ndarray) -> np.ndarray:
    """The gradient of −Σ π log π."""
    return -1 - log_probs


def kl_gradient(reference_log_probs: np.ndarray, log_probs: np.ndarray) -> np.ndarray:
    """The gradient of KL(reference ‖ π), the reference held constant."""
    return -np.exp(reference_log_probs - log_probs)


def through_softmax(gradient: np.ndarray, probs: np.ndarray) -> np.ndarray:
    """Turn a gradient with respect to the probabilities into one with respect to the logits."""
    weighted = probs * gradient
    return weighted - probs * weighted.sum(-1, keepdims=True)
