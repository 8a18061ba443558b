"""What ACERTrust's defaults reach in the course of a run and at its end, on standard tasks and tabular problems.

python -m examples.benchmarks.acer_learning [TASK[:STEPS[:N_SEEDS]] ...]
"""

import statistics
import sys
from functools import partial

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env

from examples.benchmarks.harness import cached, one_thread, print_table
from sb3_trust.acer import ACERTrust
from tests.exact import tabular

N_EPISODES = 20
N_CHECKS = 5
#: The steps of a run.
TASKS = {
    "tabular": 100_000,
    "Pendulum-v1": 25_000,
    "Reacher-v5": 25_000,
    "HalfCheetah-v5": 100_000,
    "CartPole-v1": 20_000,
    "Acrobot-v1": 20_000,
    "FrozenLake-v1": 20_000,
    # The defaults were chosen without these two.
    "InvertedPendulum-v5": 10_000,
    "LunarLander-v3": 40_000,
}


def mean_return(model, env_id, seed):
    """The deterministic policy's, over the first episode of each of several fresh envs."""
    # With a render mode, LunarLander spends most of its time on exhaust particles.
    n_envs = 5 if env_id.startswith("HalfCheetah") else 200 if env_id.startswith("FrozenLake") else N_EPISODES
    envs = make_vec_env(env_id, n_envs, seed=1000 * seed, env_kwargs={"render_mode": None})
    obs, returns, running = envs.reset(), np.zeros(n_envs), np.ones(n_envs, bool)
    while running.any():
        obs, rewards, dones, _ = envs.step(model.predict(obs, deterministic=True)[0])
        returns += running * rewards
        running &= ~dones
    return returns.mean()


def share_of_optimum(model, problem):
    """The stochastic policy's exact return, over the best policy's."""
    best = tabular.best_policy(problem)
    return tabular.evaluate(problem, tabular.policy_table(model))[0] / tabular.evaluate(problem, best)[0]


def run(task, steps, seed):
    """The score after each fifth of a run. Each seed has a tabular problem of its own."""
    if task == "tabular":
        problem = tabular.random_problem(seed)
        env, score = tabular.TabularEnv(problem), partial(share_of_optimum, problem=problem)
    else:
        env, score = gym.make(task), partial(mean_return, env_id=task, seed=seed)
    model, scores = ACERTrust("MlpPolicy", env, seed=seed, device="cpu"), []
    for _ in range(N_CHECKS):
        scores.append(score(model.learn(steps // N_CHECKS, reset_num_timesteps=False)))
        training = statistics.fmean([episode["r"] for episode in model.ep_info_buffer][-10:])
        print(f"{task}, seed {seed}, step {model.num_timesteps}: {scores[-1]:.4g} ({training:.4g})", file=sys.stderr)
    return scores


def row(task, steps=None, n_seeds=3):
    steps = int(steps or TASKS[task])
    seeds = range(1, int(n_seeds) + 1)
    runs = np.array([cached(f"acer/{task}_{steps}_{seed}", partial(run, task, steps, seed)) for seed in seeds])
    show = ("{:.3f}" if np.abs(runs).max() <= 1 else "{:.1f}" if np.abs(runs).max() < 50 else "{:.0f}").format
    return task, f"{steps:,}", *map(show, np.median(runs, axis=0)), ", ".join(map(show, runs[:, -1]))


if __name__ == "__main__":
    one_thread()
    header = ["Task", "Steps", "After 20%", "40%", "60%", "80%", "Final", "Final, by seed"]
    print_table(header, (row(*task.split(":")) for task in sys.argv[1:] or TASKS))
