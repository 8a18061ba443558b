"""Imitate an expert that breaks PointCircle's cost limit, with plain GAIL and with GAIL(learner=CPO), and draw both.

The expert runs an oval that is wider than the safe strip. Neither model sees the env's reward.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from stable_baselines3.common.env_util import make_vec_env

from sb3_trust import CPO, GAIL
from sb3_trust.common.evaluation import evaluate_constrained
from sb3_trust.demos import Demonstrations, record_demonstrations

ENV_ID = "sb3_trust/PointCircle-v0"
STEPS = 100_000
PICTURE = Path("output/safe_imitation.png")


class Oval:
    """At full speed: straight along y, then a left turn of radius 4 at each end."""

    def predict(self, obs: np.ndarray, **_: object) -> tuple[np.ndarray, None]:
        y, cos, sin = 15 * obs[:, 1], obs[:, 2], obs[:, 3]
        turn = np.where((np.abs(cos) < 0.25) & (y * sin < 11), 4 * cos * sin, 1)
        return np.stack([turn, np.ones_like(turn)], axis=1), None


def train(seed: int, learner: type | None = None) -> GAIL:
    demonstrations = record_demonstrations(Oval(), ENV_ID, n_episodes=1, seed=seed)
    env = make_vec_env(ENV_ID, n_envs=8)
    # CPO takes its limit, 5, from the env's metadata.
    return GAIL("MlpPolicy", env, demonstrations=demonstrations, learner=learner, seed=seed).learn(STEPS)


def return_and_cost(model: GAIL | Oval) -> tuple[float, float]:
    result = evaluate_constrained(
        model, make_vec_env(ENV_ID, 20, seed=1000), 100, deterministic=False, cost_keys=["cost"]
    )
    return float(result.rewards.mean()), float(result.costs["cost"].mean())


def draw(axes: plt.Axes, episodes: Demonstrations, title: str) -> None:
    axes.axvspan(-2.5, 2.5, color="tab:green", alpha=0.15)
    for episode in episodes:
        axes.plot(*15 * episode.obs[:, :2].T, color="tab:blue", alpha=0.6, linewidth=1)
    axes.set(title=title, xlim=(-10, 10), ylim=(-19, 19), aspect="equal")


def show(models: dict[str, GAIL | Oval]) -> None:
    figure, panels = plt.subplots(1, len(models), figsize=(7.5, 4.8), sharey=True, layout="constrained")
    for axes, (name, model) in zip(panels, models.items(), strict=True):
        summary = "return {:.0f}, cost {:.1f}".format(*return_and_cost(model))
        print(f"{name}: {summary}")
        draw(axes, record_demonstrations(model, ENV_ID, n_episodes=8, seed=0), f"{name}\n{summary}")
    figure.supxlabel("Each step outside the green strip costs 1. The limit is 5.", fontsize="medium")
    PICTURE.parent.mkdir(exist_ok=True)
    figure.savefig(PICTURE, dpi=90, bbox_inches="tight")
    print(f"Saved {PICTURE}")


if __name__ == "__main__":
    show({"Expert": Oval(), "GAIL": train(seed=1), "GAIL(learner=CPO)": train(seed=1, learner=CPO)})
