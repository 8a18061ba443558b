"""The two-room grid of Teh et al. (2017)."""

from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

__all__ = ["TwoRoomsEnv"]

_HEIGHT, _WIDTH, _CORRIDOR_ROW = 7, 8, 3
_STAY = 4
_STEP_REWARD, _WALL_REWARD, _GOAL_REWARD = -0.1, -0.5, 1.0
_PIXELS_PER_CELL = 32
_COLOURS = {"#": (60, 64, 72), ".": (245, 245, 240), "G": (70, 170, 100), "A": (50, 110, 210)}


class TwoRoomsEnv(gym.Env):
    """Two rooms of 7×2 cells, joined by a corridor of four. The agent starts on a random cell and seeks the goal.

    The actions are up, down, left, right and stay. A step gives −0.1, and a further −0.5 if it runs into a wall.
    The step that reaches the goal gives +1 instead, and ends the episode.

    The observation is the index of the agent's cell in ``cells`` and the previous action ("stay" at first). It does
    not show the goal, so envs with different goals are different tasks with the same spaces.

    :param goal: The goal's (row, column), counted from the top left. The rooms are columns 0, 1 and 6, 7 of rows 0
        to 6, and the corridor is in row 3.
    :param render_mode: ``"rgb_array"``, ``"ansi"`` or ``None``
    """

    metadata = {"render_modes": ["rgb_array", "ansi"], "render_fps": 4}  # noqa: RUF012
    #: (row, column) of every cell that is not a wall, in reading order
    cells: ClassVar[tuple[tuple[int, int], ...]] = tuple(
        (row, column)
        for row in range(_HEIGHT)
        for column in range(_WIDTH)
        if row == _CORRIDOR_ROW or column < 2 or column >= _WIDTH - 2
    )
    #: Each action's change of (row, column)
    moves: ClassVar[tuple[tuple[int, int], ...]] = ((-1, 0), (1, 0), (0, -1), (0, 1), (0, 0))

    def __init__(self, goal: tuple[int, int] = (0, 7), render_mode: str | None = None) -> None:
        self._index = {cell: index for index, cell in enumerate(self.cells)}
        if np.shape(goal) != (2,) or tuple(goal) not in self._index:
            raise ValueError(
                f"goal must be the (row, column) of a free cell, not {goal!r}: rows are 0 to 6, "
                "and columns 2 to 5 are wall except in row 3"
            )
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise ValueError(f"render_mode must be 'rgb_array', 'ansi' or None, not {render_mode!r}")
        self.goal = self.cells[self._index[goal[0], goal[1]]]
        self.render_mode = render_mode
        self.observation_space = spaces.MultiDiscrete([len(self.cells), len(self.moves)])
        self.action_space = spaces.Discrete(len(self.moves))
        self._starts = [cell for cell in self.cells if cell != self.goal]
        self._position = self._starts[0]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._position = self._starts[self.np_random.integers(len(self._starts))]
        return self._observe(_STAY), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        if not 0 <= action < len(self.moves):
            raise ValueError(f"action must be between 0 and {len(self.moves) - 1}, not {action}")
        down, right = self.moves[action]
        destination = (self._position[0] + down, self._position[1] + right)
        reward = _STEP_REWARD
        if destination in self._index:
            self._position = destination
        else:
            reward += _WALL_REWARD
        arrived = self._position == self.goal
        return self._observe(action), _GOAL_REWARD if arrived else reward, arrived, False, {"is_success": arrived}

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        symbols = {**dict.fromkeys(self.cells, "."), self.goal: "G", self._position: "A"}
        rows = [[symbols.get((row, column), "#") for column in range(-1, _WIDTH + 1)] for row in range(-1, _HEIGHT + 1)]
        if self.render_mode == "ansi":
            return "\n".join("".join(row) for row in rows)
        image = np.array([[_COLOURS[symbol] for symbol in row] for row in rows], dtype=np.uint8)
        return image.repeat(_PIXELS_PER_CELL, axis=0).repeat(_PIXELS_PER_CELL, axis=1)

    def _observe(self, previous_action: int) -> np.ndarray:
        return np.array([self._index[self._position], previous_action], dtype=np.int64)
