"""The two forms of ACER's trust region. Each leaves a projected gradient in the weights' ``grad``.

Both take the batch's mean losses, the statistics of each sample's action distribution, and k, the gradient of its
divergence from the average policy with respect to them. They return the share of the batch on which the bound acted.
"""

import torch as th
from torch import Tensor

from sb3_trust.ops.halfspace import project_onto_halfspace
from sb3_trust.units.descent import Descent


def backward_within_statistics(
    descent: Descent, policy_loss: Tensor, critic_loss: Tensor, statistics: Tensor, k: Tensor, delta: float
) -> float:
    """Project each sample's gradient as it passes through the statistics of its action distribution."""
    n_rows, n_active = len(statistics), []

    def project(gradient: Tensor) -> Tensor:
        # The gradient of a mean loss is −g / n, and the projection scales along with it.
        projected, active = project_onto_halfspace(gradient, -k, delta / n_rows)
        n_active.append(active.sum())
        return projected

    with statistics.register_hook(project):
        descent.backward(policy_loss + critic_loss)
    return sum(map(int, n_active)) / n_rows


def backward_within_parameters(
    descent: Descent, policy_loss: Tensor, critic_loss: Tensor, statistics: Tensor, k: Tensor, delta: float
) -> float:
    """Project the batch's gradient with respect to all weights."""
    weights = descent.weights

    def flat_gradient(loss: Tensor) -> Tensor:
        descent.backward(loss, retain_graph=True)
        return th.cat([(th.zeros_like(each) if each.grad is None else each.grad).flatten() for each in weights])

    linear_divergence = (k * statistics).sum(1).mean()
    z, active = project_onto_halfspace(flat_gradient(-policy_loss), flat_gradient(linear_divergence), delta)
    gradient = flat_gradient(critic_loss) - z
    for weight, part in zip(weights, gradient.split([each.numel() for each in weights]), strict=True):
        weight.grad = part.view(weight.shape)
    return float(active)
