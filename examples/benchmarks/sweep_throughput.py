"""Throughput of a sweep with one worker and with two, and of two plain processes that split the same runs.

Times are wall-clock, so run it on a quiet machine. Each includes starting the cluster and the training processes.
"""

import contextlib
import io
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence

from examples.benchmarks.harness import one_thread, print_table
from sb3_trust.zoo.cli import main as sb3_trust

SEEDS = ["1", "2", "3", "4", "5", "6"]
SECONDS_A_RUN = 5
RUN = ["--algo", "trust_trpo", "--env", "sb3_trust/PointCircle-v0", "--eval-freq", "-1", "--device", "cpu"]
PLAIN = """
import sys
from sb3_trust.zoo.cli import main
for seed in sys.argv[1].split(): assert main(["train", "--seed", seed, *sys.argv[2:]]) == 0
"""


def command(*argv: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        assert sb3_trust(argv) == 0


def plain_processes(flags: Sequence[str]) -> None:
    halves = [" ".join(SEEDS[start::2]) for start in (0, 1)]
    processes = [
        subprocess.Popen([sys.executable, "-c", PLAIN, half, *flags], stdout=subprocess.DEVNULL) for half in halves
    ]
    assert [process.wait() for process in processes] == [0, 0]


def seconds(job: Callable[[list[str]], None], steps: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        job([*RUN, "-n", str(steps), "-f", folder])
        return time.perf_counter() - start


def main() -> None:
    one_thread()
    # The first run pays for the imports. The second sizes the runs to this machine.
    trial = [seconds(lambda flags: command("train", *flags), steps) for steps in (1, 20_480)][1]
    steps = int(round(20_480 * SECONDS_A_RUN / trial, -3))
    times = {
        "sweep, 1 worker": seconds(lambda flags: command("sweep", *flags, "--seeds", *SEEDS, "--workers", "1"), steps),
        "sweep, 2 workers": seconds(lambda flags: command("sweep", *flags, "--seeds", *SEEDS, "--workers", "2"), steps),
        "2 plain processes": seconds(plain_processes, steps),
    }
    print(f"{len(SEEDS)} runs of trust_trpo on PointCircle, {steps:,} steps each\n")
    rows = ([name, f"{taken:.1f}", f"{times['sweep, 1 worker'] / taken:.2f}"] for name, taken in times.items())
    print_table(["Set-up", "Seconds", "Throughput against 1 worker"], rows)


if __name__ == "__main__":
    main()
