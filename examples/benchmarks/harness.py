"""What the benchmarks share: one thread, results kept as each run ends, CPU timing and tables."""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm

RESULTS = Path(os.environ.get("BENCHMARK_RESULTS", "output/benchmarks"))


def one_thread() -> None:
    """Run on one thread. NumPy reads its setting on import, so the process starts again if that was not set."""
    if os.environ.get("OMP_NUM_THREADS") != "1":
        os.execve(sys.executable, sys.orig_argv, os.environ | {"OMP_NUM_THREADS": "1"})
    torch.set_num_threads(1)


def cached(name: str, run: Callable[[], Any]) -> Any:
    """The JSON result of a long run, kept under RESULTS. Delete the file to measure it again."""
    path = RESULTS / f"{name}.json"
    if not path.exists():
        result = json.dumps(run(), default=float)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(result)
    return json.loads(path.read_text())


def cpu_seconds(job: Callable[[], object]) -> float:
    start = time.process_time()
    job()
    return time.process_time() - start


def interleaved(jobs: Mapping[str, Callable[[], object]], repeats: int = 5) -> dict[str, float]:
    """Each job's median CPU seconds. The jobs take turns, so that load affects them alike, after one warm-up each."""
    rounds = [{name: cpu_seconds(job) for name, job in jobs.items()} for _ in range(repeats + 1)]
    return {name: statistics.median(times[name] for times in rounds[1:]) for name in jobs}


def share_outside_env(model: BaseAlgorithm, steps: int) -> float:
    """The share of ``learn`` that is not spent in the ``VecEnv``'s steps: the distance to the bare env's speed."""
    step, inside = model.env.step_wait, 0.0

    def timed_step():
        nonlocal inside
        start = time.perf_counter()
        result = step()
        inside += time.perf_counter() - start
        return result

    model.env.step_wait, start = timed_step, time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    del model.env.step_wait
    return 1 - inside / (time.perf_counter() - start)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, each row as soon as it is known."""
    print("| " + " | ".join(header) + " |\n|" + "---|" * len(header), flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
