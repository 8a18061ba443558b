"""How many steps ACERTrust needs: on standard tasks, on tabular problems, and on CartPole with parts taken away.

python -m examples.benchmarks.acer_learning [tasks] [tabular] [parts]
"""

import math
import statistics
import sys
from functools import partial
from importlib.resources import files
from itertools import starmap

import yaml
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from examples.benchmarks.harness import cached, one_thread, print_table
from sb3_trust.acer import ACERTrust
from tests.exact import tabular

N_EPISODES = 10

#: env id, whether to use the shipped file, the return to reach, the budget of steps, and steps between evaluations
TASKS = [
    ("CartPole-v1", False, 475, 100_000, 2_000),
    ("InvertedPendulum-v5", False, 950, 100_000, 4_000),
    ("Acrobot-v1", True, -90, 300_000, 10_000),
    ("Pendulum-v1", True, -200, 200_000, 10_000),
    ("LunarLander-v3", True, 200, 500_000, 20_000),
]

#: label, name of the cached runs, algorithm
PARTS = [
    ('defaults: replay, `trust_region="statistics"`', "defaults", ACERTrust),
    ("`replay_ratio=0`", "no_replay", partial(ACERTrust, replay_ratio=0)),
    ('`trust_region="parameters"`', "parameters", partial(ACERTrust, trust_region="parameters")),
    ("`trust_region=None`", "no_trust_region", partial(ACERTrust, trust_region=None)),
    ("SB3's A2C, its defaults", "a2c", A2C),
]


def make_env(env_id, n_envs, normalize, **kwargs):
    # With a render mode, LunarLander spends most of its time on exhaust particles.
    env = make_vec_env(env_id, n_envs, env_kwargs={"render_mode": None})
    return VecNormalize(env, **kwargs) if normalize else env


def shipped_entry(env_id):
    entry = yaml.safe_load((files("sb3_trust") / "zoo/hyperparams/acer_trust.yml").read_text())[env_id]
    del entry["policy"], entry["n_timesteps"]
    return entry | {"policy_kwargs": eval(entry.get("policy_kwargs", "{}"), {"nn": nn})}


class FirstTimes(EvalCallback):
    """Notes when a return is first reached by each of `measures`, and stops training once it has been by all.

    "evaluation" is the deterministic policy's mean over fresh episodes, and "training" the latest episodes' mean.
    """

    def __init__(self, eval_env, eval_freq, target, measures):
        super().__init__(eval_env, n_eval_episodes=N_EPISODES, eval_freq=eval_freq, verbose=0)
        self.target, self.steps = target, dict.fromkeys(measures, math.inf)

    def _on_step(self):
        if self.steps["evaluation"] == math.inf:
            super()._on_step()
            if self.best_mean_reward >= self.target:
                self.steps["evaluation"] = self.num_timesteps
        if self.steps.get("training") == math.inf and self.n_calls % 100 == 0:
            returns = [episode["r"] for episode in self.model.ep_info_buffer][-N_EPISODES:]
            if len(returns) == N_EPISODES and statistics.fmean(returns) >= self.target:
                self.steps["training"] = self.num_timesteps
        return math.inf in self.steps.values()


def steps_to_reach(algorithm, task, measures, seed):
    env_id, shipped, target, budget, interval = task
    kwargs = shipped_entry(env_id) if shipped else {}
    n_envs, normalize = kwargs.pop("n_envs", 1), kwargs.pop("normalize", False)
    env = make_env(env_id, n_envs, normalize, gamma=kwargs.get("gamma", 0.99))
    eval_env = make_env(env_id, N_EPISODES, normalize, training=False, norm_reward=False)
    eval_env.seed(1000 * seed)
    first = FirstTimes(eval_env, interval // n_envs, target, measures)
    algorithm("MlpPolicy", env, **kwargs, seed=seed, device="cpu").learn(budget, first)
    return first.steps


def cells(name, algorithm, task, n_seeds, measures=("evaluation",)):
    """For each measure, the median steps and then each seed's."""
    run = partial(steps_to_reach, algorithm, task, measures)
    runs = [cached(f"acer/{task[0]}_{name}_{seed}", partial(run, seed)) for seed in range(1, n_seeds + 1)]

    def show(steps):
        return f"{steps / 1000:.0f}k" if steps < math.inf else f">{task[3] // 1000}k"

    columns = ([each[measure] for each in runs] for measure in measures)
    return [f"{show(statistics.median(steps))} ({', '.join(map(show, steps))})" for steps in columns]


def tasks():
    def row(task):
        settings = "file" if task[1] else "defaults"
        return task[0], settings, task[2], *cells(settings, ACERTrust, task, n_seeds=3)

    print_table(["Task", "Settings", "Return", "Steps, evaluation"], map(row, TASKS))


def parts():
    def row(label, name, algorithm):
        return label, *cells(f"parts_{name}", algorithm, TASKS[0], n_seeds=5, measures=("training", "evaluation"))

    print_table(["Settings", "Steps, training", "Steps, evaluation"], starmap(row, PARTS))


def solve_tabular(seed):
    """The exact return of the stochastic policy over the optimum, every 5,000 steps until it reaches 0.95."""
    problem = tabular.random_problem(seed)
    model = ACERTrust("MlpPolicy", tabular.TabularEnv(problem), seed=seed, device="cpu")
    optimum = tabular.evaluate(problem, tabular.best_policy(problem))[0]
    shares = []
    while True:
        shares.append(tabular.evaluate(problem, tabular.policy_table(model))[0] / optimum)
        if shares[-1] >= 0.95 or model.num_timesteps >= 100_000:
            return {"shares": shares, "steps": model.num_timesteps}
        model.learn(5000, reset_num_timesteps=False)


def tabular_problems():
    def row(seed):
        run = cached(f"acer/tabular_{seed}", partial(solve_tabular, seed))
        return seed, f"{run['shares'][0]:.3f}", f"{run['shares'][-1]:.3f}", f"{run['steps'] // 1000}k"

    print_table(["Problem and seed", "Untrained", "Reached", "Steps"], map(row, (1, 2, 3)))


if __name__ == "__main__":
    one_thread()
    sections = {"tasks": tasks, "tabular": tabular_problems, "parts": parts}
    for section in sys.argv[1:] or sections:
        sections[section]()
