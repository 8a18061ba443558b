"""Reading a log folder's runs, and grouping those that differ only by their seed."""

import dataclasses
import json
import sys
import zipfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd

from sb3_trust.constraints import Verdict
from sb3_trust.zoo.errors import UsageError, describe
from sb3_trust.zoo.run.cost_logs import COST_PREFIX, UPDATES_NAME
from sb3_trust.zoo.run.records import RECORD_NAME, RunRecord

#: The return's column, as the monitor files name it.
RETURN = "r"
_FINAL_SHARE = 0.1


@dataclasses.dataclass
class Run:
    """A finished run.

    :param episodes: a row an episode: ``timesteps`` at its end, its ``task``, its return and its costs
    :param evaluated: whether those are evaluation episodes rather than training ones
    :param updates: a row for each update and cost: ``timesteps``, ``column``, ``estimate`` and ``limit``
    """

    record: RunRecord
    episodes: pd.DataFrame
    evaluated: bool
    updates: pd.DataFrame

    def final(self, column: str) -> float:
        """The mean in the last evaluation, or in the last tenth of training. Tasks weigh alike."""
        if column not in self.episodes:
            return np.nan
        last = self.episodes.groupby("task").timesteps.transform("max")
        start = last if self.evaluated else last.clip(upper=(1 - _FINAL_SHARE) * self.record.timesteps + 1)
        return self.episodes[self.episodes.timesteps >= start].groupby("task")[column].mean().mean()

    def curve(self, column: str, edges: np.ndarray) -> np.ndarray:
        """The mean over the episodes that end up to each edge. A stretch in which none ends keeps the earlier mean."""
        if column not in self.episodes or self.episodes.empty:
            return np.full(len(edges), np.nan)
        stretch = np.searchsorted(edges, self.episodes.timesteps).clip(max=len(edges) - 1)
        means = self.episodes.groupby([stretch, "task"])[column].mean().unstack()
        return means.reindex(range(len(edges))).ffill().mean(axis=1, skipna=False).to_numpy()

    def verdict(self, key: str) -> Verdict:
        """A limited cost at the end: as training judged it, or else as these episodes show it."""
        judged = self.record.verdict
        if judged and key in judged["costs"] and not self.evaluated:
            return Verdict(**judged["costs"][key])
        return Verdict(self.final(COST_PREFIX + key), 0.0, self.record.cost_limits[key])

    def final_cost(self, key: str) -> float:
        """The figure that ``verdict`` rests on, if the cost is limited."""
        return self.verdict(key).cost if key in self.record.cost_limits else self.final(COST_PREFIX + key)

    def share_over_limit(self, after: float = 0.0) -> float:
        """The share of updates at which some cost was over its limit, among those after a share of the training."""
        updates = self.updates.dropna(subset="estimate")
        updates = updates[updates.timesteps > after * self.record.timesteps]
        return (updates.estimate > updates.limit).groupby(updates.timesteps).any().astype(float).mean()


@dataclasses.dataclass
class Group:
    """The runs of one algorithm with the same settings on one env."""

    env: str
    algo: str
    label: str
    runs: list[Run]

    @property
    def cost_keys(self) -> list[str]:
        columns = dict.fromkeys(column for run in self.runs for column in run.episodes)
        return [column.removeprefix(COST_PREFIX) for column in columns if column.startswith(COST_PREFIX)]


