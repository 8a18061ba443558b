"""Values and policies of entropy-regularised control over a finite set of actions.

The last axis of each array runs over the actions. A mask is true for the valid ones, of which each state has at
least one, or ``None`` where all are valid. The arrays are NumPy's, whose calls cost a fraction of torch's.
"""

import numpy as np


def _shifted(logits: np.ndarray, mask: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The logits less their maximum, which keeps exp from overflowing; their log-sum-exp; and that maximum."""
    if mask is not None:
        logits = np.where(mask, logits, -np.inf)
    top = logits.max(-1, keepdims=True)
    shifted = logits - top
    return shifted, np.log(np.exp(shifted).sum(-1, keepdims=True)), top


def log_policy(logits: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
    """Log-softmax over the valid actions, and -inf for the others."""
    shifted, log_total, _ = _shifted(logits, mask)
    return shifted - log_total


def soft_value(q: np.ndarray, temperature: float, mask: np.ndarray | None = None) -> np.ndarray:
    """Value of the best soft policy: T log Σ_a exp(q(a) / T), from (..., n_actions) to (...)."""
    _, log_total, top = _shifted(q / temperature, mask)
    return temperature * (top + log_total)[..., 0]


def valid_only(values: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """``values`` with 0 for the invalid actions, so that weighting them never gives 0 · inf."""
    return values if mask is None else np.where(mask, values, 0.0)


def smoothed(probs: np.ndarray, share: float, mask: np.ndarray | None = None) -> np.ndarray:
    """The mixture of a policy with ``share`` of the uniform one."""
    uniform = 1 / probs.shape[-1] if mask is None else mask / mask.sum(-1, keepdims=True, dtype=probs.dtype)
    return (1 - share) * probs + share * uniform


def mean_entropy(log_probs: np.ndarray, mask: np.ndarray | None = None) -> float:
    """−Σ_a π(a) log π(a), averaged over the states."""
    return -float(np.vdot(np.exp(log_probs), valid_only(log_probs, mask))) * log_probs.shape[-1] / log_probs.size


def policy_value(
    q: np.ndarray, log_probs: np.ndarray, temperature: float, mask: np.ndarray | None = None
) -> np.ndarray:
    """Value of a given policy: Σ_a π(a) (q(a) − T log π(a)), from (..., n_actions) to (...)."""
    return (np.exp(log_probs) * valid_only(q - temperature * log_probs, mask)).sum(-1)


def kl_divergence(log_probs: np.ndarray, log_reference: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
    """Σ_a π(a) (log π(a) − log reference(a)), from (..., n_actions) to (...)."""
    return (np.exp(log_probs) * (valid_only(log_probs, mask) - valid_only(log_reference, mask))).sum(-1)
