"""Which of a source's columns or keys hold which field, by the names that logs, d3rlpy, D4RL and Minari use."""

import difflib
import re
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from sb3_trust._alerts import warn
from sb3_trust.demos.files import Refusal

#: One column, several that form a vector, or a dict of either.
Selection: TypeAlias = Any
Columns: TypeAlias = Mapping[str, Selection] | None

#: Each field's names. Where a source has several of them, the first counts.
_NAMES = {
    "obs": ("obs", "observation", "observations", "state", "states"),
    "acts": ("acts", "action", "actions", "act"),
    "next_obs": ("next_obs", "next_observation", "next_observations", "next_state", "next_states", "new_obs"),
    "rews": ("rews", "rew", "reward", "rewards"),
    "costs": ("costs", "cost"),
    "action_masks": ("action_masks", "action_mask"),
    "dones": ("dones", "done"),
    "terminated": ("terminated", "terminations", "termination", "terminals", "terminal"),
    "truncated": ("truncated", "truncations", "truncation", "timeouts", "timeout"),
    "starts": ("episode_starts", "episode_start"),
    "episode": ("episode", "episode_id", "episode_ids", "episode_index", "episode_idx", "trajectory_id", "traj_id"),
    "env": ("env", "env_id", "env_index", "env_idx"),
    "step": ("step", "step_index", "step_id", "timestep", "time_step", "frame_index"),
    "time": tuple(
        name + unit
        for name in ("timestamp", "time_stamp", "datetime", "date_time", "time", "date")
        for unit in ("", "_utc", "_local", "_s", "_sec", "_ms", "_min", "_h")
    ),
}
_FIELD_OF = {name: field for field, names in _NAMES.items() for name in (field, *names)}
_VECTORS = ("obs", "acts", "next_obs", "action_masks")
_LETTERS = string.ascii_lowercase + "_"
#: Numbers that a log keeps for itself, and that nobody expects a policy to learn from.
_BOOKKEEPING = re.compile(r"|t|id|seed|time|date|(unnamed|index|level|infos?|metadata)(_.*)?")


def _plain(name: Any) -> str:
    """A name without its letter case and punctuation: "Obs [0] " gives "obs_0"."""
    return re.sub(r"[\W_]+", "_", str(name).casefold()).strip("_")


class Layout:
    """The columns of each field that a source has.

    :param names: the source's columns or keys
    :param columns: the user's own choice for some fields. The others go by their usual names.
    :raises ValueError: if the names are ambiguous, or `columns` names one that the source lacks
    """

    def __init__(self, names: Sequence[Any], columns: Columns = None) -> None:
        self.names = list(names)
        chosen = by_field(columns)
        self.fields = {field: _map(self._find, names) for field, names in chosen.items() if names is not None}
        self._chosen_fields = set(chosen)
        self.chosen = taken = self.used()
        free = [(_plain(name), name) for name in self.names if name not in taken]
        #: Columns of the fields that the user has turned off.
        self._ignored = [name for plain, name in free if chosen.get(_FIELD_OF.get(plain, ""), True) is None]
        for field, usual in _NAMES.items():
            found = (_by_name(name, free, field in _VECTORS) for name in usual)
            if field not in chosen and (selection := next(filter(None, found), None)):
                self.fields[field] = selection
        if "obs" in chosen and "next_obs" not in chosen and "next_obs" in self.fields and "obs" in self.fields:
            self.fields["next_obs"] = self._following(self.fields["obs"])

    def _find(self, wanted: Any) -> Any:
        matches = [name for name in self.names if name == wanted]
        matches = matches or [name for name in self.names if _plain(name) == _plain(wanted)]
        if not matches and isinstance(wanted, Integral) and -len(self.names) <= int(wanted) < len(self.names):
            return self._find(self.names[int(wanted)])
        if len(matches) != 1:
            problem = "appears more than once" if matches else "is not there"
            raise Refusal(f"columns names {wanted!r}, which {problem}: found {self.names!r:.500}")
        return matches[0]

    def _following(self, obs: Selection) -> Selection:
        """The next observation's columns, picked and ordered as the user has the observation's."""
        following = self.fields["next_obs"]
        if not isinstance(following, list) and len(self.used("obs")) == 1:
            return _map(lambda name: following, obs)
        by_number = {_plain(name).lstrip(_LETTERS): name for name in self.used("next_obs")}

        def partner(name: Any) -> Any:
            number = _plain(name).lstrip(_LETTERS)
            if number not in by_number or _FIELD_OF.get(_plain(name).removesuffix(number).rstrip("_")) != "obs":
                raise Refusal(
                    f"columns has {name!r} in obs, and it is not clear which of {following!r:.200} follows it. "
                    "List next_obs in the order of obs, or leave it out with columns={'next_obs': None}."
                )
            return by_number[number]

        return _map(partner, obs)

    def complete(self, is_dated: bool = False) -> "Layout":
        """Itself as a table's, which needs an observation and an action, and may have its dates beside its times.

        :param is_dated: whether the first column holds times. It is then the clock under any name, unless another is.
        """
        if not {"obs", "acts"} <= self.fields.keys():
            raise Refusal(
                f"expected obs and acts, under names such as obs_0, obs_1, ... and action, but found "
                f"{self.names!r:.500}. To use other names: "
                "load_demonstrations(source, columns={'obs': [...], 'acts': [...]})"
            )
        time, dates = self.fields.get("time"), [name for name in self.names if _plain(name) == "date"]
        if "time" not in self._chosen_fields:
            if time is None and is_dated and self.names[0] not in self.used():
                self.fields["time"] = self.names[0]
            elif _plain(time) == "time" and dates and dates[0] not in self.chosen:
                self.fields["time"] = [dates[0], time]
        return self

    def used(self, *fields: str) -> list[Any]:
        """The columns of these fields, or of all."""
        return leaves([self.fields[field] for field in fields or self.fields if field in self.fields])

    def gather(self, column: Callable[[Any], Any]) -> dict[str, Any]:
        """Each field's value, with the columns of a vector side by side."""

        def value(selection: Selection) -> Any:
            if isinstance(selection, dict):
                return {key: value(part) for key, part in selection.items()}
            if not isinstance(selection, list):
                return column(selection)
            parts = [np.asarray(column(name)) for name in selection]
            return np.stack(parts, axis=-1) if all(part.ndim < 2 for part in parts) else np.column_stack(parts)

        return {field: value(selection) for field, selection in self.fields.items()}

    def warn_of_unused(self, looks_like_data: Callable[[Any], bool], known: Iterable[str] = ()) -> None:
        """Warn of numbers that are left out, since a misspelt name would otherwise lose them in silence."""
        used = {*self.used(), *self._ignored, *known}
        unused = [name for name in self.names if name not in used and not _BOOKKEEPING.fullmatch(_plain(name))]
        if "obs" in self._chosen_fields:
            # Whoever lists the observation's columns means to leave others out, but may still misspell "reward".
            absent = [name for name, field in _FIELD_OF.items() if field not in self.fields and field != "time"]
            unused = [name for name in unused if difflib.get_close_matches(_plain(name), absent, cutoff=0.75)]
        if unused := [name for name in unused if looks_like_data(name)]:
            warn(
                f"The demonstrations have data under {unused!r:.300}, which is not used. To use it, or to choose the "
                "columns yourself: load_demonstrations(source, columns={'obs': [...], 'rews': ..., 'episode': ...})",
            )


