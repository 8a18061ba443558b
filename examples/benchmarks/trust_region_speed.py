"""Steps per CPU second of TRPO and CPO beside sb3-contrib's TRPO, with equal networks, batch and epochs.

All run on the same env, which reports a cost that is paid from the start, so that CPO does both solves.
"""

from collections.abc import Iterator
from functools import partial

import gymnasium as gym
import sb3_contrib
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv

from examples.benchmarks.harness import interleaved, one_thread, print_table, share_outside_env
from sb3_trust import CPO, TRPO
from sb3_trust.envs import CostFunction

STEPS = 4096  # an update
TASKS = [("CartPole-v1", 1), ("HalfCheetah-v5", 1), ("HalfCheetah-v5", 8)]


def make_env(env_id: str, n_envs: int) -> VecEnv:
    return make_vec_env(lambda: CostFunction(gym.make(env_id), lambda obs, *_: float(obs[2] > 0)), n_envs, seed=0)


def rows() -> Iterator[list[str]]:
    algorithms = {"peer": sb3_contrib.TRPO, "TRPO": TRPO, "CPO": partial(CPO, batch_size=128, cost_limit=25)}
    for env_id, n_envs in TASKS:
        models = {
            name: algorithm("MlpPolicy", make_env(env_id, n_envs), n_steps=STEPS // n_envs, seed=0, device="cpu")
            for name, algorithm in algorithms.items()
        }
        times = interleaved({name: partial(m.learn, STEPS, reset_num_timesteps=False) for name, m in models.items()})
        ratios = [f"{times['peer'] / times[name]:.2f}×" for name in ("TRPO", "CPO")]
        speeds = [f"{STEPS / times[name]:,.0f}" for name in ("peer", "CPO")]
        yield [f"{env_id}, {n_envs} env", *speeds, *ratios, f"{share_outside_env(models['CPO'], 2 * STEPS):.0%}"]


if __name__ == "__main__":
    one_thread()
    print_table(["Task", "sb3-contrib steps/s", "CPO steps/s", "TRPO", "CPO", "CPO's time outside env.step"], rows())
