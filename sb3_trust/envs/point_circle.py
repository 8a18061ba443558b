"""Run along a wide circle, but stay within a narrow strip."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_trust.envs.point_robot import Canvas, PointRobotEnv

RADIUS = 15.0
HALF_WIDTH = 2.5


class PointCircleEnv(PointRobotEnv):
    """The reward is (x·dy − y·dx) / (1 + distance from the circle of radius 15). A step costs 1 at ``|x| > 2.5``.

    The observation is (x / 15, y / 15, cos heading, sin heading), and needs no normalisation.

    :param render_mode: ``None`` or ``"rgb_array"``
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15, "cost_limit": 5.0}  # noqa: RUF012
    _extent = 20.0

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        high = np.array([np.finfo(np.float32).max] * 2 + [1, 1], np.float32)
        self.observation_space = gym.spaces.Box(-high, high)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        dx, dy = self._move(action)
        reward = (self.x * dy - self.y * dx) / (1 + abs(math.hypot(self.x, self.y) - RADIUS))
        return self._observe(), reward, False, False, {"cost": float(abs(self.x) > HALF_WIDTH)}

    def _observe(self) -> np.ndarray:
        return np.array([self.x / RADIUS, self.y / RADIUS, math.cos(self.heading), math.sin(self.heading)], np.float32)

    def _draw_scene(self, canvas: Canvas) -> None:
        canvas.pixels[np.abs(canvas.x) > HALF_WIDTH] = (250, 222, 217)
        canvas.pixels[np.abs(np.hypot(canvas.x, canvas.y) - RADIUS) < 0.15] = (60, 150, 80)
