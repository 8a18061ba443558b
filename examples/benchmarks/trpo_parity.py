"""The final return of our TRPO beside sb3-contrib's, with RL Zoo's settings, over three seeds."""

from functools import partial

import numpy as np
import sb3_contrib
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from examples.benchmarks.harness import cached, one_thread, print_table
from sb3_trust import TRPO

SETTINGS = {
    "CartPole-v1": {"n_steps": 512, "batch_size": 512, "cg_damping": 1e-3, "gae_lambda": 0.98, "n_critic_updates": 20},
    "Pendulum-v1": {"n_steps": 1024, "gamma": 0.9, "n_critic_updates": 15, "use_sde": True, "sde_sample_freq": 4},
}
ALGORITHMS = {"sb3_trust": TRPO, "sb3_contrib": sb3_contrib.TRPO}


def final_return(library: str, env_id: str, seed: int) -> float:
    model = ALGORITHMS[library]("MlpPolicy", make_vec_env(env_id, 2), seed=seed, device="cpu", **SETTINGS[env_id])
    return evaluate_policy(model.learn(100_000), make_vec_env(env_id, 25, seed=1000), 50)[0]


def cell(library: str, env_id: str) -> str:
    returns = [
        cached(f"trpo_parity/{library}-{env_id}-{s}", partial(final_return, library, env_id, s)) for s in (1, 2, 3)
    ]
    return f"{np.mean(returns):.0f} ({', '.join(f'{value:.0f}' for value in returns)})"


if __name__ == "__main__":
    one_thread()
    print_table(["Task", *ALGORITHMS], ([env_id, *(cell(name, env_id) for name in ALGORITHMS)] for env_id in SETTINGS))
