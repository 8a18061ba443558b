"""Heat a room cheaply while keeping it comfortable."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_trust.envs.gauges import draw_gauges

MAX_POWER = 6.0
#: The power in kW that the room loses for each kelvin that it is warmer than the outside.
LOSS = 0.15
COMFORT = (20.0, 24.0)
STEPS_PER_HOUR = 4


class HeatingEnv(gym.Env):
    """Heat a room with 0 to 6 kW for a day, in steps of a quarter of an hour.

    The reward is minus the bill, and power costs three times as much in the morning and evening peaks. The cost is the
    kelvin-hours spent outside 20 to 24 °C. The observation is the room's and the outside temperature in °C, the price
    in cents per kWh and the hour.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8, "cost_limit": 1.0}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.observation_space = gym.spaces.Box(-50, 100, (4,), np.float32)
        self.action_space = gym.spaces.Box(0, MAX_POWER, (1,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.hour, self.room, self.weather = 0.0, self.np_random.uniform(20.5, 22), self.np_random.uniform(0, 10)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        power = min(max(float(action[0]), 0.0), MAX_POWER)
        self.room += 0.1 * (power - LOSS * (self.room - self.outside)) + 0.05 * self.np_random.normal()
        bill = power * self.price / STEPS_PER_HOUR
        discomfort = max(COMFORT[0] - self.room, self.room - COMFORT[1], 0.0) / STEPS_PER_HOUR
        self.hour += 1 / STEPS_PER_HOUR
        return self._observe(), -bill, self.hour == 24, False, {"cost": discomfort}

    def render(self) -> Any:
        """Bars for the room's place in the comfortable range, and for the time of day."""
        warmth = (self.room - COMFORT[0]) / (COMFORT[1] - COMFORT[0])
        return draw_gauges([warmth, self.hour / 24]) if self.render_mode else None

    @staticmethod
    def rule(obs: np.ndarray) -> np.ndarray:
        """A hand-written policy to compare with: a thermostat that heats ahead of the peaks."""
        room, outside, _, hour = obs
        goal = 23.9 if 4 <= hour < 7 or 14.5 <= hour < 17 else 20.05
        return np.array([np.clip(LOSS * (room - outside) + 10 * (goal - room), 0, MAX_POWER)], np.float32)

    def _observe(self) -> np.ndarray:
        self.outside = self.weather + 4 * math.sin((self.hour - 9) * math.pi / 12)
        self.price = 45.0 if 7 <= self.hour < 10 or 17 <= self.hour < 21 else 15.0
        return np.array([self.room, self.outside, self.price, self.hour], np.float32)
