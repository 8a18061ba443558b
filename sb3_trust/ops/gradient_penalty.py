"""A penalty on a discriminator's slope between the two sets of samples."""

from collections.abc import Callable, Sequence

import torch as th


def gradient_penalty(
    score: Callable[[list[th.Tensor]], th.Tensor], first: Sequence[th.Tensor], second: Sequence[th.Tensor]
) -> th.Tensor:
    """The mean of ‖∇ score(x)‖² at a uniformly drawn point x between each pair of samples.

    The slope is drawn to 0, not to 1, so a discriminator that cannot tell equal distributions apart pays nothing.

    :param score: from a list of (batch, ...) inputs to (batch,)
    :param first: one side's inputs
    :param second: the other's, of the same shapes
    """
    shares = th.rand(len(first[0]), device=first[0].device)
    points = [
        th.lerp(start, end, shares.view(-1, *[1] * (start.ndim - 1))).requires_grad_()
        for start, end in zip(first, second, strict=True)
    ]
    slopes = th.autograd.grad(score(points).sum(), points, create_graph=True, allow_unused=True)
    return th.stack([slope.square().sum() for slope in slopes if slope is not None]).sum() / len(shares)
