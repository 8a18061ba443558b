"""The kinematic point robot of the Circle and Gather tasks, after Achiam et al. (2017)."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

Colour = tuple[int, int, int]

MAX_TURN = 0.25
_PIXELS = 320


class Canvas:
    """An RGB picture of the square within ±``extent``, painted in the env's coordinates."""

    def __init__(self, extent: float) -> None:
        axis = np.linspace(-extent, extent, _PIXELS)
        self.x, self.y = np.meshgrid(axis, axis[::-1])
        self.pixels = np.full((_PIXELS, _PIXELS, 3), 255, np.uint8)

    def disc(self, x: float, y: float, radius: float, colour: Colour) -> None:
        self.pixels[(self.x - x) ** 2 + (self.y - y) ** 2 <= radius**2] = colour


class PointRobotEnv(gym.Env):
    """An action in [−1, 1]² turns the heading by up to 0.25 rad, then moves by up to 1 along it.

    An episode starts at the origin, heading along x.
    """

    #: Half the side of the rendered square.
    _extent: float

    def __init__(self, render_mode: str | None = None) -> None:
        if render_mode not in (None, "rgb_array"):
            raise ValueError(f"render_mode must be None or 'rgb_array', not {render_mode!r}")
        self.render_mode = render_mode
        self.action_space = gym.spaces.Box(-1.0, 1.0, (2,), np.float32)
        self.x = self.y = self.heading = 0.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.x = self.y = self.heading = 0.0
        self._place_objects()
        return self._observe(), {}

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        canvas, size = Canvas(self._extent), self._extent / 30
        self._draw_scene(canvas)
        canvas.disc(self.x, self.y, size, (30, 60, 160))
        nose = self.x + size * math.cos(self.heading), self.y + size * math.sin(self.heading)
        canvas.disc(*nose, size / 2, (0, 0, 0))
        return canvas.pixels

    def _move(self, action: np.ndarray) -> tuple[float, float]:
        turn, speed = np.asarray(action).tolist()
        self.heading += MAX_TURN * min(max(turn, -1.0), 1.0)
        speed = min(max(speed, -1.0), 1.0)
        dx, dy = speed * math.cos(self.heading), speed * math.sin(self.heading)
        self.x += dx
        self.y += dy
        return dx, dy

    def _place_objects(self) -> None:
        pass

    def _observe(self) -> np.ndarray:
        raise NotImplementedError

    def _draw_scene(self, canvas: Canvas) -> None:
        raise NotImplementedError
