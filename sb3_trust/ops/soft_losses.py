"""The losses of soft Q-learning."""

import torch as th
from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss

from sb3_trust.ops.soft_values import masked, valid_only


def critic_loss(q: Tensor, actions: Tensor, targets: Tensor, keep: Tensor | None = None) -> Tensor:
    """Half the mean squared error of the actions taken, summed over the critics.

    :param q: (n_critics, batch, n_actions)
    :param actions: (batch,), or (n_critics, batch) where each critic has a batch of its own
    :param targets: shaped as ``actions``
    :param keep: shaped as ``actions``; a false entry gives no error, whatever its target
    """
    taken = q.gather(2, actions.expand(q.shape[:2]).unsqueeze(2))
    targets = targets.expand(q.shape[:2]).unsqueeze(2)
    if keep is not None:
        targets = th.where(keep.unsqueeze(-1), targets, taken.detach())
    return mse_loss(taken, targets) * (q.shape[0] / 2)


def optimism_loss(q: Tensor, mask: Tensor | None = None, holds_best: bool = False) -> Tensor:
    """Half the mean squared gap from each valid action's value up to the best one's, summed over the critics.

    :param q: (n_critics, batch, n_actions)
    :param mask: broadcasts to ``q``
    :param holds_best: whether the best value is held constant, or else falls by as much as the others rise. Held, a
        network raises it along with them, and bootstrapping multiplies that rise. This drives a learner on into
        unknown states, but can make going in circles look better than a rare reward.
    """
    best = masked(q.detach() if holds_best else q, mask).amax(-1, keepdim=True)
    if mask is None:
        return mse_loss(q, best.expand_as(q)) * (q.shape[0] / 2)
    return (valid_only(q - best, mask).square() / mask.sum(-1, keepdim=True)).sum() / (2 * q.shape[1])


def cloning_loss(logits: Tensor, actions: Tensor) -> Tensor:
    """The mean cross-entropy of some actions, summed over the members of a stack.

    :param logits: (n_members, batch, n_actions)
    :param actions: (batch,)
    """
    return cross_entropy(logits.flatten(0, 1), actions.repeat(len(logits))) * len(logits)


def distillation_loss(log_probs: Tensor, teacher: Tensor, weights: Tensor, mask: Tensor | None = None) -> Tensor:
    """The weighted sum of the cross-entropies −Σ_a teacher(a) log π(a).

    :param log_probs: (batch, n_actions)
    :param teacher: (batch, n_actions), probabilities
    :param weights: (batch,)
    """
    return (valid_only(log_probs, mask) * (teacher * -weights.unsqueeze(1))).sum()
