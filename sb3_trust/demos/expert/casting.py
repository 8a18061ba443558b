"""Check demonstrated values against a space, and give them its type."""

from collections.abc import Sequence

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_trust._alerts import warn


def has_shape_of(space: spaces.Space, shape: tuple[int, ...]) -> bool:
    """Whether steps of this shape can be values of the space."""
    return _same_but_for_unit_axes(shape, space) or _channel_move(shape, space) is not None


def cast_to_space(arrays: Sequence[np.ndarray], space: spaces.Space, name: str, bounded: bool = False) -> np.ndarray:
    """The episodes' arrays as one array of the space's shape and dtype.

    :param arrays: one an episode, with steps for which `has_shape_of` holds
    :param name: the field, for errors
    :param bounded: whether values must keep a Box's bounds. Actions must; many envs' own observations do not.
    """
    assert space.shape is not None and space.dtype is not None
    low, high = _limits(space, bounded)
    move = _channel_move(arrays[0].shape[1:], space)
    joined = np.concatenate(arrays)
    joined = (joined if move is None else np.moveaxis(joined, *move)).reshape(len(joined), *space.shape)

    is_float = space.dtype.kind == "f"
    # Bounds such as 0.4 differ between float32 and float64, and text keeps only some digits.
    slack = 1e-4 * np.maximum(np.abs(low), np.abs(high)) if is_float and bounded else 0
    misfit = (joined.min(axis=0) < low - slack) | (joined.max(axis=0) > high + slack)
    fractional = not is_float and joined.dtype.kind == "f" and (joined != np.rint(joined)).any()
    if misfit.any() or fractional:
        wrong = joined != np.rint(joined) if fractional else (joined < low - slack) | (joined > high + slack)
        position = np.unravel_index(wrong.argmax(), wrong.shape)
        starts = np.cumsum([0, *map(len, arrays)])
        episode = np.searchsorted(starts, position[0], side="right") - 1
        raise ValueError(
            f"episode {episode}: {name} has the value {joined[position]} at step {position[0] - starts[episode]}, "
            f"which {'is not a whole number as in' if fractional else 'lies outside'} the env's space {space}"
        )
    return np.ascontiguousarray(np.clip(joined, low, high) if is_float and bounded else joined, space.dtype)


def warn_if_far_outside(values: np.ndarray, space: spaces.Space, name: str) -> None:
    """Envs overshoot their own bounds a little. By half the range, other units or another order are more likely."""
    if not isinstance(space, spaces.Box) or is_image_space(space):
        return
    low, high, least, most = (np.asarray(a, float) for a in (space.low, space.high, values.min(0), values.max(0)))
    # Some envs write the largest float where they mean no bound.
    margin = np.where(high - low < 1e30, high - low, most - least) / 2
    far = (least < low - margin) | (most > high + margin)
    if far.any():
        at = np.unravel_index(far.argmax(), far.shape)
        warn(
            f"The demonstrations' {name}{list(map(int, at))} runs from {least[at]:g} to {most[at]:g}, far outside the "
            f"env's observation space, which has it from {low[at]:g} to {high[at]:g}. Check the units and the order "
            "of the columns, and that the observations are not normalised.",
        )


def _limits(space: spaces.Space, bounded: bool) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(space, spaces.Box):
        if bounded:
            return space.low, space.high
        info = np.finfo(space.dtype) if space.dtype.kind == "f" else np.iinfo(np.result_type(space.dtype, np.uint8))
        return np.array(info.min), np.array(info.max)
    if isinstance(space, spaces.Discrete):
        return np.array(0), np.array(space.n - 1)
    return np.array(0), space.nvec - 1 if isinstance(space, spaces.MultiDiscrete) else np.array(1)


def _same_but_for_unit_axes(shape: tuple[int, ...], space: spaces.Space) -> bool:
    return [size for size in shape if size != 1] == [size for size in space.shape or () if size != 1]


def _channel_move(shape: tuple[int, ...], space: spaces.Space) -> tuple[int, int] | None:
    """From which axis of a batch of images the channels must move to which, if that gives the space's shape."""
    if shape == space.shape or len(shape) != 3 or not is_image_space(space):
        return None
    if space.shape == (shape[2], *shape[:2]):
        return 3, 1
    return (1, 3) if space.shape == (*shape[1:], shape[0]) else None
