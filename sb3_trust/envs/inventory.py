"""Keep a shop in stock without paying for more storage than needed."""

from typing import Any

import gymnasium as gym
import numpy as np

from sb3_trust.envs.gauges import draw_gauges

#: The mean demand on each day of the week.
DEMAND = (16.0, 16.0, 18.0, 20.0, 26.0, 30.0, 14.0)
MAX_ORDER = 60.0
HOLDING_PRICE = 0.1
N_DAYS = 100


class InventoryEnv(gym.Env):
    """Order 0 to 60 units a day for 100 days. An order arrives two days later, and demand follows the weekday.

    The reward is minus 0.1 for each unit left in stock at night, and a day on which stock runs out costs 1. The
    observation is the stock, the two orders under way and the weekday, all in their own units.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8, "cost_limit": 5.0, "max_cost": float(N_DAYS)}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.observation_space = gym.spaces.Box(0, np.inf, (4,), np.float32)
        self.action_space = gym.spaces.Box(0, MAX_ORDER, (1,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.day, self.stock, self.ordered = 0, 15.0, [18.0, 18.0]
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        available = self.stock + self.ordered[0]
        self.ordered = [self.ordered[1], min(max(float(action[0]), 0.0), MAX_ORDER)]
        demand = self.np_random.poisson(DEMAND[self.day % 7])
        self.stock = max(available - demand, 0.0)
        self.day += 1
        info = {"cost": float(demand > available)}
        return self._observe(), -HOLDING_PRICE * self.stock, False, self.day == N_DAYS, info

    def render(self) -> Any:
        """Bars for the stock and the two orders under way."""
        return draw_gauges([units / MAX_ORDER for units in (self.stock, *self.ordered)]) if self.render_mode else None

    @staticmethod
    def rule(obs: np.ndarray) -> np.ndarray:
        """A hand-written policy to compare with: order up to three days' demand plus a safety stock."""
        demand = sum(DEMAND[(int(obs[3]) + ahead) % 7] for ahead in range(3))
        return np.array([np.clip(demand + 1.6 * demand**0.5 - obs[:3].sum(), 0, MAX_ORDER)], np.float32)

    def _observe(self) -> np.ndarray:
        return np.array([self.stock, *self.ordered, self.day % 7], np.float32)
