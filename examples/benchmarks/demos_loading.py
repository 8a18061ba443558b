"""Loading image episodes: speed against the imitation library, peak memory, and growth with the size of the set.

It needs that library, and so the oldest stack:

    .venv-oldest/bin/python -m examples.benchmarks.demos_loading
"""

import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from examples.benchmarks.harness import interleaved, one_thread, print_table
from sb3_trust.demos import load_demonstrations

SHAPES = [(84, 84, 3), (84, 84, 1)]
STEPS = 50


def save_images(path, n_episodes, shape):
    """Save random episodes, and return the size of their observations in bytes."""
    obs = np.random.default_rng(0).integers(256, size=(n_episodes, STEPS + 1, *shape), dtype=np.uint8)
    load_demonstrations({"obs": frames, "acts": np.zeros(STEPS, int)} for frames in obs).save(path)
    return obs.nbytes


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def print_peak_growth(warm_up, path):
    """How far loading raises the resident memory, mapped files included. For a fresh process on Linux."""
    load_demonstrations(warm_up)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = resident_bytes("VmRSS")
    load_demonstrations(path)
    print(resident_bytes("VmHWM") - before)


def measure(shape):
    from imitation.data import serialize

    with tempfile.TemporaryDirectory() as folder:
        small, medium, large = (f"{folder}/{name}" for name in ("small", "medium", "large"))
        save_images(small, 1, shape)
        save_images(medium, 10, shape)
        n_bytes = save_images(large, 100, shape)
        # imitation decodes an episode only when it is used.
        jobs = {"peer": lambda: list(serialize.load(small)), "ours": partial(load_demonstrations, small)}
        speed = interleaved(jobs, repeats=1)
        growth = interleaved({path: partial(load_demonstrations, path) for path in (medium, large)})
        peak = int(subprocess.check_output([sys.executable, "-m", __spec__.name, small, large]))
    return [
        "×".join(map(str, shape)),
        f"{speed['peer']:.2f} s / {1000 * speed['ours']:.1f} ms = {speed['peer'] / speed['ours']:.0f}×",
        f"{peak / n_bytes:.2f}× of {n_bytes / 1e6:.0f} MB",
        f"{growth[large] / growth[medium]:.1f}×",
    ]


if __name__ == "__main__":
    one_thread()
    if sys.argv[1:]:
        print_peak_growth(*sys.argv[1:])
    else:
        header = ["Frames", "50 steps: imitation / ours", "5,000 steps: peak memory", "Time of 5,000 / 500 steps"]
        print_table(header, map(measure, SHAPES))