def read_groups(folder: Path, evaluated: bool = False) -> list[Group]:
    """The finished runs anywhere under a folder. Of runs that repeat one another, the newest counts.

    :param evaluated: whether to read evaluation episodes. A run without training episodes gives those anyway.
    """
    files = [*folder.rglob(RECORD_NAME), *folder.rglob("*.monitor.csv")]
    folders = {file.parent for file in files if not any(part[0] == "." for part in file.relative_to(folder).parts[:-2])}
    newest: dict[object, Run] = {}
    # By run number: Env_9 comes before Env_10.
    for run_folder in sorted(folders, key=lambda path: (len(path.name), path)):
        try:
            run = _read_run(run_folder, evaluated)
        except UsageError:
            raise
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise UsageError(f"the logs in {run_folder} are damaged: {describe(error)}") from error
        if run is None:
            print(f"Skipping {run_folder}: it has not finished", file=sys.stderr)
        else:
            newest[run_folder if run.record.seed is None else run.record.identity] = run

    variants: dict[tuple[str, str], dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in newest.values():
        variants[run.record.env, run.record.algo][run.record.identity[-1]].append(run)
    return [
        Group(
            env, algo, _label(algo, runs[0].record.variant, [each[0].record.variant for each in alike.values()]), runs
        )
        for (env, algo), alike in sorted(variants.items())
        for runs in alike.values()
    ]


def _label(algo: str, settings: dict, all_settings: list[dict]) -> str:
    keys = sorted(
        {key for other in all_settings for key in other if key not in settings or other[key] != settings[key]}
        | {key for key in settings if any(key not in other for other in all_settings)}
    )
    differences = ", ".join(f"{key}={settings.get(key, 'default')}" for key in keys)
    return f"{algo} ({differences})" if differences else algo


def _read_run(folder: Path, evaluated: bool) -> Run | None:
    monitors = sorted(folder.glob("*.monitor.csv"))
    record = RunRecord.read(folder) if (folder / RECORD_NAME).exists() else _record_of_plain_run(folder, monitors[0])
    if not record.finished:
        return None
    training = _training_episodes(monitors, record)
    record.timesteps = record.timesteps or int(max(training.timesteps, default=0))
    evaluated = evaluated or training.empty
    episodes = _evaluation_episodes(folder, record) if evaluated else training
    return Run(record, episodes, evaluated, _updates(folder, training))


def _record_of_plain_run(folder: Path, monitor: Path) -> RunRecord:
    """What can be told of a run that RL Zoo made alone. Its seed is in a file that only an unsafe loader reads."""
    with monitor.open() as file:
        env = json.loads(file.readline()[1:])["env_id"]
    saved = (folder / f"{env.replace('/', '-')}.zip").exists()
    return RunRecord(folder.resolve().parent.name, env, seed=None, settings={}, finished=saved)


def _training_episodes(monitors: list[Path], record: RunRecord) -> pd.DataFrame:
    frames = [pd.DataFrame({"timesteps": [], "task": [], RETURN: []})]
    for index, monitor in enumerate(monitors):
        frame = pd.read_csv(monitor, skiprows=1)
        frame = frame[[RETURN, "l", *(column for column in frame if column.startswith(COST_PREFIX))]].astype(float)
        # The envs step together, so each has taken an equal share of the steps.
        frame["timesteps"] = frame.pop("l").cumsum() * len(monitors)
        frames.append(frame.assign(task=index if "tasks" in record.settings else 0))
    episodes = pd.concat(frames, ignore_index=True)
    # An env that never reported a cost has no column for it, and paid none.
    costs = {*(COST_PREFIX + key for key in record.cost_limits), *episodes.filter(regex=f"^{COST_PREFIX}")}
    return episodes.assign(
        **{column: episodes[column].fillna(0.0) if column in episodes else 0.0 for column in sorted(costs)}
    )


def _evaluation_episodes(folder: Path, record: RunRecord) -> pd.DataFrame:
    frames = [pd.DataFrame({"timesteps": [], RETURN: []})]
    if (path := folder / "evaluations.npz").exists():
        with np.load(path) as arrays:
            columns = {name: arrays[name].ravel() for name in arrays if name.startswith(COST_PREFIX)}
            timesteps = np.repeat(arrays["timesteps"], arrays["results"].shape[1])
            frame = pd.DataFrame({"timesteps": timesteps, RETURN: arrays["results"].ravel(), **columns})
        # An evaluation at the last step precedes the last update, and so gives way to the final one.
        frames.append(frame[frame.timesteps < record.timesteps] if record.evaluation else frame)
    if final := record.evaluation:
        columns = {COST_PREFIX + key: values for key, values in final["costs"].items()}
        frames.append(pd.DataFrame({"timesteps": record.timesteps, RETURN: final["returns"], **columns}))
    return pd.concat(frames, ignore_index=True).assign(task=0)


def _updates(folder: Path, training: pd.DataFrame) -> pd.DataFrame:
    if not (folder / UPDATES_NAME).exists():
        return pd.DataFrame({"timesteps": [], "column": [], "estimate": [], "limit": []})
    updates = pd.read_csv(folder / UPDATES_NAME)
    for column, rows in updates.groupby("column"):
        if rows.estimate.isna().all() and column in training:
            # A baseline's estimate is the mean cost of the episodes that ended in the update's rollout.
            means = training.groupby(np.searchsorted(rows.timesteps, training.timesteps))[column].mean()
            updates.loc[rows.index, "estimate"] = means.reindex(range(len(rows))).to_numpy()
    return updates
