"""Flat transitions, and how they are cut into episodes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from sb3_trust._alerts import warn
from sb3_trust.demos.episode import (
    Episode,
    Observations,
    as_array,
    as_observations,
    map_obs,
    named_arrays,
    repeat_last,
    slice_obs,
)
from sb3_trust.demos.infos import read_infos
from sb3_trust.demos.readers.files import Permissions, Refusal

FLAGS = ("dones", "terminated", "truncated", "starts")
LABELS = ("episode", "env")
_ONE_VALUE_A_STEP = (*FLAGS, *LABELS, "step")

#: Names a row, given its position, as the user would look it up.
RowName = Callable[[int], str]


@dataclass
class Steps:
    """Transitions with one row a step in every field, in order or not."""

    obs: Observations
    acts: np.ndarray
    next_obs: Observations | None = None
    rews: np.ndarray | None = None
    costs: dict[str, np.ndarray] | None = None
    action_masks: np.ndarray | None = None
    infos: np.ndarray | None = None
    dones: np.ndarray | None = None
    terminated: np.ndarray | None = None
    truncated: np.ndarray | None = None
    starts: np.ndarray | None = None
    episode: np.ndarray | None = None
    env: np.ndarray | None = None
    step: np.ndarray | None = None

    @classmethod
    def of(cls, values: Mapping[str, Any], where: str) -> "Steps":
        """Steps from lists, tensors or arrays, which must agree in length and shape."""
        arrays: dict[str, Any] = {}
        for name, value in values.items():
            if name not in cls.__annotations__ or value is None:
                continue
            if name == "infos":
                # torch's default collation turns a list of infos into one dict, which says nothing of single steps.
                arrays[name] = None if isinstance(value, Mapping) else np.fromiter(value, object)
            elif name in LABELS:
                labels = np.asarray(value)
                arrays[name] = labels.astype(str) if labels.dtype == object else labels
            elif name in ("obs", "next_obs", "costs"):
                arrays[name] = as_observations(value, f"{where}: {name}")
            else:
                arrays[name] = as_array(value, f"{where}: {name}")
        if isinstance(arrays.get("costs"), np.ndarray):
            arrays["costs"] = {"cost": arrays["costs"]}
        for name in arrays.keys() & {"rews", *_ONE_VALUE_A_STEP}:
            arrays[name] = arrays[name][:, 0] if arrays[name].shape[1:] == (1,) else arrays[name]
        steps = cls(**arrays)
        steps._check(where)
        return steps

    def _check(self, where: str) -> None:
        for name, rows in self._arrays().items():
            if len(rows) != len(self.acts):
                raise Refusal(f"{where}: {name} has length {len(rows)}, but there are {len(self.acts)} acts")
            if name in _ONE_VALUE_A_STEP and rows.ndim > 1:
                raise Refusal(f"{where}: {name} must have one value a step, found steps of shape {rows.shape[1:]}")
            if name in _ONE_VALUE_A_STEP and rows.dtype.kind == "f" and np.isnan(rows).any():
                raise Refusal(f"{where}: {name} is nan at step {np.isnan(rows).argmax()}")
        if (
            self.next_obs is not None
            and Steps(self.next_obs, self.acts).layout() != Steps(self.obs, self.acts).layout()
        ):
            raise Refusal(f"{where}: obs and next_obs differ in shape: {self.layout()}")

    def layout(self) -> dict[str, tuple[int, ...]]:
        """The shape of one step, for every array but the infos."""
        return {name: array.shape[1:] for name, array in self._arrays().items() if name != "infos"}

    def present(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def _arrays(self) -> dict[str, np.ndarray]:
        return {
            key: array for name, value in self.present().items() for key, array in named_arrays(value, name).items()
        }

    @property
    def marks_episodes(self) -> bool:
        """Whether anything tells which steps follow one another."""
        return not self.present().keys().isdisjoint({"next_obs", "episode", "step", *FLAGS})


def join_steps(batches: list[Steps]) -> Steps:
    """Concatenate batches that have the same fields."""
    first = batches[0]
    if len(batches) == 1:
        return first
    for index, batch in enumerate(batches):
        if batch.layout() != first.layout():
            raise ValueError(f"batch {index} has the fields {batch.layout()}, but batch 0 has {first.layout()}")
    filled = [
        replace(batch, infos=np.full(len(batch.acts), None)) if batch.infos is None else batch for batch in batches
    ]
    arrays: dict[str, Any] = {
        name: map_obs(lambda *parts: np.concatenate(parts), *(getattr(batch, name) for batch in filled))
        for name in filled[0].present()
    }
    return Steps(**arrays)


def split_log(steps: Steps, permissions: Permissions | None, row_name: RowName = "step {}".format) -> list[Episode]:
    """Cut a log, whose rows are in the order of time, into episodes."""
    if not steps.marks_episodes and len(steps.acts) > 1:
        warn(
            "Nothing in the demonstrations marks where an episode ends, so they are read as one unfinished episode. "
            "If there are several, add a done or an episode column.",
        )
    return split_steps(steps, permissions, row_name)


def split_steps(
    steps: Steps, permissions: Permissions | None, row_name: RowName = "step {}".format, singly: bool = False
) -> list[Episode]:
    """Cut transitions wherever an episode ends, or a step is known not to follow the one before.

    :param permissions: limits the number of episodes that a file may unpack to
    :param singly: whether every step is a fragment of its own, because their order is not known
    """
    if len(steps.acts) == 0:
        return []
    if singly and permissions is not None:
        permissions.reserve_episodes(len(steps.acts))
        permissions = None
    steps, cuts = _in_order(steps, row_name)
    flags = {name: value.astype(bool) for name, value in steps.present().items() if name in FLAGS}
    if "starts" in flags:
        flags["starts"] = np.append(flags["starts"][1:], True)
    # Without flags, a new episode number says that the episode before has ended.
    ended = np.any(list(flags.values()), axis=0) if flags else cuts & (steps.episode is not None)
    cuts = cuts | ended | singly
    if steps.next_obs is not None:
        following = named_arrays(steps.next_obs)
        for name, array in named_arrays(steps.obs).items():
            cuts[:-1] |= (following[name][:-1] != array[1:]).any(axis=tuple(range(1, array.ndim)))
    if permissions is not None:
        permissions.reserve_episodes(int(np.count_nonzero(cuts)))

    episodes = []
    for index, (start, stop) in enumerate(pairwise([0, *(np.flatnonzero(cuts) + 1).tolist()])):
        fields = read_infos(None if steps.infos is None else steps.infos[start:stop], f"episode {index}")
        if "truncated" in flags:
            # A true end that falls on the time limit is still a true end.
            fields["truncated"] = bool(flags["truncated"][stop - 1] > flags.get("terminated", ~ended)[stop - 1])
        for name in ("rews", "costs", "action_masks"):
            if getattr(steps, name) is not None:
                fields[name] = slice_obs(getattr(steps, name), start, stop)
        obs = slice_obs(steps.obs, start, stop)
        if steps.next_obs is None:
            obs, fields["has_final_obs"] = repeat_last(obs), False
        else:
            obs = map_obs(lambda *parts: np.concatenate(parts), obs, slice_obs(steps.next_obs, stop - 1, stop))
        episodes.append(Episode(obs, steps.acts[start:stop], terminal=bool(ended[stop - 1]), **fields))
    return episodes


def _in_order(steps: Steps, row_name: RowName) -> tuple[Steps, np.ndarray]:
    """The steps with each episode's rows together and in order, and which rows are the last of their run."""
    groups = np.zeros(len(steps.acts), np.int64)
    for labels in (steps.env, steps.episode):
        if labels is not None:
            numbers = _number_by_first_row(labels)
            groups = _number_by_first_row(groups * (numbers.max() + 1) + numbers)
    order = np.argsort(groups, kind="stable")
    last = np.append(np.diff(groups[order]) != 0, True)

    # A "timestep" that never changes is the length of a step, not its number.
    if steps.step is not None and steps.step.min() < steps.step.max():
        counter = steps.step[order]
        falls = np.flatnonzero((counter[1:] <= counter[:-1]) & ~last[:-1])
        if len(falls):
            by_step = np.lexsort((steps.step, groups))
            if (np.diff(steps.step[by_step]) != 0)[~last[:-1]].all():
                order = by_step
            elif (restarts := counter[falls + 1] == counter.min()).all():
                last[falls] = True
            else:
                row = int(order[falls[restarts.argmin()] + 1])
                raise Refusal(
                    f"{row_name(row)}: the step number {steps.step[row]:g} neither follows the one before nor starts "
                    "an episode. If episodes are interleaved, give each its own value in an episode column."
                )
    if (np.diff(order) < 0).any():
        arrays: dict[str, Any] = {name: map_obs(lambda a: a[order], value) for name, value in steps.present().items()}
        steps = Steps(**arrays)
    return steps, last


def _number_by_first_row(labels: np.ndarray) -> np.ndarray:
    """The labels as 0, 1, ..., in the order in which they first appear."""
    heads = np.flatnonzero(np.append(True, labels[1:] != labels[:-1]))
    _, first, inverse = np.unique(labels[heads], return_index=True, return_inverse=True)
    return first.argsort().argsort()[inverse].repeat(np.diff(heads, append=len(labels)))
