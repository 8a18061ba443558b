"""The defaults of SAC that change during training, or depend on other arguments."""

import math
from numbers import Integral
from typing import Any

import torch as th
from gymnasium import spaces

from sb3_trust.core.temperature import entropy_target


def _ramp(progress_remaining: float, start: float, end: float) -> float:
    """0 until the share ``start`` of training has passed, 1 from ``end`` on, and linear in between."""
    return min(max((1 - progress_remaining - start) / (end - start), 0.0), 1.0)


def learning_rate(progress_remaining: float) -> float:
    return 1e-3 * (1 - 0.9 * _ramp(progress_remaining, 0.6, 1.0))


def target_entropy(setting: str | float, progress_remaining: float, space: Any, masks: th.Tensor | None) -> float:
    """``"auto"`` is high at first, to explore, and low at the end, when the policy's own noise would cost reward."""
    lowered = _ramp(progress_remaining, 0.2, 0.8)
    if isinstance(space, spaces.Discrete):
        return entropy_target(setting, 1 - lowered, int(space.n), masks, first_share=0.8)
    return -1.5 * lowered * math.prod(space.shape) if setting == "auto" else float(setting)


def cloning_weight(progress_remaining: float) -> float:
    return (1 - _ramp(progress_remaining, 0.0, 0.5)) ** 2


def recent_share(n_episodes: int) -> float:
    """Two thirds, but enough for twenty episodes. From only a few, a policy forgets the states that it has left."""
    return max(2 / 3, 20 / max(n_episodes, 20))


def update_rate(train_freq: Any, gradient_steps: Any, n_envs: int) -> tuple[Any, Any]:
    """Fill in whichever of the two is ``None``, so that there is a gradient step for every two env steps."""
    if train_freq is None:
        is_counted = isinstance(gradient_steps, Integral) and int(gradient_steps) > 0
        train_freq = math.ceil((2 * gradient_steps if is_counted else 50) / n_envs)
    if gradient_steps is None:
        count, unit = train_freq if isinstance(train_freq, tuple) and len(train_freq) == 2 else (train_freq, "step")
        gradient_steps = max(int(count) * n_envs // 2, 1) if unit == "step" and isinstance(count, Integral) else -1
    return train_freq, gradient_steps
