"""A plain picture of a plant that has no shape to draw."""

from collections.abc import Sequence

import numpy as np

_WIDTH, _ROW, _MARGIN = 256, 32, 8


def draw_gauges(shares: Sequence[float]) -> np.ndarray:
    """An RGB image with a bar for each share from 0 to 1, from the top down."""
    image = np.full((_ROW * len(shares), _WIDTH, 3), 255, np.uint8)
    for row, share in enumerate(np.clip(shares, 0, 1)):
        bar = image[row * _ROW + _MARGIN : (row + 1) * _ROW - _MARGIN, _MARGIN:-_MARGIN]
        bar[:] = 220
        bar[:, : round(share * bar.shape[1])] = (31, 119, 180)
    return image
