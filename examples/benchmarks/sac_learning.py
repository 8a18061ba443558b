"""SACLagrangian with its defaults: the cheap suite, improving on a rule, and the velocity-limited robots.

Name runs as TASK:SEEDS, such as `Inventory:0,1,2 Heating+rule:0 Tabular3:0 Hopper:0`. Without any, all are run.
Each score is that of the final stochastic policy, on fresh episodes or exactly.
"""

import resource
import sys
import time
import warnings
from functools import partial
from importlib.resources import files
from itertools import islice

import gymnasium as gym
import yaml
from stable_baselines3.common.env_util import make_vec_env

from examples.benchmarks import safe_tabular
from examples.benchmarks.harness import cached, one_thread, print_table
from examples.benchmarks.safe_tasks import TASKS, Task, exact
from sb3_trust.common.evaluation import evaluate_constrained
from sb3_trust.demos import record_demonstrations
from sb3_trust.sac import SACLagrangian
from tests.exact import tabular

ROBOTS = ("HalfCheetah", "Walker2d", "Hopper", "Swimmer", "Ant", "Humanoid")
ALL = [
    *(f"{name}:0,1,2" for name in (*TASKS, "Inventory+rule", "Heating+rule", *ROBOTS[:4]) if name != "PointCircle"),
    *("PointCircle:0,1,2,3,4", "Ant:0", "Humanoid:0"),
    *(f"Tabular{index}:0" for index in range(16)),
]


def find_task(name: str) -> tuple[Task, int]:
    """The task and its steps. On the suite and the numbered tabular problems, these are a fifth of CPO's."""
    if name in ROBOTS:
        return Task(partial(gym.make, f"sb3_trust/{name}Velocity-v0"), 25, 0, 50), 500_000 if name == "Ant" else 250_000
    if name in TASKS:
        return TASKS[name], 30_000 if name in ("Inventory", "Heating") else TASKS[name].steps // 5
    seed = next(islice(safe_tabular.feasible_seeds(1), int(name.removeprefix("Tabular")), None))
    return exact(tabular.random_problem(seed), 0), safe_tabular.STEPS // 5


def arguments_for(name: str) -> dict:
    """The settings of a robot's shipped entry, if it has one. Every other task gets the defaults."""
    entries = yaml.safe_load(files("sb3_trust").joinpath("zoo/hyperparams/sac_lagrangian.yml").read_text())
    entry = entries.get(f"sb3_trust/{name}Velocity-v0", {})
    return {key: value for key, value in entry.items() if key not in ("policy", "n_timesteps")}


def run(label: str, seed: int) -> dict:
    name, _, rule = label.partition("+")
    (task, steps), arguments = find_task(name), arguments_for(name)
    if rule:
        env = task.make()
        env.reset(seed=seed + 500)
        arguments["demonstrations"] = record_demonstrations(env.unwrapped.rule, env, 10)
    start = time.process_time()
    model = SACLagrangian("MlpPolicy", task.make(), cost_limit=task.limit, seed=seed, device="cpu", **arguments)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.learn(steps)
    seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    paid = model.constraints.ledger.totals[0] / model._episode_num
    reward, cost, error = task.score(model)
    result = {"steps": steps, "return": reward, "cost": cost, "error": error, "limit": task.limit, "paid": paid}
    warned = " ".join(each.category.__name__ for each in caught if str(each.message).startswith("Training ended"))
    result |= {"warned": warned, "seconds": seconds, "peak": peak}
    if rule:  # on the same episodes
        scores = evaluate_constrained(env.unwrapped.rule, make_vec_env(task.make, 50, seed=1000), task.n_eval_episodes)
        return result | {"peer": scores.rewards.mean()}
    return result | {"peer": task.optimum}


def row(label: str, seed: int) -> list[object]:
    r = cached(f"sac_learning/{label}-{seed}", partial(run, label, seed))
    peer = "" if r["peer"] is None else f"{r['peer']:.1f}"
    figures = [f"{r['return']:.1f}", peer, f"{r['cost']:.3g} ± {r['error']:.2g}", f"{r['limit']:.3g}"]
    return [label, seed, r["steps"], *figures, r["warned"], f"{r['paid']:.3g}", round(r["seconds"]), f"{r['peak']:.2f}"]


if __name__ == "__main__":
    one_thread()
    runs = [(spec.split(":")[0], int(seed)) for spec in sys.argv[1:] or ALL for seed in spec.split(":")[1].split(",")]
    header = ["Task", "Seed", "Steps", "Return", "Optimum or rule", "Cost", "Limit", "Warned", "Paid in training"]
    print_table([*header, "CPU seconds", "Peak GB"], (row(*each) for each in runs))
