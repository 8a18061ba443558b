"""Write a run's policy to one ONNX file, from the env's raw observations to its actions."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from sb3_trust.deploy.export import export_onnx
from sb3_trust.zoo.errors import UsageError
from sb3_trust.zoo.run.saved_run import SavedRun, run_parser


def main(argv: Sequence[str]) -> int:
    parser = run_parser("export", __doc__)
    parser.add_argument("-o", "--output", type=Path, help="the file to write (default: beside the model's zip)")
    parser.add_argument("--stochastic", action="store_true", help="sample the actions, and give their distribution")
    args = parser.parse(argv)
    if args.output and args.output.suffix == ".zip":
        raise UsageError(f"--output is {args.output}, but an ONNX file is no zip: end its name with .onnx")
    run = SavedRun.open(args)
    output = args.output or run.folder / f"{run.name}.onnx"
    with closing(run.env):
        try:
            written = export_onnx(run.policy, output, deterministic=not args.stochastic)
        except OSError as error:
            raise UsageError(f"cannot write {output}: {error.strerror}") from error
        except (ImportError, ValueError) as error:
            raise UsageError(str(error)) from error
    print(f"Wrote the {'stochastic' if args.stochastic else 'deterministic'} policy to {written}")
    if run.record.cost_limits and not args.stochastic:
        print(
            "Training limited the costs of the stochastic policy. `sb3-trust certify --deterministic` tests this one."
        )
    return 0
