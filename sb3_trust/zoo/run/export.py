"""Write a model's policy to one ONNX file, from the plant's observations to its actions."""

from collections.abc import Sequence
from pathlib import Path

from sb3_trust.deploy import export_onnx
from sb3_trust.deploy.certificate import summary_of
from sb3_trust.deploy.file_policy import FilePolicy
from sb3_trust.deploy.model_policy import ModelPolicy
from sb3_trust.zoo.errors import UsageError
from sb3_trust.zoo.run.saved_run import SavedRun, run_parser


def main(argv: Sequence[str]) -> int:
    parser = run_parser("export", __doc__)
    parser.add_argument("-o", "--output", type=Path, help="the file to write (default: beside the model's zip)")
    parser.add_argument("--stochastic", action="store_true", help="sample the actions, and give their distribution")
    parser.add_argument("--certificate", type=Path, help="a saved report (default: the model's last, if it passed)")
    args = parser.parse(argv)
    if args.output and args.output.suffix == ".zip":
        raise UsageError(f"--output is {args.output}, but an ONNX file is no zip: end its name with .onnx")
    run = SavedRun.open(args)
    output = args.output or run.path.with_name(f"{run.name}.onnx")
    try:
        if run.policy is run.path:
            raise UsageError(f"{run.path} is an exported file already")
        certificate = args.certificate or _own_certificate(run, args.stochastic)
        written = export_onnx(run.policy, output, not args.stochastic, certificate)
    except OSError as error:
        raise UsageError(f"cannot use {error.filename or output}: {error.strerror}") from error
    except (ImportError, ValueError) as error:
        raise UsageError(str(error).splitlines()[0]) from error
    finally:
        if run.env is not None:
            run.env.close()
    kind = "deterministic" if FilePolicy(written).deterministic else "stochastic"
    print(f"Wrote the {kind} policy to {written}" + (f", with the certificate {certificate}" if certificate else ""))
    if certificate is None and (run.record.cost_limits or FilePolicy(written).limits):
        print("The file is uncertified. Once `sb3-trust certify` has passed this policy, export it again.")
    return 0


def _own_certificate(run: SavedRun, stochastic: bool) -> Path | None:
    """The report that ``certify`` left beside the model, if it passed this very policy."""
    if not run.report_path.exists():
        return None
    report, policy = summary_of(run.report_path), ModelPolicy(run.policy, deterministic=True)
    is_its_own = report["fingerprint"] == policy.fingerprint(policy.inputs)
    return run.report_path if report["passed"] and is_its_own and not (stochastic and report["deterministic"]) else None
