"""How far each algorithm, with its defaults, is from the speed of the bare env: CartPole, whose step is very cheap."""

from functools import partial

import gymnasium as gym
from stable_baselines3 import PPO

import sb3_trust
from examples.benchmarks.harness import cpu_seconds, one_thread, print_table, share_outside_env
from sb3_trust.envs import CostFunction
from tests.demos.samples import DATA

STEPS = 4096
SAFE, IMITATING = {"cost_limit": 25}, {"demonstrations": DATA / "cartpole_expert"}
ALGORITHMS = {
    "SB3's PPO": PPO,
    **{
        name: partial(getattr(sb3_trust, name), **arguments)
        for names, arguments in [
            (["TRPO"], {}),
            (["CPO", "PCPO", "PPOLagrangian"], SAFE),
            (["ACERTrust", "DiscreteSAC", "SoftQ", "DistralSoftQ"], {}),
            (["ASAF", "ASQF", "GAIL", "AIRL", "SQIL"], IMITATING),
        ]
        for name in names
    },
}


def model_of(name: str):
    """Past its first steps, in which an off-policy learner does not train yet."""
    env = CostFunction(gym.make("CartPole-v1"), lambda obs, *_: float(obs[2] > 0))
    return ALGORITHMS[name]("MlpPolicy", env, seed=0, device="cpu").learn(2048)


def row(name: str) -> list[str]:
    model, shares = model_of(name), []
    start = model.num_timesteps
    seconds = cpu_seconds(lambda: shares.append(share_outside_env(model, STEPS)))
    return [name, f"{(model.num_timesteps - start) / seconds:,.0f}", f"{shares[0]:.0%}"]


if __name__ == "__main__":
    one_thread()
    print_table(["Algorithm", "Steps/s", "Time outside env.step"], map(row, ALGORITHMS))
