"""ASAF, ASQF and BC with default settings and the env's reward hidden, over five seeds.

    python -m examples.benchmarks.imitation_learning cartpole
    python -m examples.benchmarks.imitation_learning tabular
    python -m examples.benchmarks.imitation_learning pendulum PATH

PATH is pendulum_0_final.npz, from the test data of https://github.com/HumanCompatibleAI/imitation.
"""

import argparse
from functools import partial

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from examples.benchmarks.harness import cached, one_thread, print_table
from sb3_trust import ASAF, ASQF, BC
from sb3_trust.demos import load_demonstrations, record_demonstrations
from tests.demos.samples import DATA
from tests.exact.experts import TabularExpert

SEEDS = range(5)
FORMS = {
    "ASAF": ASAF,
    "ASAF-1": partial(ASAF, window_size=1),
    "ASAF-episodes": partial(ASAF, window_size=None),
    "ASQF": ASQF,
    "BC": BC,
}


def median_and_range(values, digits=0):
    return "{:.{n}f} ({:.{n}f} to {:.{n}f})".format(np.median(values), min(values), max(values), n=digits)


def random_demonstrations(env_id, seed):
    space = gym.make(env_id).action_space
    space.seed(seed)
    return record_demonstrations(lambda obs: space.sample(), env_id, 10, seed=seed)


def returns(form, env_id, demonstrations, marks, n_episodes, seed):
    """The deterministic policy's mean return after each number of steps. Without demonstrations, from random ones."""
    env = gym.wrappers.TransformReward(gym.make(env_id), lambda reward: 0.0)
    model = FORMS[form](
        "MlpPolicy", env, demonstrations or random_demonstrations(env_id, seed), seed=seed, device="cpu"
    )
    results = []
    for mark in marks:
        # Whole rounds, so that no run goes past its mark.
        steps = mark - model.num_timesteps
        model.learn(steps - steps % getattr(model, "n_steps", 1), reset_num_timesteps=False)
        results.append(evaluate_policy(model, make_vec_env(env_id, n_episodes, seed=1000), n_episodes)[0])
    return results


def control(env_id, demonstrations, forms, marks, n_episodes):
    def row(form):
        def over_seeds(label, source, marks):
            run = partial(returns, form, env_id, source, marks, n_episodes)
            results = [cached(f"imitation/{env_id}-{form}-{label}-{seed}", partial(run, seed)) for seed in SEEDS]
            return map(median_and_range, zip(*results, strict=True))

        return [form, *over_seeds("expert", demonstrations, marks), *over_seeds("random", None, marks[:1])]

    header = ["Algorithm", *(f"{mark:,} steps" for mark in marks), f"Random demonstrations, {marks[0]:,} steps"]
    print_table(header, map(row, forms))


def distances(seed):
    expert, results = TabularExpert(seed, n_episodes=500), {}
    for form, algorithm in FORMS.items():
        model = algorithm("MlpPolicy", expert.env(), expert.demonstrations, seed=seed, device="cpu").learn(10_000)
        results[form] = [expert.distance(model), expert.distances(model).max()]
    return results


def tabular():
    runs = [cached(f"imitation/tabular-{seed}", partial(distances, seed)) for seed in SEEDS]
    print_table(
        ["Algorithm", "Total variation, mean over the expert's visits", "In the worst state"],
        ([form, *(median_and_range([run[form][i] for run in runs], 3) for i in (0, 1))] for form in FORMS),
    )


if __name__ == "__main__":
    one_thread()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["cartpole", "tabular", "pendulum"])
    parser.add_argument("path", nargs="?")
    args = parser.parse_args()
    if args.task == "tabular":
        tabular()
    elif args.task == "cartpole":
        control(
            "CartPole-v1", load_demonstrations(DATA / "cartpole_expert"), ["ASAF", "ASQF", "BC"], [12_000, 30_000], 10
        )
    else:
        first_ten = load_demonstrations(args.path)[:10]
        control("Pendulum-v1", first_ten, ["ASAF"], [40_000, 100_000, 120_000], 50)
        print()
        control("Pendulum-v1", first_ten, ["ASAF-1"], [21_000, 42_000], 50)
