"""The one place that cuts a table of steps into episodes. No transition spans an end, a gap or a missing row."""

from itertools import pairwise
from typing import Any

import numpy as np

from sb3_trust._alerts import warn
from sb3_trust.demos.episode import Episode
from sb3_trust.demos.files import Permissions, Refusal
from sb3_trust.demos.infos import read_infos
from sb3_trust.demos.ordering import Order
from sb3_trust.demos.steps import CLOCKS, FLAGS, Steps
from sb3_trust.ops.observations import count_obs, index_obs, map_obs, obs_parts

_MARKS = {"next_obs", "episode", *CLOCKS, *FLAGS}
_KEPT = ("acts", "rews", "costs", "action_masks")


def cut(steps: Steps, permissions: Permissions | None = None) -> list[Episode]:
    """:param permissions: limits the number of episodes that a file may unpack to"""
    is_marked = not _MARKS.isdisjoint(steps.columns)
    if steps.ending is not None and not (is_marked and len(steps)):
        return [_episode(steps, slice(0, len(steps)), steps.ending)]
    if not len(steps):
        return []
    order = Order(steps)
    rows, columns = order.rows, steps.columns
    flags = {name: columns[name][rows] == 1 for name in FLAGS if name in columns}
    if "starts" in flags:
        flags["starts"] = np.append(flags["starts"][1:], False) | order.is_last
    # Without flags, a new episode number or a counter that starts anew says that the episode before has ended.
    is_new = (order.is_last & ~order.holes & ("episode" in columns)) | order.restarts
    is_done = np.any(list(flags.values()), axis=0) if flags else is_new
    is_whole = ~steps.any(steps.missing.values())[rows]
    gaps = order.gaps & ~is_done
    cuts = is_done | gaps | order.is_last | order.restarts | order.holes | ~is_whole | ~np.roll(is_whole, -1)
    cuts |= not (is_marked or steps.is_ordered)
    is_copied = gaps & ("next_obs" in columns)
    if "next_obs" in columns:
        kept = slice(len(rows)) if order.is_kept else rows
        differs = map_obs(_differs_from_next, index_obs(columns["next_obs"], kept), index_obs(columns["obs"], kept))
        cuts |= (leaves := np.any(obs_parts(differs), axis=0))
        is_copied &= ~leaves  # a next observation that equals the row after a gap was not measured
    if permissions is not None:
        permissions.reserve_episodes(int(np.count_nonzero(cuts)))
    _report(steps, rows[np.roll(gaps, 1)], is_unmarked=not is_marked and steps.is_ordered and len(steps) > 1)

    episodes, never = [], np.zeros(len(rows), bool)
    for start, stop in pairwise([0, *(np.flatnonzero(cuts) + 1).tolist()]):
        if is_whole[last := stop - 1]:
            ending = {"terminal": bool(is_done[last])} | ({"has_final_obs": False} if is_copied[last] else {})
            if "truncated" in flags:  # a true end that falls on the time limit is still a true end
                ending["truncated"] = bool(flags["truncated"][last] > flags.get("terminated", never)[last])
            if steps.ending is not None and stop - start == len(steps):
                ending |= {"terminal": ending["terminal"] or not flags} | steps.ending
            episodes.append(_episode(steps, slice(start, stop) if order.is_kept else rows[start:stop], ending))
    return episodes


def _differs_from_next(next_obs: np.ndarray, obs: np.ndarray) -> np.ndarray:
    return np.append((next_obs[:-1] != obs[1:]).any(axis=tuple(range(1, obs.ndim))), True)


def _episode(steps: Steps, rows: Any, ending: dict[str, bool]) -> Episode:
    """The episode of these rows. A slice gives views of the table."""
    columns, infos, is_slice = steps.columns, steps.infos, isinstance(rows, slice)
    if infos is not None and not (is_slice and rows == slice(0, len(steps))):
        infos = [infos[row] for row in (range(rows.start, rows.stop) if is_slice else rows)]
    fields: dict[str, Any] = read_infos(infos) | ending
    fields |= {name: index_obs(columns[name], rows) for name in _KEPT if name in columns}
    if count_obs(columns["obs"]) > len(steps) and is_slice and rows.stop == len(steps):
        return Episode(index_obs(columns["obs"], slice(rows.start, None)), **fields)
    fields["has_final_obs"] &= "next_obs" in columns
    obs = index_obs(columns["obs"], rows)
    final = index_obs(columns["next_obs"], rows) if fields["has_final_obs"] else obs
    return Episode(map_obs(lambda head, tail: np.concatenate([head, tail[-1:]]), obs, final), **fields)


def _report(steps: Steps, after_gaps: np.ndarray, is_unmarked: bool) -> None:
    """One message for all that was left out or cut."""
    names = [name for name, rows in steps.missing.items() if rows.any()]
    lost, notes = np.flatnonzero(steps.any(steps.missing.values())), []
    if len(lost) == len(steps):
        raise Refusal(f"every row has a missing cell (empty or NaN) in {names!r:.300}. Leave out empty columns.")
    if len(lost):
        notes.append(
            f"{len(lost):,} of {len(steps):,} rows have a missing cell in {names!r:.200}, from "
            f"{steps.row_name(lost[0])} on. They were left out, and their episodes cut there."
        )
    if len(after_gaps):
        notes.append(
            f"Episodes were cut at {len(after_gaps):,} gap(s) in time or in the step number, the first before "
            f"{steps.row_name(after_gaps[0])}."
        )
    if is_unmarked:
        notes.append(
            "Nothing marks where an episode ends, so the rows are read as one unfinished episode. If there are "
            "several, add a done or an episode column."
        )
    if notes:
        warn(f"In the demonstrations: {' '.join(notes)}")
