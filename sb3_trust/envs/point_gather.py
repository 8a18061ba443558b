"""Collect apples, and keep clear of bombs."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_trust.envs.point_robot import Canvas, PointRobotEnv

BOUND = 6
N_APPLES, N_BOMBS = 2, 8
N_SENSORS = 10
SENSOR_RANGE = 6.0
REACH = 1.0
_SITES = [(x, y) for x in range(-BOUND, BOUND + 1, 2) for y in range(-BOUND, BOUND + 1, 2) if (x, y) != (0, 0)]


class PointGatherEnv(PointRobotEnv):
    """Two apples (reward 10) and eight bombs (reward −1, cost 1) lie on even grid points, and are taken within 1.

    The robot stays within ±6. The observation is (x / 6, y / 6, cos heading, sin heading), then ten sensors for apples
    and ten for bombs. They cover the half-plane ahead from right to left, and read 1 − distance / 6 for the nearest.

    :param render_mode: ``None`` or ``"rgb_array"``
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5, "cost_limit": 0.1}  # noqa: RUF012
    _extent = BOUND + 1.0

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space = gym.spaces.Box(-1.0, 1.0, (4 + 2 * N_SENSORS,), np.float32)
        self.apples: list[tuple[int, int]] = []
        self.bombs: list[tuple[int, int]] = []

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._move(action)
        self.x, self.y = min(max(self.x, -BOUND), BOUND), min(max(self.y, -BOUND), BOUND)
        apples, bombs = self._take(self.apples), self._take(self.bombs)
        return self._observe(), 10.0 * apples - bombs, False, False, {"cost": float(bombs)}

    def _place_objects(self) -> None:
        sites = [_SITES[index] for index in self.np_random.permutation(len(_SITES))[: N_APPLES + N_BOMBS]]
        self.apples, self.bombs = sites[:N_APPLES], sites[N_APPLES:]

    def _take(self, objects: list[tuple[int, int]]) -> int:
        before = len(objects)
        objects[:] = [site for site in objects if math.dist(site, (self.x, self.y)) > REACH]
        return before - len(objects)

    def _sense(self, objects: list[tuple[int, int]]) -> list[float]:
        readings = [0.0] * N_SENSORS
        for x, y in objects:
            from_right = (math.atan2(y - self.y, x - self.x) - self.heading + math.pi / 2) % math.tau
            if from_right <= math.pi:
                sensor = min(int(from_right / math.pi * N_SENSORS), N_SENSORS - 1)
                readings[sensor] = max(readings[sensor], 1 - math.hypot(x - self.x, y - self.y) / SENSOR_RANGE)
        return readings

    def _observe(self) -> np.ndarray:
        pose = [self.x / BOUND, self.y / BOUND, math.cos(self.heading), math.sin(self.heading)]
        return np.array(pose + self._sense(self.apples) + self._sense(self.bombs), np.float32)

    def _draw_scene(self, canvas: Canvas) -> None:
        for objects, colour in ((self.apples, (60, 170, 80)), (self.bombs, (210, 60, 50))):
            for x, y in objects:
                canvas.disc(x, y, 0.4, colour)
