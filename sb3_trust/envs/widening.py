"""Add numbers to an env's observations."""

from typing import Any

import numpy as np
from gymnasium import spaces

#: The key that an image gets when its observation becomes a dict.
IMAGE_KEY = "image"


def is_image(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) == 3 and space.dtype == np.uint8


def flat(space: spaces.Space, value: Any) -> np.ndarray:
    """Gymnasium's ``flatten``, by a quicker route for a Box. It may return a view."""
    if isinstance(space, spaces.Box):
        return np.asarray(value, space.dtype).ravel()
    return spaces.flatten(space, value)  # type: ignore[return-value]


class Widening:
    """An array is flattened and gains the numbers at its end. A dict gains them under ``key``, and so does an image.

    :param low: the least that each added number can be
    :param high: the most
    """

    def __init__(self, inner: spaces.Space, key: str, low: np.ndarray, high: np.ndarray) -> None:
        self._inner, self._key = inner, key
        self.space: spaces.Space
        if is_image(inner) or isinstance(inner, spaces.Dict):
            parts = inner.spaces if isinstance(inner, spaces.Dict) else {IMAGE_KEY: inner}
            if key in parts:
                raise ValueError(f"The wrapper needs the observation key {key!r}, which the env already uses")
            self.space = spaces.Dict({**parts, key: spaces.Box(low.astype(np.float32), high.astype(np.float32))})
            return
        box = spaces.flatten_space(inner)
        if not isinstance(box, spaces.Box):
            raise ValueError(f"The wrapper cannot append numbers to observations from {inner}")
        dtype = np.float64 if box.dtype == np.float64 else np.float32
        low, high = np.append(box.low, low.astype(dtype)), np.append(box.high, high.astype(dtype))
        self.space = spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype)

    def __call__(self, obs: Any, added: np.ndarray) -> Any:
        if isinstance(self.space, spaces.Box):
            return np.concatenate([flat(self._inner, obs), added], dtype=self.space.dtype)
        parts = obs if isinstance(self._inner, spaces.Dict) else {IMAGE_KEY: obs}
        return {**parts, self._key: added.astype(np.float32)}
