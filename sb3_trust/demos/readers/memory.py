"""Objects in memory: episodes, flat transitions, batches of transitions, and one dict a step."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from sb3_trust._alerts import warn
from sb3_trust.demos.episode import (
    Episode,
    as_array,
    as_observations,
    named_arrays,
    repeat_last,
    slice_obs,
    without_dict_obs,
)
from sb3_trust.demos.infos import read_infos
from sb3_trust.demos.readers.files import Permissions
from sb3_trust.demos.readers.names import Columns, Layout
from sb3_trust.demos.readers.steps import FLAGS, Steps, join_steps, split_log, split_steps

Fields = dict[str, Any]

#: Keys beside those that a `Layout` finds.
OTHER_KEYS = ("infos", "terminal", "has_final_obs")
#: The attributes of imitation's, Minari's and d3rlpy's classes, and of ours.
_ATTRIBUTES = (
    *("obs", "acts", "next_obs", "rews", "rew", "dones", "costs", "action_masks", "terminated", "truncated"),
    *("observations", "actions", "rewards", "terminations", "truncations", "terminals", "timeouts", *OTHER_KEYS),
)


def read_objects(source: Any, columns: Columns = None, permissions: Permissions | None = None) -> list[Episode]:
    """Read one episode or batch of steps, or an iterable of episodes, of batches or of single steps."""
    # imitation's Transitions is itself a sequence, so look for the fields before iterating.
    alone = isinstance(source, Mapping) or hasattr(source, "acts") or hasattr(source, "actions")
    if not alone and not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
        raise ValueError(f"expected a path or a sequence of episodes as demonstrations, got {type(source).__name__}")
    items = [source] if alone else list(source)
    if all(isinstance(item, Episode) for item in items):
        return items
    reader = _FieldReader(columns)
    batches = [reader.fields(item, index) for index, item in enumerate(items)]

    if all(isinstance(item, Mapping) for item in items) and _are_single_steps(batches):
        reader.warn_of_unused(lambda value, _: np.asarray(value).dtype.kind in "biuf")
        batches, alone = [_transposed(batches)], True
    else:
        reader.warn_of_unused(_has_a_number_a_step)
        if reader.imitation_names and not all(map(_holds_steps, items, batches)):
            return [episode for index, fields in enumerate(batches) for episode in _read_run(fields, index)]
    if reader.imitation_names:
        # imitation's batches may be shuffled, so their steps belong together only where something shows it.
        steps = join_steps([Steps.of(_per_step(fields), f"batch {index}") for index, fields in enumerate(batches)])
        return split_steps(steps, permissions, singly=not steps.marks_episodes)
    if alone and _lacks_final_obs(batches[0]) and not _describes_one_episode(batches[0]):
        return split_log(Steps.of(_per_step(batches[0]), "batch 0"), permissions)
    return [episode for index, fields in enumerate(batches) for episode in _read_run(fields, index, True, permissions)]


class _FieldReader:
    """Gives the fields of objects and dicts under our names."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        #: For each set of keys met: its layout, and the first item that had it.
        self._layouts: dict[tuple, tuple[Layout, Mapping]] = {}
        self.imitation_names = True

    def fields(self, item: Any, index: int) -> Fields:
        if type(item).__name__ == "EpisodeData" and isinstance(item.observations, tuple):
            raise ValueError(f"episode {index}: its observations are those of a Tuple space, which is not supported")
        values = item if isinstance(item, Mapping) else {n: getattr(item, n) for n in _ATTRIBUTES if hasattr(item, n)}
        keys = tuple(values)
        if keys not in self._layouts:
            self._layouts[keys] = Layout(keys, self._columns), values
        layout = self._layouts[keys][0]
        fields = layout.gather(values.__getitem__) | {key: values[key] for key in OTHER_KEYS if key in keys}
        if layout.fields.get("terminated") == "terminal" and _is_scalar(fields["terminal"]):
            del fields["terminated"]  # imitation's flag, which is true at a time limit too
        for name in ("obs", "acts"):
            if fields.get(name) is None:
                found = f"the keys {list(item)}" if isinstance(item, Mapping) else f"a {type(item).__name__}"
                raise ValueError(
                    f"episode {index} has no {name}: expected an object or dict with obs and acts, found {found}"
                )
        self.imitation_names &= (layout.fields["obs"], layout.fields["acts"]) == ("obs", "acts")
        return {name: without_dict_obs(value) for name, value in fields.items() if value is not None}

    def warn_of_unused(self, looks_like_data: Any) -> None:
        for layout, values in self._layouts.values():

            def check(name: Any, layout: Layout = layout, values: Mapping = values) -> bool:
                try:
                    return looks_like_data(values[name], values[layout.used("acts")[0]])
                except (ValueError, TypeError, RuntimeError):  # not an array at all
                    return False

            layout.warn_of_unused(check, OTHER_KEYS)


