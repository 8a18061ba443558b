"""DiscreteSAC's learnt temperature on CartPole, with its defaults and the rewards scaled."""

from functools import partial

import gymnasium as gym
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from examples.benchmarks.harness import cached, one_thread, print_table
from sb3_trust import DiscreteSAC


class ScaledReward(gym.RewardWrapper):
    def __init__(self, env: gym.Env, scale: float) -> None:
        super().__init__(env)
        self.scale = scale

    def reward(self, reward: float) -> float:
        return self.scale * reward


def run(scale: float) -> list[str]:
    model = DiscreteSAC("MlpPolicy", ScaledReward(gym.make("CartPole-v1"), scale), seed=0, device="cpu")
    temperatures = []
    model.learn(10_000, callback=lambda *_: temperatures.append(model.policy.temperature.item()) or True)
    env = Monitor(gym.make("CartPole-v1"))
    env.reset(seed=1000)
    figures = scale, min(temperatures), max(temperatures), temperatures[-1], evaluate_policy(model, env)[0]
    return [f"{figure:.3g}" for figure in figures]


if __name__ == "__main__":
    one_thread()
    print_table(
        ["Reward scale", "Lowest temperature", "Highest", "Last", "Unscaled return"],
        (cached(f"discrete_sac_temperature/{scale}", partial(run, scale)) for scale in (0.01, 1, 100)),
    )
