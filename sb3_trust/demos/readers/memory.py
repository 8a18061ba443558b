"""Objects in memory: episodes, flat transitions, batches of transitions, and one dict a step."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from sb3_trust._alerts import warn
from sb3_trust.demos.episode import is_scalar, without_dict_obs
from sb3_trust.demos.files import Refusal
from sb3_trust.demos.names import Columns, Layout
from sb3_trust.demos.steps import CLOCKS, FLAGS, Steps
from sb3_trust.ops.observations import obs_parts

Fields = dict[str, Any]

#: Keys beside those that a `Layout` finds.
OTHER_KEYS = ("infos", "terminal", "has_final_obs")
#: As single values, these say how a whole episode ended.
_ENDING = ("terminal", "terminated", "truncated", "has_final_obs")
#: The attributes of imitation's, Minari's and d3rlpy's classes, and of ours.
_ATTRIBUTES = (
    *("obs", "acts", "next_obs", "rews", "rew", "dones", "costs", "action_masks", "terminated", "truncated"),
    *("observations", "actions", "rewards", "terminations", "truncations", "terminals", "timeouts", *OTHER_KEYS),
)


def read_objects(source: Any, columns: Columns = None) -> Iterator[Steps]:
    """Read one episode or batch of steps, or an iterable of episodes, of batches or of single steps."""
    # imitation's Transitions is itself a sequence, so look for the fields before iterating.
    alone = isinstance(source, Mapping) or hasattr(source, "acts") or hasattr(source, "actions")
    if not alone and not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
        raise Refusal(f"expected a path or a sequence of episodes as demonstrations, got {type(source).__name__}")
    items, reader = [source] if alone else list(source), _FieldReader(columns)
    batches = [reader.fields(item, index) for index, item in enumerate(items)]
    if not items:
        return
    is_steps = isinstance(items[0], Mapping) and (is_scalar(batches[0]["acts"]) if alone else is_step(*reader.first))
    reader.warn_of_unused(is_steps)
    for index, fields in enumerate(batches):  # sets that are joined may differ in this, but one source may not
        if ("rews" in fields) != ("rews" in batches[0]) and not is_steps:
            raise Refusal(f"episode {index} has the fields {list(fields)}, but episode 0 has {list(batches[0])}")
    if is_steps:
        yield Steps.of(_transposed(batches), "the steps")
    elif reader.has_imitation_names and all(map(_is_flat, items, batches)):
        yield Steps.joined(batches)
    elif alone and _is_flat({}, batches[0]) and _extra_obs(batches[0]) == 0:
        yield Steps.of(batches[0], "the arrays")
    else:
        yield from (_run(fields, index, not reader.has_imitation_names) for index, fields in enumerate(batches))


def read_runs(items: Iterable[Any], columns: Columns = None, first: int = 0) -> Iterator[Steps]:
    """Read objects or dicts that each hold an episode. Their arrays are not copied."""
    reader = _FieldReader(columns)
    for index, item in enumerate(items, first):
        yield _run(reader.fields(item, index), index, not reader.has_imitation_names)


def is_step(layout: Layout, values: Mapping[Any, Any]) -> bool:
    """Whether a dict or a table's row is one step, and not a run of steps. How many there are never matters.

    An action that is a vector looks like a run of actions, so the other fields must tell.
    """
    try:
        fields = layout.gather(values.__getitem__)
        obs, acts = np.shape(obs_parts(without_dict_obs(fields["obs"]))[0]), np.shape(fields["acts"])
    except (ValueError, RuntimeError, IndexError):  # no regular arrays, which the reader of episodes will explain
        return "dones" in layout.fields
    singles = {name for name, value in fields.items() if is_scalar(value)}
    if not (acts and obs) or (isinstance(layout.fields["acts"], list) and len(acts) == 1):
        return True
    if "has_final_obs" in values or np.ndim(values.get("infos", 0)) or not singles >= fields.keys() & {"rews", *FLAGS}:
        return False
    says_step, extra = (
        "next_obs" in fields or not singles.isdisjoint({"rews", "dones", "step", "time"}),
        obs[0] - acts[0],
    )
    if extra not in (0, 1):
        return says_step or (len(acts) == 1 and len(obs) in (1, 3) and "terminal" not in values)
    if len(obs) > 1 or len(acts) > 1:
        return False
    # Two vectors of nearly the same length could also be a run of single numbers.
    has_floats = [np.asarray(obs_parts(fields[name])[0]).dtype.kind == "f" for name in ("obs", "acts")]
    if says_step or not _has_imitation_names(layout):
        return has_floats[0] or (says_step and extra == 0)
    return has_floats[1] and "terminal" not in values and (extra == 0 or "episode" in singles)


def _has_imitation_names(layout: Layout) -> bool:
    return (layout.fields["obs"], layout.fields["acts"]) == ("obs", "acts")


class _FieldReader:
    """Gives the fields of objects and dicts under our names."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        #: For each set of keys met: its layout, and the first item that had it.
        self._layouts: dict[tuple, tuple[Layout, Mapping]] = {}
        self.has_imitation_names = True

    @property
    def first(self) -> tuple[Layout, Mapping]:
        return next(iter(self._layouts.values()))

    def fields(self, item: Any, index: int) -> Fields:
        if type(item).__name__ == "EpisodeData" and isinstance(item.observations, tuple):
            raise Refusal(f"episode {index}: its observations are those of a Tuple space, which is not supported")
        values = item if isinstance(item, Mapping) else {n: getattr(item, n) for n in _ATTRIBUTES if hasattr(item, n)}
        if (keys := tuple(values)) not in self._layouts:
            self._layouts[keys] = Layout(keys, self._columns), values
        layout = self._layouts[keys][0]
        fields = layout.gather(values.__getitem__) | {key: values[key] for key in OTHER_KEYS if key in keys}
        if layout.fields.get("terminated") == "terminal":  # as one value it is imitation's, true at a time limit too
            del fields["terminated" if is_scalar(fields["terminal"]) else "terminal"]
        for name in ("obs", "acts"):
            if fields.get(name) is None:
                found = f"the keys {list(item)}" if isinstance(item, Mapping) else f"a {type(item).__name__}"
                raise Refusal(
                    f"episode {index} has no {name}: expected an object or dict with obs and acts, found {found}"
                )
        self.has_imitation_names &= _has_imitation_names(layout)
        return {name: without_dict_obs(value) for name, value in fields.items() if value is not None}

    def warn_of_unused(self, is_steps: bool) -> None:
        for layout, values in self._layouts.values():
            n_steps = None if is_steps else _length(values[layout.used("acts")[0]])
            layout.warn_of_unused(partial(_looks_like_data, values, n_steps), OTHER_KEYS)


