"""GAIL, DAC, AIRL and SQIL, beside the other imitation methods, with default settings and the env's reward hidden.

    python -m examples.benchmarks.adversarial_learning {methods,learners,random,grid,safe}
    python -m examples.benchmarks.adversarial_learning pendulum PATH

PATH is pendulum_0_final.npz, from the test data of https://github.com/HumanCompatibleAI/imitation.
"""

import argparse
import time
from functools import cache, partial

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from examples import safe_imitation
from examples.benchmarks.harness import cached, one_thread, print_table
from examples.benchmarks.imitation_learning import median_and_range, random_demonstrations
from sb3_trust import AIRL, ASAF, ASQF, BC, CPO, DAC, GAIL, SQIL, TRPO, DiscreteSAC
from sb3_trust.demos import load_demonstrations, record_demonstrations
from sb3_trust.envs.two_rooms import TwoRoomsEnv
from tests.demos.samples import DATA

SEEDS = range(3)
TASKS = ("CartPole-v1", "Acrobot-v1")
MAX_STEPS, EVALUATION_INTERVAL = 100_000, 2048
ADVERSARIAL = {"GAIL": GAIL, "AIRL": AIRL, "SQIL": SQIL, "DAC": DAC}
METHODS = {"BC": BC, "ASAF": ASAF, "ASQF": ASQF, **ADVERSARIAL}


def over_seeds(name, run):
    return [cached(f"adversarial/{name}-{seed}", partial(run, seed)) for seed in SEEDS]


def without_reward(env):
    return gym.wrappers.TransformReward(env, lambda reward: 0.0)


def build(algorithm, env_id, demonstrations, seed):
    return algorithm("MlpPolicy", without_reward(gym.make(env_id)), demonstrations, seed=seed, device="cpu")


def mean_return(model, env_id, n_episodes=10, deterministic=True):
    env = make_vec_env(env_id, n_episodes, seed=1000)
    return evaluate_policy(model, env, n_episodes, deterministic=deterministic)[0]


@cache
def expert(env_id):
    if env_id == "CartPole-v1":
        return load_demonstrations(DATA / "cartpole_expert")
    return record_demonstrations(lambda obs: 2 * int(obs[5] > 0), env_id, 10, seed=0)  # pushes along the swing


@cache
def score_range(env_id):
    """The returns that count as 0 and 1."""
    return [
        np.mean([episode.rews.sum() for episode in shown])
        for shown in (random_demonstrations(env_id, 0), expert(env_id))
    ]


class Race(BaseCallback):
    """Stops once the deterministic policy reaches a return, and keeps the CPU time that evaluation took."""

    def __init__(self, env_id, target):
        super().__init__()
        self.env_id, self.target = env_id, target
        self.reached, self.overhead, self._due = False, 0.0, EVALUATION_INTERVAL

    def _on_step(self):
        if self.num_timesteps > self._due:
            self._due += EVALUATION_INTERVAL
            start = time.process_time()
            self.reached = mean_return(self.model, self.env_id) >= self.target
            self.overhead += time.process_time() - start
        return not self.reached


def time_to_expert(algorithm, env_id, seed):
    """Steps and CPU seconds to a score of 0.9; infinite if it is not reached."""
    low, high = score_range(env_id)
    race, start = Race(env_id, low + 0.9 * (high - low)), time.process_time()
    model = build(algorithm, env_id, expert(env_id), seed).learn(MAX_STEPS, callback=race)
    return [model.num_timesteps, time.process_time() - start - race.overhead] if race.reached else [np.inf, np.inf]


def races(contenders):
    def row(name):
        cells = [name]
        for env_id in TASKS:
            steps, seconds = np.transpose(
                over_seeds(f"{env_id}-{name}", partial(time_to_expert, contenders[name], env_id))
            )
            cells += [median_and_range(steps / 1000), median_and_range(seconds, 1)]
        return cells

    build(BC, TASKS[0], expert(TASKS[0]), 0).learn(1)  # the first optimizer of a process imports much of torch
    header = [f"{env_id}, {unit}" for env_id in TASKS for unit in ("thousands of steps", "CPU seconds")]
    print_table(["", *header], map(row, contenders))


