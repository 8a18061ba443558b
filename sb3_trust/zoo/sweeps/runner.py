"""The process that trains for a Dask worker. Each line of its input names a scratch folder that holds a job."""

import argparse
import dataclasses
import json
import os
import pickle
import queue
import signal
import sys
import threading
import time
import traceback
import warnings
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_trust.storage.files import atomic_write
from sb3_trust.zoo.errors import describe
from sb3_trust.zoo.registry import add_algorithms
from sb3_trust.zoo.run.flags import check_names, train_with
from sb3_trust.zoo.run.manager import Manager
from sb3_trust.zoo.run.records import RunRecord
from sb3_trust.zoo.run.verdict import describe_verdict
from sb3_trust.zoo.sweeps.worker import JOB, OUTCOME, OUTPUT, PROGRESS, RUN

#: Where in a run's folder its TensorBoard events travel.
TENSORBOARD = "tensorboard"


@dataclasses.dataclass
class Job:
    """One run, resolved by the caller so that the worker needs none of the caller's files."""

    args: argparse.Namespace
    entry_name: str
    entry: dict[str, Any]
    record: RunRecord
    demonstrations: Any = None


def _train(scratch: Path) -> RunRecord:
    job = pickle.loads((scratch / JOB).read_bytes())

    class ScratchManager(Manager):
        def resolve_entry(self) -> tuple[str, dict[str, Any]]:
            return job.entry_name, job.entry

        def record_of(self, entry: dict[str, Any]) -> RunRecord:
            return job.record

        def _new_folder(self) -> Path:
            self.tensorboard_log = self.tensorboard_log and str(scratch / RUN / TENSORBOARD)
            return scratch / RUN

        def _preprocess_hyperparams(self, hyperparams: dict[str, Any]) -> Any:
            if job.demonstrations is not None:
                hyperparams["demonstrations"] = job.demonstrations
            return super()._preprocess_hyperparams(hyperparams)

        def learn(self, model: BaseAlgorithm) -> None:
            stop = threading.Event()
            threading.Thread(target=_report_progress, args=(model, scratch / PROGRESS, stop), daemon=True).start()
            try:
                super().learn(model)
            finally:
                stop.set()

    check_names([job.args.algo], [job.args.env], job.args.gym_packages)
    train_with(job.args, ScratchManager)
    if not job.record.finished:
        raise RuntimeError("training was interrupted")
    return job.record


def _attempt(scratch: Path) -> dict[str, Any]:
    """The run's error, and its warnings: one such as "the env reports no cost" must not stay in a file."""
    error = verdict = None
    with warnings.catch_warnings(record=True) as caught:
        try:
            verdict = _train(scratch).verdict
        except (Exception, SystemExit) as failure:
            traceback.print_exc()
            error = describe(failure)
    for each in caught:
        warnings.showwarning(each.message, each.category, each.filename, each.lineno)
    shown = [str(each.message) for each in caught if issubclass(each.category, UserWarning)]
    return {"error": error, "warnings": shown, "verdict": verdict and describe_verdict(verdict)}


def _report_progress(model: BaseAlgorithm, path: Path, stop: threading.Event) -> None:
    while not stop.is_set():
        path.write_text(str(model.num_timesteps))
        time.sleep(1)


def _read_folders(descriptor: int, folders: queue.SimpleQueue) -> None:
    for line in open(descriptor):  # noqa: SIM115
        folders.put(Path(json.loads(line)))
    # The worker is gone or has let this process go, so nobody could receive a run in progress.
    os._exit(0)


def _serve() -> None:
    # Ctrl-C in the terminal is for the sweep: RL Zoo would take it for the end of training.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    folders: queue.SimpleQueue[Path] = queue.SimpleQueue()
    threading.Thread(target=_read_folders, args=(sys.stdin.fileno(), folders), daemon=True).start()
    add_algorithms()
    while scratch := folders.get():
        with (scratch / OUTPUT).open("ab") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        outcome = _attempt(scratch)
        with atomic_write(scratch / OUTCOME) as file:
            file.write(json.dumps(outcome).encode())


if __name__ == "__main__":
    _serve()
