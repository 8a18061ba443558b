"""Train DistralSoftQ on four goals of the two-room grid, and draw what the tasks have in common."""

from pathlib import Path

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_trust import DistralSoftQ
from sb3_trust.envs import TwoRoomsEnv

GOALS = [(0, 0), (6, 1), (0, 6), (6, 7)]
LEFT, RIGHT = 2, 3


def draw_arrows(axes: plt.Axes, model: DistralSoftQ, previous_action: int) -> None:
    """In each cell, an arrow for each move, as long as the distilled policy's probability of it."""
    rows, columns = np.array(TwoRoomsEnv.cells).T
    observations = np.array([(cell, previous_action) for cell in range(len(rows))])
    probs = model.distilled_policy.action_probabilities(observations)
    grid = np.full((rows.max() + 1, columns.max() + 1, 3), 0.3)
    grid[rows, columns] = 0.96
    grid[tuple(np.array(GOALS).T)] = (0.6, 0.85, 0.65)
    axes.imshow(grid)
    for (down, right), lengths in zip(TwoRoomsEnv.moves[:4], probs.T, strict=False):
        axes.quiver(
            columns, rows, right * lengths, down * lengths, angles="xy", scale_units="xy", scale=1.4, minlength=0
        )
    axes.set_axis_off()


if __name__ == "__main__":
    tasks = [Monitor(gym.make("sb3_trust/TwoRooms-v0", goal=goal)) for goal in GOALS]
    model = DistralSoftQ("MlpPolicy", tasks, gamma=0.95, seed=0).learn(20_000)
    for task, env in enumerate(tasks):
        print(f"Goal {GOALS[task]}: return {evaluate_policy(model.task_policy(task), env, 20)[0]:.2f}")

    figure, panels = plt.subplots(1, 2, figsize=(8, 3.8), layout="constrained")
    for axes, action, name in zip(panels, (LEFT, RIGHT), ("left", "right"), strict=True):
        draw_arrows(axes, model, action)
        axes.set_title(f"After a step to the {name}")
    Path("output").mkdir(exist_ok=True)
    figure.savefig("output/distral_two_rooms.png", dpi=90)
    print("The distilled policy is drawn in output/distral_two_rooms.png")
