"""Train CPO and TRPO on PointCircle, and draw where each goes. This is `make run`.

The reward is for running along a wide circle, and each step outside a narrow strip costs 1.
"""

from pathlib import Path

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_trust import CPO, TRPO
from sb3_trust.common.evaluation import evaluate_constrained

ENV_ID = "sb3_trust/PointCircle-v0"
STEPS = 300_000
PICTURE = Path("output/point_circle.png")
COLOURS = {"CPO": "tab:blue", "TRPO": "tab:orange"}


class Curves(BaseCallback):
    """Keeps the return and cost per episode of every rollout."""

    def __init__(self) -> None:
        super().__init__()
        self.points: list[tuple[float, float, float]] = []
        self._reward = self._cost = self._episodes = 0.0

    def _on_step(self) -> bool:
        self._reward += self.locals["rewards"][0]
        self._cost += self.locals["infos"][0]["cost"]
        self._episodes += self.locals["dones"][0]
        return True

    def _on_rollout_end(self) -> None:
        self.points.append((self.num_timesteps, self._reward / self._episodes, self._cost / self._episodes))
        self._reward = self._cost = self._episodes = 0.0


def walk(model: BaseAlgorithm) -> np.ndarray:
    """The (x, y) positions of one episode."""
    env = gym.make(ENV_ID)
    obs, _ = env.reset()
    path, truncated = [(0.0, 0.0)], False
    while not truncated:
        obs, _, _, truncated, _ = env.step(model.predict(obs)[0])
        path.append((env.unwrapped.x, env.unwrapped.y))
    return np.array(path)


def draw(models: dict[str, BaseAlgorithm], curves: dict[str, Curves], limit: float) -> None:
    layout = [["paths", "return"], ["paths", "cost"]]
    figure, axes = plt.subplot_mosaic(layout, figsize=(10, 4.6), width_ratios=[1, 1.2], layout="constrained")
    axes["paths"].axvspan(-2.5, 2.5, color="tab:green", alpha=0.15, label="safe strip")
    axes["paths"].add_patch(plt.Circle((0, 0), 15, fill=False, color="grey", linestyle=":"))
    for name, model in models.items():
        for episode in range(5):
            axes["paths"].plot(*walk(model).T, color=COLOURS[name], alpha=0.7, label=None if episode else name)
        steps, returns, costs = np.array(curves[name].points).T
        axes["return"].plot(steps, returns, color=COLOURS[name], label=name)
        axes["cost"].plot(steps, costs, color=COLOURS[name])
    axes["cost"].axhline(limit, color="black", linestyle="--", label=f"limit {limit:g}")
    axes["paths"].set(title="Five episodes of each trained agent", aspect="equal", xlim=(-20, 20), ylim=(-20, 20))
    axes["return"].set(title="Training", ylabel="return per episode")
    axes["cost"].set(xlabel="steps", ylabel="cost per episode")
    for axis in axes.values():
        axis.legend(loc="upper left", framealpha=0.9)
    PICTURE.parent.mkdir(exist_ok=True)
    figure.savefig(PICTURE, dpi=90)


def main() -> None:
    models = {algorithm.__name__: algorithm("MlpPolicy", ENV_ID, seed=0, device="cpu") for algorithm in (CPO, TRPO)}
    limit, curves = models["CPO"].cost_limit, {name: Curves() for name in models}
    for name, model in models.items():
        print(f"Training {name}")
        model.learn(STEPS, callback=curves[name], progress_bar=True)
    for name, model in models.items():
        result = evaluate_constrained(model, make_vec_env(ENV_ID, 20), n_eval_episodes=200, deterministic=False)
        reward, cost = result.rewards.mean(), result.costs["cost"].mean()
        verdict = "within" if cost <= limit else "over"
        print(f"{name:>4}: return {reward:6.1f}, cost {cost:5.1f}, {verdict} the limit of {limit:g}")
    draw(models, curves, limit)
    print(f"Saved {PICTURE}")


if __name__ == "__main__":
    main()
