"""How far the soft Q-learners end from the exact policies of tabular problems, in total variation."""

from functools import partial

from examples.benchmarks.harness import cached, one_thread, print_table
from sb3_trust import DiscreteSAC, SoftQ
from tests.exact.soft_runs import Distances, distral_distances, single_task_distances

SEEDS = (0, 1, 2)
LEARNERS = {
    "DiscreteSAC": partial(single_task_distances, DiscreteSAC, steps=10_000),
    "DiscreteSAC, use_actor=True": partial(single_task_distances, DiscreteSAC, steps=10_000, use_actor=True),
    "SoftQ": partial(single_task_distances, SoftQ, steps=10_000),
    **{f"DistralSoftQ, alpha={alpha}": partial(distral_distances, alpha, steps=100_000) for alpha in (1, 0.5, 0)},
}


def row(name: str) -> list[str]:
    runs = [Distances(*cached(f"soft_q_exact/{name}-{seed}", partial(LEARNERS[name], seed=seed))) for seed in SEEDS]
    return [name, "; ".join(f"{run.learnt:.3f}" for run in runs), f"{min(run.myopic for run in runs):.2f}"]


if __name__ == "__main__":
    one_thread()
    print_table(["Learner", "Distance on each problem", "Least distance of the solution for γ = 0"], map(row, LEARNERS))
