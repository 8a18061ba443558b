"""The picture in the guide to sweeps, made by the guide's two commands."""

from examples.benchmarks.harness import RESULTS
from sb3_trust.zoo.cli import main

SWEEP = "sweep --algo cpo trust_trpo --env sb3_trust/PointCircle-v0 --seeds 1 2 3 -n 150000 --eval-freq -1 --workers 1"

if __name__ == "__main__":
    logs = str(RESULTS / "sweep_picture")
    raise SystemExit(main([*SWEEP.split(), "-f", logs]) or main(["plot", logs, "-o", f"{logs}/sweep_point_circle.png"]))