def _has_a_number_a_step(value: Any, acts: Any) -> bool:
    return len(value) - len(acts) in (0, 1) and np.asarray(value[:1]).dtype.kind in "biuf"


def _is_scalar(value: Any) -> bool:
    return np.isscalar(value) or getattr(value, "ndim", None) == 0


def _shapes(value: Any) -> list[tuple[int, ...]]:
    return [tuple(np.shape(part)) for part in (value.values() if isinstance(value, Mapping) else [value])]


def _are_single_steps(batches: list[Fields]) -> bool:
    """Whether the dicts have no time axis. An action that is a vector looks like one, so the other fields must tell."""
    first = batches[0]
    if _is_scalar(first["acts"]):
        return True
    if "has_final_obs" in first or any(name in first and not _is_scalar(first[name]) for name in ("rews", *FLAGS)):
        return False
    try:
        shapes = [(_shapes(fields["obs"]), tuple(np.shape(fields["acts"]))) for fields in batches]
    except (ValueError, RuntimeError):  # no regular arrays, which the reader of episodes will deal with
        return "dones" in first
    obs, acts = shapes[0]
    if not acts or not obs:
        return False
    extra_rows = {shape[0] - acts[0] if shape else -1 for shape in obs}
    is_vector, is_image = min(map(len, obs)) <= 1, len(obs[0]) == 3
    if "dones" in first:
        return extra_rows != {1} or is_vector or is_image
    if len(batches) == 1 or any(other != shapes[0] for other in shapes):
        return False
    # A run of steps has neither a single reward nor the same episode number as the next run.
    shares_episode = _is_scalar(first.get("episode")) and any(b.get("episode") == first["episode"] for b in batches[1:])
    says_step = "rews" in first or shares_episode
    if "terminal" in first and not says_step:
        return False
    if extra_rows != {0} and (extra_rows != {1} or "next_obs" in first):
        return is_vector or (is_image and len(acts) == 1) or says_step or "next_obs" in first
    # Two vectors of nearly the same length could also be a run of scalars.
    if not is_vector or len(acts) > 1:
        return False
    is_float = np.asarray(first["acts"]).dtype.kind == "f"
    return says_step or (extra_rows == {0} and is_float and len(batches) > acts[0])


def _transposed(steps: list[Fields]) -> Fields:
    """One list a field, from one dict a step."""
    names = steps[0].keys() - {"infos"}
    for index, fields in enumerate(steps):
        if fields.keys() - {"infos"} != names:
            raise ValueError(f"step {index} has the fields {list(fields)}, but step 0 has {list(steps[0])}")
    lists = {name: [fields.get(name) for fields in steps] for name in (*names, "infos")}
    return {"terminated": lists.pop("terminal"), **lists} if "terminal" in lists else lists


def _per_step(fields: Fields) -> Fields:
    """Without the single values that describe a whole episode, such as its number or its total reward."""
    return {name: value for name, value in fields.items() if name in ("obs", "acts") or not _is_scalar(value)}


def _length(value: Any) -> float:
    """The number of rows, or NaN where there is no such number."""
    parts = value.values() if isinstance(value, Mapping) else [value]
    lengths = {len(part) if hasattr(part, "__len__") and not _is_scalar(part) else np.nan for part in parts}
    return lengths.pop() if len(lengths) == 1 else np.nan


def _lacks_final_obs(fields: Fields) -> bool:
    return _length(fields["obs"]) == _length(fields["acts"])


def _describes_one_episode(fields: Fields) -> bool:
    has_flag = any(_is_scalar(fields.get(name)) for name in ("terminal", "terminated", "truncated", "has_final_obs"))
    return has_flag and "episode" not in _per_step(fields)


def _holds_steps(item: Any, fields: Fields) -> bool:
    """Whether the item is flat transitions, with as many observations as actions, rather than an episode."""
    if "next_obs" in fields or type(item).__name__ == "TransitionsMinimal":
        return True
    return isinstance(item, Mapping) and not _describes_one_episode(fields) and _lacks_final_obs(fields)