def random():
    def scores(name, env_id, steps, seed):
        low, high = score_range(env_id)
        model = build(ADVERSARIAL[name], env_id, random_demonstrations(env_id, seed), seed).learn(steps)
        return [(mean_return(model, env_id, deterministic=greedy) - low) / (high - low) for greedy in (False, True)]

    def row(name):
        steps = 10_000 if name in ("SQIL", "DAC") else MAX_STEPS
        runs = [over_seeds(f"{env_id}-{name}-random-{steps}", partial(scores, name, env_id, steps)) for env_id in TASKS]
        return [name, f"{steps:,}", *(median_and_range(each, 2) for run in runs for each in np.transpose(run))]

    header = [f"{env_id}, {kind}" for env_id in TASKS for kind in ("sampled", "deterministic")]
    print_table(["", "Steps", *header], map(row, ADVERSARIAL))


def pendulum(path):
    contenders = {"GAIL, not pretrained": partial(GAIL, pretrain=False), "AIRL": AIRL}

    def run(algorithm, seed):
        start = time.process_time()
        model = build(algorithm, "Pendulum-v1", load_demonstrations(path), seed).learn(MAX_STEPS)
        seconds = time.process_time() - start
        return [mean_return(model, "Pendulum-v1", 50), seconds]

    def row(name):
        runs = over_seeds(f"Pendulum-v1-{name}", partial(run, contenders[name]))
        return [name, f"{MAX_STEPS:,}", *map(median_and_range, np.transpose(runs))]

    print_table(["", "Steps", "Final return", "CPU seconds"], map(row, contenders))


def grid():
    """A fresh TRPO on the two-room grid, trained on nothing but the reward that AIRL learned."""

    def rooms():
        return without_reward(gym.wrappers.TimeLimit(TwoRoomsEnv(), 50))

    def shortest_path(obs):
        row, column = TwoRoomsEnv.cells[obs[0]]
        return 3 if column < 7 and (row == 3 or column == 6) else int(column < 2 and row < 3)

    def outcome(agent):
        episodes = record_demonstrations(agent, rooms(), 100, deterministic=True, seed=1000)
        return [np.mean([len(episode) < 50 for episode in episodes]), np.mean([len(episode) for episode in episodes])]

    def run(seed):
        demonstrations = record_demonstrations(shortest_path, rooms(), 50, seed=seed)
        model = AIRL("MlpPolicy", rooms(), demonstrations, seed=seed, device="cpu").learn(20_000)
        env = model.wrap_reward(make_vec_env(rooms, 8))
        return outcome(
            TRPO("MlpPolicy", env, n_steps=128, gamma=model.gamma, seed=seed + 100, device="cpu").learn(50_000)
        )

    rows = [["The expert", *(f"{value:.2f}" for value in outcome(shortest_path))]]
    rows.append(["The fresh agent", *(median_and_range(each, 2) for each in np.transpose(over_seeds("grid", run)))])
    print_table(["", "Share of episodes that reach the goal", "Mean length"], rows)


def safe():
    def row(name, learner):
        runs = over_seeds(
            f"safe-{name}", lambda seed: safe_imitation.return_and_cost(safe_imitation.train(seed, learner))
        )
        return [name, *(median_and_range(each, 1) for each in np.transpose(runs))]

    shown = [f"{value:.1f}" for value in safe_imitation.return_and_cost(safe_imitation.Oval())]
    print_table(["", "Return", "Cost"], [["The expert", *shown], row("TRPO", TRPO), row("CPO", CPO)])


if __name__ == "__main__":
    one_thread()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["methods", "learners", "random", "pendulum", "grid", "safe"])
    parser.add_argument("path", nargs="?")
    args = parser.parse_args()
    learners = {"GAIL": GAIL} | {f"GAIL-{each.__name__}": partial(GAIL, learner=each) for each in (PPO, DiscreteSAC)}
    tables = {"methods": partial(races, METHODS), "learners": partial(races, learners), "random": random}
    (tables | {"pendulum": partial(pendulum, args.path), "grid": grid, "safe": safe})[args.table]()
