"""Costs in a run's folder: each episode's in the monitor files, and each update's in ``updates.csv``."""

import csv
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium as gym
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import unwrap_wrapper
from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_trust.core.costs import read_cost
from sb3_trust.zoo.run.verdict import constraints_of

#: A cost's column is named like its array in ``evaluations.npz``.
COST_PREFIX = "costs_"
UPDATES_NAME = "updates.csv"


class _HeldRows:
    """Stands in for a monitor's writer, and holds each row back until its costs are known."""

    def __init__(self) -> None:
        self.rows: list[dict[str, float]] = []

    def write_row(self, row: dict[str, float]) -> None:
        self.rows.append(row)

    def close(self) -> None:
        pass


class CostColumns(gym.Wrapper):
    """Adds each episode's costs to the file of the ``Monitor`` within.

    RL Zoo puts the monitor inside a file's ``env_wrapper``, where it cannot see a cost that a wrapper adds. A cost gets
    its column when it is first reported, so the file of an env without costs stays as RL Zoo writes it.
    """

    def __init__(self, env: gym.Env, keys: Iterable[str]):
        super().__init__(env)
        monitor = unwrap_wrapper(env, Monitor)
        assert isinstance(monitor, Monitor) and monitor.results_writer is not None
        self._writer = monitor.results_writer
        monitor.results_writer = stand_in = _HeldRows()  # type: ignore[assignment]
        self._held = stand_in.rows
        self._columns = {key: COST_PREFIX + key for key in keys}
        self._totals: dict[str, float] = {}

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(**kwargs)
        self._write_held_rows()
        return result

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        result = self.env.step(action)
        info = result[4]
        for key, column in self._columns.items():
            if key in info:
                self._totals[column] = self._totals.get(column, 0.0) + read_cost(info, key)
        if self._held:
            self._write_held_rows()
        return result

    def close(self) -> None:
        super().close()
        self._writer.close()

    def _write_held_rows(self) -> None:
        while self._held:
            if new := [column for column in self._totals if column not in self._writer.logger.fieldnames]:
                self._add_columns(new)
            self._writer.write_row(self._held.pop(0) | self._totals)
            self._totals = dict.fromkeys(self._totals, 0.0)

    def _add_columns(self, columns: list[str]) -> None:
        self._writer.close()
        path = self._writer.file_handler.name
        with open(path, newline="") as file:
            header, rows = json.loads(file.readline()[1:]), list(csv.DictReader(file))
        self._writer = ResultsWriter(path, header, extra_keys=(*list(self._writer.logger.fieldnames)[3:], *columns))
        for row in rows:
            self._writer.logger.writerow(row | dict.fromkeys(columns, 0.0))


class UpdateLog(BaseCallback):
    """Writes, for each update and cost, the limit and the algorithm's estimate of the episode cost.

    An on-policy baseline estimates nothing, so its rows mark where its updates fell.

    :param limits: the limits to hold a baseline against; a constrained model has its own
    """

    def __init__(self, folder: Path, limits: Mapping[str, float]):
        super().__init__()
        self._path, self._limits = folder / UPDATES_NAME, limits
        self._written: object = None
        #: Whether training came to its end. RL Zoo saves a model that Ctrl-C stopped as if it had.
        self.completed = False

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        self.completed = True

    def _on_rollout_end(self) -> None:
        if (constraints := constraints_of(self.model)) is not None:
            # An off-policy learner has many rollouts to each estimate.
            latest = getattr(constraints, "estimate", None)
            if latest is not None and latest is not self._written:
                self._written = latest
                self._write(constraints.limits, latest.per_episode.tolist())
        elif self._limits and isinstance(getattr(self.model, "learner", self.model), OnPolicyAlgorithm):
            self._write(self._limits, [None] * len(self._limits))

    def _write(self, limits: Mapping[str, float], estimates: list[Any]) -> None:
        is_new = not self._path.exists()
        with self._path.open("a", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            if is_new:
                writer.writerow(("timesteps", "column", "estimate", "limit"))
            for (key, limit), estimate in zip(limits.items(), estimates, strict=True):
                writer.writerow((self.model.num_timesteps, COST_PREFIX + key, estimate, limit))
