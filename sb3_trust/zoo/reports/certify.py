"""Test on fresh episodes whether a run's policy keeps its cost limits. The exit status is 1 unless it passes."""

import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sb3_trust.deploy import Certificate, certify
from sb3_trust.deploy.sources import as_policy
from sb3_trust.zoo.errors import UsageError, own_errors_as_usage
from sb3_trust.zoo.reports.pictures import picture_path, save_picture
from sb3_trust.zoo.run.experts import load_policy, locate_policy
from sb3_trust.zoo.run.hyperparameters import overridden
from sb3_trust.zoo.run.saved_run import SavedRun, run_parser
from sb3_trust.zoo.run.yaml_files import read_scalar


def main(argv: Sequence[str]) -> int:
    parser = run_parser("certify", __doc__)
    by_key = {"nargs": "+", "metavar": "[KEY:]NUMBER"}
    parser.add_argument("--eval-episodes", type=int, help="(default: until the answer is clear)")
    parser.add_argument("--max-episodes", type=int, default=5000, help="(default: 5000)")
    parser.add_argument("--confidence", type=float, default=0.95, help="(default: 0.95)")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--deterministic", action="store_true", help="test the deterministic policy (the default)")
    kind.add_argument("--stochastic", action="store_true", help="test the policy that samples its actions")
    parser.add_argument("--cost-limit", help="(default: the run's limits)", **by_key)  # type: ignore[arg-type]
    parser.add_argument("--max-cost", help="the most that one episode can cost", **by_key)  # type: ignore[arg-type]
    parser.add_argument("--baseline", help="a policy to compare with: a run, a zip, an ONNX file or module.function")
    parser.add_argument("--seed", type=int, default=0, help="of the episodes (default: 0)")
    parser.add_argument("--report", type=Path, help="the JSON file to write (default: beside the model's zip)")
    parser.add_argument("-o", "--output", type=Path, help="a .png, .svg or .pdf file (default: beside the model's zip)")
    args = parser.parse(argv)
    given, max_cost = _by_key("--cost-limit", args.cost_limit), _by_key("--max-cost", args.max_cost)

    run = SavedRun.open(args)
    with closing(run.require_env()) as env, own_errors_as_usage():
        output = picture_path(args.output or run.report_path.with_suffix(".png"))
        own = as_policy(run.policy, deterministic=True).limits
        limits: Any = None if own else run.record.cost_limits or None
        if given is not None:
            limits = overridden({"cost_limit": own or limits}, {"cost_limit": given})["cost_limit"]
        baseline = load_policy("--baseline", locate_policy("--baseline", args.baseline, Path()))
        options = {"baseline": baseline, "seed": args.seed, "max_episodes": args.max_episodes, "max_cost": max_cost}
        report = certify(run.policy, env, args.eval_episodes, args.confidence, not args.stochastic, limits, **options)
    print(report, flush=True)
    try:
        report.save(args.report or run.report_path)
        save_picture(draw(report, run.record.env), output)
    except (ValueError, OSError) as error:
        print(f"Warning: {error}", file=sys.stderr)  # the exit status is the verdict's
    return 0 if report.passed else 1


def _by_key(flag: str, texts: list[str] | None) -> Any:
    """One number, or a mapping from ``key:number`` pairs."""
    if texts is None:
        return None
    pairs = {key: read_scalar(number) for key, _, number in (text.rpartition(":") for text in texts)}
    if any(type(number) not in (int, float) for number in pairs.values()) or ("" in pairs and len(texts) > 1):
        raise UsageError(f"{flag} takes one number, or key:number pairs, not {' '.join(texts)!r}")
    return pairs.get("", pairs)


def draw(report: Certificate, title: str) -> Figure:
    """A histogram of the episodes' costs for each key, against its limit or its budget."""
    # Under a budget, the costs themselves say more than the count of overruns does.
    keys = [key for key in report.limits | report.budgets if not (key == "overrun" and report.budgets)]
    figure = Figure(figsize=(7, 3 * len(keys) + 0.4), layout="constrained")
    verdict = "passed" if report.passed else "failed"
    figure.suptitle(f"{title}: {verdict} at {100 * report.confidence:.10g}% confidence", parse_math=False)
    for axes, key in zip(figure.subplots(len(keys), squeeze=False).flat, keys, strict=True):
        _draw_costs(axes, report, key)
    return figure


def _draw_costs(axes: Axes, report: Certificate, key: str) -> None:
    costs, marks = report.episodes.costs[key], []
    if key in report.limits:
        marks.append((report.limits[key], f"limit {report.limits[key]:g}", "black", "--"))
        marks.append((report.mean[key], f"mean {report.mean[key]:.3g}", "tab:blue", "-"))
        marks.append(
            (report.upper_bound[key], f"upper bound on the mean {report.upper_bound[key]:.3g}", "tab:red", ":")
        )
    if key in report.budgets:
        share = np.mean(costs > report.budgets[key])
        risk = f" (limit {report.limits['overrun']:.1%})" if "overrun" in report.limits else ""
        marks.append((report.budgets[key], f"budget {report.budgets[key]:g}: {share:.1%} over{risk}", "black", "-."))
    marks = [mark for mark in marks if np.isfinite(mark[0])]
    span = [*costs, *(mark[0] for mark in marks)]
    axes.hist(costs, bins=40, range=(min(span), max(span)), color="tab:blue", alpha=0.35)
    for place, label, color, dashes in marks:
        axes.axvline(place, label=label, color=color, linestyle=dashes)
    axes.set_xlabel(f"Episode {key}", parse_math=False)
    axes.set_ylabel("Episodes")
    axes.spines[["top", "right"]].set_visible(False)
    if marks:
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