def _read_run(
    fields: Fields, index: int, may_lack_final_obs: bool = False, permissions: Permissions | None = None
) -> list[Episode]:
    """One item's episodes: usually one, but several if its own flags or episode numbers say so."""
    where = f"episode {index}"
    if _length(fields["obs"]) == _length(fields["acts"]) + 1:
        # Some loggers add a row for the reset and some for the end, so it is not known which row is the extra one.
        optional = _per_step(fields).keys() & {"rews", "costs", "action_masks", "episode", *FLAGS}
        if unused := sorted(name for name in optional if _length(fields[name]) == _length(fields["obs"])):
            warn(f"The demonstrations' {unused} have one row more than acts, and are not used.")
            fields = {name: value for name, value in fields.items() if name not in unused}
    values = _per_step(fields)
    if may_lack_final_obs and _lacks_final_obs(fields):
        fields = {"has_final_obs": False, **fields}
    if values.keys().isdisjoint({"episode", "next_obs", *FLAGS}):
        return [_as_episode(fields, where)]
    obs = as_observations(values["obs"], f"{where}: obs")
    n_steps = len(as_array(values["acts"], f"{where}: acts"))
    has_final_obs = all(len(part) == n_steps + 1 for part in named_arrays(obs).values())
    episodes = split_steps(
        Steps.of(values | {"obs": slice_obs(obs, 0, n_steps) if has_final_obs else obs}, where), permissions
    )
    if len(episodes) != 1:
        return episodes
    found = vars(episodes[0]) | ({"obs": obs, "has_final_obs": True} if has_final_obs else {})
    if values.keys().isdisjoint(FLAGS):
        found["terminal"] = None
    stated = {name: fields[name] for name in ("terminal", "terminated", "truncated") if _is_scalar(fields.get(name))}
    return [_as_episode(found | stated, where)]


def as_episode(item: Any, index: int) -> Episode:
    """An object or dict with `obs` and `acts` as an episode. Its arrays are not copied."""
    fields = vars(item) if isinstance(item, Episode) else _FieldReader(None).fields(item, index)
    return _as_episode(fields, f"episode {index}")


def _as_episode(fields: Fields, where: str) -> Episode:
    obs, acts = as_observations(fields["obs"], f"{where}: obs"), as_array(fields["acts"], f"{where}: acts")
    # imitation's lazy list would decode jsonpickle, which can run code.
    infos = getattr(fields.get("infos"), "_encoded_list", fields.get("infos"))
    infos = None if isinstance(infos, Mapping) else infos
    if infos is not None and len(infos) != len(acts):
        raise ValueError(f"{where}: infos has length {len(infos)}, but there are {len(acts)} acts")
    found = read_infos(infos, where)

    for name in ("rews", "costs", "action_masks"):
        if fields.get(name) is not None and not _is_scalar(fields[name]):
            found[name] = (as_observations if name == "costs" else as_array)(fields[name], f"{where}: {name}")
    if "rews" in found:
        rews = found["rews"][:, 0] if found["rews"].shape[1:] == (1,) else found["rews"]
        found["rews"] = rews if rews.dtype.kind == "f" else rews.astype(np.float64)
    if isinstance(found.get("costs"), np.ndarray):
        found["costs"] = {"cost": found["costs"]}
    if "action_masks" in found:
        found["action_masks"] = found["action_masks"].astype(bool, copy=False)

    flags = {}
    for name in ("terminal", "terminated", "truncated", "has_final_obs"):
        if (flag := fields.get(name)) is not None:
            if not isinstance(flag, bool) and (np.ndim(flag) != 0 or flag not in (0, 1)):
                raise ValueError(f"{where}: {name} must be one True or False for the whole episode, got {flag!r:.60}")
            flags[name] = bool(flag)
    if "terminated" in flags:  # d3rlpy's flag: an episode that did not terminate ran out of time
        terminated = flags.pop("terminated")
        truncated = flags.get("truncated", True) and not terminated
        flags = {"terminal": terminated or truncated, **flags, "truncated": truncated}
    found |= flags

    if not found["has_final_obs"] and all(len(array) == len(acts) for array in named_arrays(obs).values()):
        obs = repeat_last(obs)
    return Episode(obs, acts, **found)