def by_field(columns: Columns) -> dict[str, Selection]:
    """The `columns` argument, checked, and under the fields' own names."""
    if columns is not None and not isinstance(columns, Mapping):
        raise ValueError(f"columns must be a dict such as {{'obs': ['x', 'y'], 'acts': 'u'}}, not {columns!r:.100}")
    chosen = {}
    for key, selection in (columns or {}).items():
        field = _FIELD_OF.get(_plain(key))
        if field is None or field in chosen:
            raise ValueError(f"columns has the key {key!r}, but its keys must be among {list(_NAMES)}, each once")
        selection = _map(lambda name: name, selection)
        if isinstance(selection, list | dict) and not selection:
            raise ValueError(f"columns[{key!r}] is empty; it must name at least one column")
        if field == "costs" and not isinstance(selection, dict | None):
            selection = {name: name for name in selection} if isinstance(selection, list) else {"cost": selection}
        elif field not in (*_VECTORS, "costs") and isinstance(selection, list | dict):
            if isinstance(selection, dict) or len(selection) > 1 + (field == "time"):
                raise ValueError(f"columns[{key!r}] must name one column, not {selection}")
            selection = selection[0] if len(selection) == 1 else selection
        chosen[field] = selection
    return chosen


def leaves(selection: Selection) -> list[Any]:
    parts = selection.values() if isinstance(selection, Mapping) else selection if isinstance(selection, list) else None
    return [selection] if parts is None else [leaf for part in parts for leaf in leaves(part)]


def _map(function: Callable[[Any], Any], selection: Selection) -> Selection:
    if isinstance(selection, Mapping):
        return {key: _map(function, part) for key, part in selection.items()}
    if isinstance(selection, set | frozenset):
        raise ValueError(f"columns has the set {selection}, which has no order. Use a list.")
    if isinstance(selection, Iterable) and not isinstance(selection, str):
        return [function(name) for name in selection]
    return function(selection)


def _by_name(usual: str, free: list[tuple[str, Any]], may_be_numbered: bool) -> Selection:
    """The column of this name, or the columns that add a number to it, in the order of their numbers."""
    candidates = [(plain[len(usual) :].lstrip("_"), name) for plain, name in free if plain.startswith(usual)]
    if same := [name for rest, name in candidates if not rest]:
        if len(same) > 1 and same.count(usual) != 1:
            raise Refusal(f"{usual} appears more than once, as {same}")
        return usual if usual in same else same[0]
    numbered = sorted((int(rest), name) for rest, name in candidates if may_be_numbered and rest.isdecimal())
    first = min(numbered[0][0], 1) if numbered else 0
    for expected, (number, name) in enumerate(numbered, first):
        if number != expected:
            problem = f"{usual}_{expected} is missing" if number > expected else f"{name} appears more than once"
            raise Refusal(f"the numbered columns must count up from 0 or 1, but {problem}")
    return [name for _, name in numbered]
