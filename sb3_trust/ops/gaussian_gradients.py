"""Gradients with respect to the statistics of a diagonal Gaussian policy.

The statistics have the shape (n_samples, 2 d): the d means, then the d log standard deviations.
"""

import numpy as np

# Importance ratios are kept within exp(±300), where they and their inverses are finite in float64.
MAX_LOG_RATIO = 300.0


def split(statistics: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The means and the log standard deviations."""
    d = statistics.shape[-1] // 2
    return statistics[..., :d], statistics[..., d:]


def _standardise(statistics: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean, log_std = split(statistics)
    return (actions - mean) * np.exp(-log_std), log_std


def importance_ratio(statistics: np.ndarray, behaviour: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """ρ = π(a) / μ(a), of shape (n_samples,), for actions of shape (n_samples, d)."""
    z, log_std = _standardise(statistics, actions)
    behaviour_z, behaviour_log_std = _standardise(behaviour, actions)
    log_ratio = (0.5 * (behaviour_z**2 - z**2) + behaviour_log_std - log_std).sum(-1)
    return np.exp(log_ratio.clip(-MAX_LOG_RATIO, MAX_LOG_RATIO))


def score(statistics: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """The gradient of log π(a)."""
    z, log_std = _standardise(statistics, actions)
    return np.concatenate([z * np.exp(-log_std), z**2 - 1], axis=-1)


def policy_gradient(
    statistics: np.ndarray,
    behaviour: np.ndarray,
    actions: np.ndarray,
    return_advantages: np.ndarray,
    fresh_actions: np.ndarray,
    fresh_advantages: np.ndarray,
    c: float,
) -> np.ndarray:
    """Truncated importance sampling with bias correction: with every weight constant, the gradient of

        min(c, ρ(a)) (Qopc − V) log π(a) + max(0, 1 − c / ρ(b)) (Q(b) − V) log π(b)

    :param actions: (n_samples, d), the action a that the behaviour policy μ took
    :param return_advantages: (n_samples,), Qopc − V
    :param fresh_actions: (n_samples, d), an action b drawn from π
    :param fresh_advantages: (n_samples,), Q(b) − V
    """
    truncated = np.minimum(c, importance_ratio(statistics, behaviour, actions)) * return_advantages
    correction = np.maximum(0, 1 - c / importance_ratio(statistics, behaviour, fresh_actions)) * fresh_advantages
    return truncated[:, None] * score(statistics, actions) + correction[:, None] * score(statistics, fresh_actions)


def entropy(statistics: np.ndarray) -> np.ndarray:
    """The entropy, of shape (n_samples,)."""
    return (split(statistics)[1] + 0.5 * np.log(2 * np.pi * np.e)).sum(-1)


def entropy_gradient(statistics: np.ndarray) -> np.ndarray:
    """The gradient of the entropy, which is the same for every sample: (2 d,)."""
    return np.repeat([0.0, 1.0], statistics.shape[-1] // 2)


def kl_gradient(reference: np.ndarray, statistics: np.ndarray) -> np.ndarray:
    """The gradient of KL(reference ‖ π), the reference held constant."""
    reference_mean, reference_log_std = split(reference)
    z, log_std = _standardise(statistics, reference_mean)
    return np.concatenate([-z * np.exp(-log_std), 1 - z**2 - np.exp(2 * (reference_log_std - log_std))], axis=-1)
