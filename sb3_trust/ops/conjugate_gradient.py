"""Conjugate gradients for several right-hand sides at once."""

from collections.abc import Callable

import torch as th


def conjugate_gradient(
    product: Callable[[th.Tensor], th.Tensor], targets: th.Tensor, max_steps: int, tolerance: float = 1e-2
) -> tuple[th.Tensor, th.Tensor]:
    """Approach F x = b from x = 0 for each row b, with F symmetric and positive semi-definite.

    :param product: maps (k, n) vectors to their (k, n) products with F
    :param targets: (k, n); a row of zeros gives zeros
    :param tolerance: a row stops once its residual is under this share of its target, and its last step added under
        10 tolerance² to bᵀx, which is what a trust-region step gains
    :return: the solutions x and their products F x, each (k, n)
    """
    # Rows are solved at unit size, so that float32 neither overflows nor underflows whatever their unit.
    sizes = targets.abs().amax(dim=1, keepdim=True)
    residuals = targets / th.where(sizes > 0, sizes, 1.0)
    solutions, products, directions = th.zeros_like(targets), th.zeros_like(targets), residuals
    errors = residuals.square().sum(dim=1, keepdim=True)
    goals = errors * tolerance**2
    active, gains = errors > 0, th.zeros_like(errors)
    for _ in range(max_steps):
        rows = active[:, 0].nonzero()[:, 0]
        if len(rows) == 0:
            break
        curved = th.zeros_like(targets).index_copy_(0, rows, product(directions[rows]))
        curvatures = (directions * curved).sum(dim=1, keepdim=True)
        active = active & (curvatures > 0)
        lengths = th.where(active, errors / curvatures, 0.0)
        solutions += lengths * directions
        products += lengths * curved
        residuals = residuals - lengths * curved
        errors, earlier = residuals.square().sum(dim=1, keepdim=True), errors
        gains += lengths * earlier
        active = active & (errors > 0) & ((errors > goals) | (lengths * earlier > 10 * tolerance**2 * gains))
        directions = residuals + th.where(active, errors / earlier, 0.0) * directions
    return solutions * sizes, products * sizes
