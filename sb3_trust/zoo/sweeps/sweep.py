"""Train algorithms x envs x seeds on a Dask cluster. Flags other than the sweep's own are those of `train`."""

import argparse
import copy
import dataclasses
import itertools
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from sb3_trust.demos import load_demonstrations
from sb3_trust.zoo.errors import UsageError
from sb3_trust.zoo.run.config_files import demonstration_paths
from sb3_trust.zoo.run.flags import check_names, check_training_flags, training_parser
from sb3_trust.zoo.run.manager import Manager
from sb3_trust.zoo.run.records import RECORD_NAME, RunRecord
from sb3_trust.zoo.sweeps.cluster import connect, run_tasks
from sb3_trust.zoo.sweeps.dispatch import SchedulerLost, Task
from sb3_trust.zoo.sweeps.runner import Job
from sb3_trust.zoo.sweeps.storing import require_storable, store

#: The flags of `train` that have no meaning in a sweep.
_REFUSED = {"optimize_hyperparameters": "-optimize", "trained_agent": "--trained-agent", "uuid": "--uuid"}


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = training_parser("sweep", __doc__)
    parser.add_argument("--algo", nargs="+", required=True, help="algorithms, by their names in `train`")
    parser.add_argument("--env", nargs="+", required=True, help="environment ids")
    parser.add_argument("--seeds", "--seed", nargs="+", type=int, default=[1, 2, 3], help="(default: 1 2 3)")
    parser.add_argument("--workers", type=int, help="runs at a time on the local cluster (default: one a core)")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="use an existing Dask cluster: tcp://host:port")
    args = parser.parse(argv)
    for name, flag in _REFUSED.items():
        if getattr(args, name):
            raise UsageError(f"{flag} is for `sb3-trust train`, not for a sweep")
    if bad := [seed for seed in args.seeds if seed not in range(2**32)]:
        raise UsageError(f"--seeds has {bad[0]}, but a seed must be from 0 to 2**32 - 1")
    if args.workers is not None and args.scheduler:
        raise UsageError("--workers sizes the local cluster, and cannot go with --scheduler")
    if args.workers is not None and args.workers < 1:
        raise UsageError(f"--workers must be at least 1, not {args.workers}")
    check_names(args.algo, args.env, args.gym_packages)
    check_training_flags(args, here=not args.scheduler)
    return args


def _plan(args: argparse.Namespace) -> Iterator[Job]:
    """Every run of the sweep. A mistake in a file stops it here, before anything trains."""
    flags = {name: value for name, value in vars(args).items() if name not in ("seeds", "workers", "scheduler")}
    for algo, env in itertools.product(dict.fromkeys(args.algo), dict.fromkeys(args.env)):
        shared = {name: flags[name] for name in ("n_timesteps", "env_kwargs", "storage", "study_name", "trial_id")}
        manager = Manager(
            args, algo, env, args.log_folder, hyperparams=args.hyperparams, config=args.conf_file, **shared
        )
        name, entry = manager.resolve_entry()
        record = manager.record_of(entry)
        for seed in dict.fromkeys(args.seeds):
            run_args = argparse.Namespace(**flags | {"algo": algo, "env": env, "seed": seed, "progress": False})
            yield Job(run_args, name, entry, dataclasses.replace(copy.deepcopy(record), seed=seed))


def _finished(jobs: list[Job], folder: Path) -> list[RunRecord | None]:
    """For each job, the record of a finished run that it would repeat."""
    records = [RunRecord.read(path.parent) for path in sorted(folder.glob(f"[!.]*/*/{RECORD_NAME}"))]
    finished = {record.identity: record for record in records if record.finished}
    return [finished.get(job.record.identity) for job in jobs]


def _summary(records: list[RunRecord | None]) -> str:
    verdicts = [record.verdict["within_limits"] for record in records if record and record.verdict]
    summary = f"{sum(map(bool, records))} of {len(records)} runs finished"
    return summary + f"; {sum(verdicts)} of {len(verdicts)} with cost limits ended within them" * bool(verdicts)


def _tasks(jobs: list[Job]) -> Iterator[Task]:
    loaded: dict[tuple[Path, ...], object] = {(): None}
    for job in jobs:
        if (paths := tuple(demonstration_paths(job.entry))) not in loaded:
            try:
                loaded[paths] = load_demonstrations(list(paths))
            except ValueError as error:
                raise UsageError(str(error)) from error
        name = f"{job.args.algo} {job.args.env} seed {job.args.seed}"
        yield Task(name, dataclasses.replace(job, demonstrations=loaded[paths]), job.entry["n_timesteps"])


def main(argv: Sequence[str]) -> int:
    args = _parse(argv)
    folder, jobs = Path(args.log_folder), list(_plan(args))
    tasks = list(_tasks([job for job, record in zip(jobs, _finished(jobs, folder), strict=True) if record is None]))
    for task in tasks:
        require_storable(task.job)
    print(f"{len(jobs)} runs: {len(jobs) - len(tasks)} already finished in {folder}, {len(tasks)} to do", flush=True)
    command, failed = shlex.join(["sb3-trust", "sweep", *argv]), []
    try:
        if tasks:
            with connect(args.scheduler, args.workers, len(tasks)) as client:
                failed = run_tasks(client, tasks, lambda job, outcome: store(job, outcome, command))
    except (KeyboardInterrupt, SchedulerLost) as error:
        opening = "Lost the scheduler" if isinstance(error, SchedulerLost) else "Stopped"
        left = _finished(jobs, folder).count(None)
        print(f"{opening}, with {left} runs left. The same command resumes.", file=sys.stderr)
        return 1 if isinstance(error, SchedulerLost) else 130
    if failed:
        print(f"Failed: {'; '.join(failed)}. The same command tries them again.", file=sys.stderr)
    print(_summary(_finished(jobs, folder)), flush=True)
    return 1 if failed else 0
