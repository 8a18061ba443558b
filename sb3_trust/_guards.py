"""Checks that stop bad numbers and unsupported spaces before they reach the weights."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

_LARGEST_REWARD = math.sqrt(np.finfo(np.float32).max)


def require_finite(name: str, value: Any) -> None:
    """Raise ``ValueError`` if a number, array, tensor or dict of them holds a NaN or an infinity.

    :param name: the source, as the user knows it: ``"observation"``, ``"reward"``, ``"critic loss"``
    """
    if isinstance(value, np.ndarray):
        # The sum of squares is the quicker test, and fails for finite values only if it overflows.
        if value.dtype.kind != "f" or math.isfinite(np.vdot(value, value)) or np.isfinite(value).all():
            return
    elif isinstance(value, Mapping):
        for key, part in value.items():
            require_finite(f"{name}[{key!r}]", part)
        return
    elif th.isfinite(value).all() if isinstance(value, th.Tensor) else np.isfinite(value).all():
        return
    raise ValueError(f"Found a NaN or an infinity in the {name}. Training stopped before the weights learnt from it.")


def require_rewards(rewards: np.ndarray) -> None:
    """Raise ``ValueError`` if a reward is not finite, or so large that a critic's squared error would not be."""
    if not np.abs(rewards).max(initial=0) < _LARGEST_REWARD:
        require_finite("reward", rewards)
        raise ValueError(
            f"A reward of size {np.abs(rewards).max():.3g} would overflow a critic's loss. Training stopped before the "
            "weights learnt from it."
        )


@contextmanager
def restored_on_error(tensors: Iterable[th.Tensor]) -> Iterator[None]:
    """Put back the tensors' present values if the block raises, Ctrl-C included."""
    saved = [(tensor, tensor.detach().clone()) for tensor in tensors]
    try:
        yield
    except BaseException:
        for tensor, value in saved:
            tensor.detach().copy_(value)
        raise


@contextmanager
def finite_gradients(optimizer: th.optim.Optimizer) -> Iterator[None]:
    """Within the block, raise rather than step on a NaN or an infinity. For training loops that are SB3's."""

    def check(*_: Any) -> None:
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        require_finite("gradient of the loss", th.cat([gradient.reshape(-1) for gradient in gradients]).sum())

    with optimizer.register_step_pre_hook(check):
        yield


def require_zero_based(name: str, space: spaces.Space) -> None:
    """Refuse discrete spaces that do not start at 0, which SB3's policies would misread."""
    if isinstance(space, spaces.Dict):
        for key, part in space.spaces.items():
            require_zero_based(f"{name}[{key!r}]", part)
    elif np.any(getattr(space, "start", 0)):
        raise ValueError(
            f"The {name} is {space}, but discrete spaces must have start=0. Shift it with a Gymnasium wrapper."
        )
