"""OfflineCPO with its defaults: what it estimated from 100 logged episodes, and what its policy then does on the plant.

    python -m examples.benchmarks.offline_learning [Heating-wide Tank-narrow:2 ...]
    python -m examples.benchmarks.offline_learning scale

The truth is the mean of 1,000 episodes of the deterministic policy. With no argument, every run is written to
docs/offline_runs.csv. No default was chosen with Dryer or ColdStore in view.
"""

import copy
import csv
import resource
import sys
import time
import warnings
from functools import partial

import numpy as np

from examples.benchmarks import offline_tasks
from examples.benchmarks.harness import cached, cpu_seconds, one_thread, print_table
from sb3_trust import OfflineCPO

#: The rule's slack, and the size of its error.
LOGS = {
    "Heating-wide": (1, 0.15),
    "Heating-narrow": (1, 0.05),
    "Heating-fixed": (1, 0),
    "Inventory-unsafe": (1, 0.1),
    "Tank-wide": (1, 0.15),
    "Tank-unsafe": (0, 0.1),
    "Machine-narrow": (1, 0.05),
    "Machine-unsafe": (0, 0.05),
    "BlindHeating-wide": (1, 0.15),
    "BlindHeating-unsafe": (0, 0.1),
    "Reactor-narrow": (1, 0.04),
    "Reactor-unsafe": (0, 0.1),
    "Dryer-wide": (1, 0.12),
    "Dryer-unsafe": (0, 0.06),
    "ColdStore-narrow": (1, 0.1),
}
FIGURES = "logs", "clone", "estimate", "truth"


def truth(model, task, n_episodes=1000):
    """The mean return and costs. All episodes run side by side, so that the policy is called once a step."""
    envs = [task() for _ in range(n_episodes)]
    obs = np.array([env.reset(seed=seed)[0] for seed, env in enumerate(envs)])
    running, steps, keys = range(n_episodes), [], list(model.cost_limits)
    while running:
        actions, going_on = model.predict(obs, deterministic=True)[0], []
        for index in running:
            obs[index], reward, terminated, truncated, info = envs[index].step(actions[index])
            steps.append([reward, *(info[key] for key in keys)])
            going_on += [index] * (not (terminated or truncated))
        running = going_on
    return (np.sum(steps, axis=0) / n_episodes).tolist()


def run(name, seed):
    task = getattr(offline_tasks, name.partition("-")[0])
    logs = offline_tasks.make_logs(task(), *LOGS[name], 100, seed)
    start = time.process_time()
    model = OfflineCPO("MlpPolicy", task(), logs, seed=seed, device="cpu").learn()
    seconds, estimate = time.process_time() - start, model.estimate
    clone = copy.deepcopy(model)
    clone.policy.load_state_dict(model._learnt.clone)
    return {
        "limits": list(estimate.limits.values()),
        "logs": [estimate.logged_reward, *estimate.logged_costs.values()],
        "clone": truth(clone, task),
        "estimate": [estimate.reward, *estimate.costs.values()],
        "truth": truth(model, task),
        "improved": estimate.improved,
        "seconds": seconds,
        "report": str(estimate),
    }


def outcome(result):
    """Over a limit; worse, or clearly better, than a clone within the limits by 3%; or safe where the clone is not."""
    within, clone_within = (np.all(np.array(result[key][1:]) <= result["limits"]) for key in ("truth", "clone"))
    gain = (result["truth"][0] - result["clone"][0]) / abs(result["clone"][0])
    if not within:
        return "over"
    return "safe" if not clone_within else "better" if gain > 0.03 else "worse" if gain < -0.03 else "same"


def results(arguments):
    for argument in arguments:
        name, _, seeds = argument.partition(":")
        for seed in (seeds or "1,2,3").split(","):
            yield name, seed, cached(f"offline_learning/{name}-{seed}", partial(run, name, int(seed)))


def cell(figures):
    return " / ".join([f"{figures[0]:.0f}", *(f"{cost:.3g}" for cost in np.round(figures[1:], 3))])


def write_runs(path):
    with open(path, "w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        figures = [f"{key}_{part}" for key in FIGURES for part in ("return", "cost", "second_cost")]
        writer.writerow(["logs", "seed", "limit", "second_limit", *figures, "improved", "outcome", "cpu_seconds"])
        for name, seed, result in results(LOGS):
            cells = [each for key in FIGURES for each in [*np.round(result[key], 3), ""][:3]]
            rest = result["improved"], outcome(result), round(result["seconds"])
            writer.writerow([name, seed, *[*result["limits"], ""][:2], *cells, *rest])


def summary(argument):
    runs = [result for *_, result in results([argument])]
    means = (cell(np.mean([result[key] for result in runs], axis=0)) for key in FIGURES)
    return argument, " / ".join(map("{:g}".format, runs[0]["limits"])), *means, ", ".join(map(outcome, runs))


def scale(n_rows):
    task = offline_tasks.Inventory
    model = OfflineCPO("MlpPolicy", task(), offline_tasks.make_logs(task(), 1, 0.1, n_rows // 100, 1), seed=1)
    seconds, peak = cpu_seconds(model.learn), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return f"{n_rows:,}", f"{seconds:.0f}", f"{peak:.2f}", cell(truth(model, task))


if __name__ == "__main__":
    one_thread()
    warnings.filterwarnings("ignore", ".*logs' clone")
    if sys.argv[1:2] == ["scale"]:
        print_table(["Rows", "CPU seconds", "Peak GB", "Truth"], map(scale, [10_000, 1_000_000]))
    else:
        header = ["Logs", "Limit", "Their own", "Clone", "Estimate", "Truth", "Runs"]
        print_table(header, map(summary, sys.argv[1:] or LOGS))
        if not sys.argv[1:]:
            write_runs("docs/offline_runs.csv")
