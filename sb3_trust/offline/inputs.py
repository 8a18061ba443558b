"""Rows of observations and actions as the inputs of the simulator's networks."""

from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from sb3_trust.offline.columns import is_categorical, spread
from sb3_trust.offline.logs import Logs

_FADING = np.array([[1 / 4], [1 / 16], [1 / 64]], np.float32)


@dataclass(frozen=True)
class Encoder:
    """Standardises each column, and adds an indicator for each case of a column that names cases."""

    mean: np.ndarray
    scale: np.ndarray
    #: The column and the value that each indicator stands for.
    columns: np.ndarray
    values: np.ndarray

    @classmethod
    def fit(cls, space: spaces.Space, rows: np.ndarray, few: int = 0) -> "Encoder":
        """:param few: a column of a Box that has at most this many values is taken to name cases too"""
        cases = [np.unique(column) for column in rows.T]
        cases = [
            values if len(values) > 2 and (categorical or len(values) <= few) else values[:0]
            for values, categorical in zip(cases, is_categorical(space), strict=True)
        ]
        columns = np.repeat(np.arange(len(cases)), list(map(len, cases)))
        mean = rows.mean(axis=0, dtype=np.float64).astype(np.float32)
        return cls(mean, spread(rows), columns, np.concatenate(cases))

    def standard(self, rows: np.ndarray) -> np.ndarray:
        return (rows - self.mean) / self.scale

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return np.concatenate([self.standard(rows), rows[..., self.columns] == self.values], axis=-1)


@dataclass(frozen=True)
class Inputs:
    """What the simulator's networks see of a step: its observation, its action and, if they remember, the past.

    The past is (..., 6, width): the last three steps, and fading averages of the earlier ones. A short window would not
    do. The controller reacts to what is hidden, such as the weather, so its actions would get the credit for that.
    """

    obs: Encoder
    acts: Encoder
    remembers: bool

    @classmethod
    def fit(cls, logs: Logs) -> "Inputs":
        # A weekday or a month is no quantity. A Box action is one, because a policy may choose any value of it.
        obs = Encoder.fit(logs.observation_space, logs.obs, few=12)
        return cls(obs, Encoder.fit(logs.action_space, logs.acts), remembers=False)

    def of_logs(self, logs: Logs, with_action: bool = True) -> np.ndarray:
        """The inputs of every logged step."""
        past = self.first_past(logs.obs)
        for age in range(1, logs.lengths.max() if self.remembers else 0):
            before = logs.firsts[logs.lengths > age] + age - 1
            past[before + 1] = self.next_past(past[before], logs.obs[before], logs.acts[before])
        return self(logs.obs, logs.acts if with_action else np.zeros_like(logs.acts) + self.acts.mean, past)

    def __call__(self, obs: np.ndarray, acts: np.ndarray, past: np.ndarray) -> np.ndarray:
        return np.concatenate([self.obs(obs), self.acts(acts), past.reshape(*past.shape[:-2], -1)], axis=-1)

    def first_past(self, obs: np.ndarray) -> np.ndarray:
        """At an episode's start, it is as if the observation had stood still. A last column of 0 says so."""
        blank = np.zeros((*obs.shape[:-1], len(self.acts.mean) + 1), np.float32)
        step = np.concatenate([self.obs.standard(obs), blank], axis=-1)
        return step[..., None, :] * np.array([1, 1, 1, 0, 0, 0] * self.remembers, np.float32)[:, None]

    def next_past(self, past: np.ndarray, obs: np.ndarray, acts: np.ndarray) -> np.ndarray:
        if not self.remembers:
            return past
        step = np.concatenate([self.obs.standard(obs), self.acts.standard(acts), np.ones_like(obs[..., :1])], axis=-1)
        averages = past[..., 3:, :] + _FADING * (past[..., 2:3, :] - past[..., 3:, :])
        return np.concatenate([step[..., None, :], past[..., :2, :], averages], axis=-2)