def _looks_like_data(values: Mapping, n_steps: float | None, name: Any) -> bool:
    with suppress(ValueError, TypeError, RuntimeError, KeyError):  # not an array at all
        if n_steps is None or len(values[name]) - n_steps in (0, 1):
            return np.asarray(values[name] if n_steps is None else values[name][:1]).dtype.kind in "biuf"
    return False


def _transposed(steps: list[Fields]) -> Fields:
    """One list a field, from one dict a step."""
    names = steps[0].keys() - {"infos"}
    for index, fields in enumerate(steps):
        if fields.keys() - {"infos"} != names:
            raise Refusal(f"step {index} has the fields {list(fields)}, but step 0 has {list(steps[0])}")
    lists = {name: [fields.get(name) for fields in steps] for name in (*names, "infos")}
    return {"terminated": lists.pop("terminal"), **lists} if "terminal" in lists else lists


def _length(value: Any) -> float:
    """The number of rows, or NaN where there is no such number."""
    parts = value.values() if isinstance(value, Mapping) else [value]
    lengths = {len(part) if hasattr(part, "__len__") and not is_scalar(part) else np.nan for part in parts}
    return lengths.pop() if len(lengths) == 1 else np.nan


def _extra_obs(fields: Fields) -> float:
    return _length(fields["obs"]) - _length(fields["acts"])


def _is_flat(item: Any, fields: Fields) -> bool:
    """Whether the item is flat transitions, with as many observations as actions, rather than an episode."""
    if "next_obs" in fields or type(item).__name__ == "TransitionsMinimal":
        return True
    is_episode = any(is_scalar(fields.get(name)) for name in _ENDING) and not np.ndim(fields.get("episode", 0))
    return isinstance(item, Mapping) and not is_episode and _extra_obs(fields) == 0


def _run(fields: Fields, index: int, may_lack_final_obs: bool) -> Steps:
    """One item. It is usually one episode, but several if its own flags or episode numbers say so."""
    where, ending = f"episode {index}", {}
    for name in _ENDING:
        if is_scalar(flag := fields.get(name)):
            if flag not in (0, 1):
                raise Refusal(f"{where}: {name} must be one True or False for the whole episode, got {flag!r:.60}")
            ending[name] = bool(flag)
    if "terminated" in ending:  # d3rlpy's flag: an episode that did not terminate ran out of time
        terminated = ending.pop("terminated")
        truncated = ending.get("truncated", True) and not terminated
        ending = {"terminal": terminated or truncated, **ending, "truncated": truncated}
    if _extra_obs(fields) == 1:
        # Some loggers add a row for the reset and some for the end, so it is not known which row is the extra one.
        unused = {name for name, value in fields.items() if _length(value) == _length(fields["obs"])} - {"obs", "infos"}
        fields = {name: value for name, value in fields.items() if name not in unused}
        if lost := sorted(unused - {*CLOCKS}):
            warn(f"The demonstrations' {lost} have one row more than acts, and are not used.")
    may_lack_final_obs |= ending.get("has_final_obs") is False or not fields.keys().isdisjoint({"next_obs", "dones"})
    return Steps.of(fields, where, int(not (may_lack_final_obs and _extra_obs(fields) == 0)), ending=ending)
