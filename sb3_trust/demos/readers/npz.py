"""npz files: those of early imitation and of Stable Baselines 2, and any other with arrays of the usual names."""

import math
import zipfile
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from sb3_trust.demos.episode import as_array
from sb3_trust.demos.files import Permissions, Refusal, parsing
from sb3_trust.demos.names import Columns, Layout
from sb3_trust.demos.readers.memory import OTHER_KEYS, read_objects, read_runs
from sb3_trust.demos.steps import Steps


def read_file(path: Path, columns: Columns, permissions: Permissions) -> Iterator[Steps]:
    """Read an npz file, after adding up the sizes that its arrays declare."""
    with parsing("the npz file"), path.open("rb") as file, np.load(file, allow_pickle=permissions.allow_pickle) as npz:
        if "[Content_Types].xml" in npz.files or "mimetype" in npz.files:
            raise Refusal("it is a spreadsheet's workbook. Save the sheet as CSV, or load it as a DataFrame.")
        layout = Layout(npz.files, columns).complete()
        wanted = {*layout.used(), "indices", *OTHER_KEYS} - (set() if permissions.allow_pickle else {"infos"})
        headers = {name: _header(npz.zip, name) for name in npz.files if f"{name}.npy" in npz.zip.namelist()}
        names = [name for name in npz.files if name in wanted]
        for name in names:
            shape, dtype, n_bytes = headers[name]
            if dtype.hasobject:
                permissions.require_pickle(f"its array {name} is a pickle")
            # NumPy allocates what the header declares, and a pickle unpacks to what the archive declares.
            permissions.reserve(max(math.prod(max(size, 1) for size in shape) * dtype.itemsize, n_bytes))
        arrays = {name: npz[name] for name in names}
    rows = headers[layout.used("acts")[0]][0][:1]
    per_step = {name for name, (shape, dtype, _) in headers.items() if shape[:1] == rows and dtype.kind in "biuf"}
    layout.warn_of_unused(per_step.__contains__, [*wanted, "episode_returns"])
    return read_arrays(arrays, columns, permissions)


def _header(archive: zipfile.ZipFile, name: str) -> tuple[tuple[int, ...], np.dtype, int]:
    """An array's shape and dtype, and the size of its entry once unpacked."""
    entry = archive.getinfo(f"{name}.npy")
    with archive.open(entry) as member:
        major, _ = np.lib.format.read_magic(member)
        read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(member)
    return shape, dtype, entry.file_size


def read_arrays(arrays: Mapping[str, Any], columns: Columns, permissions: Permissions) -> Iterator[Steps]:
    """Read named arrays, which may have imitation's or Stable Baselines 2's layout."""
    if arrays.keys() >= {"obs", "acts", "indices"}:
        # Asking a lazily opened npz for its infos would unpickle them.
        readable = isinstance(arrays, dict) or permissions.allow_pickle
        return read_runs(_imitation_episodes(arrays, arrays.get("infos") if readable else None))
    is_baselines = arrays.keys() >= {"obs", "actions", "episode_starts"}
    return _read_baselines(arrays) if is_baselines else read_objects(arrays, columns)


def _imitation_episodes(arrays: Mapping[str, Any], infos: Any) -> Iterator[dict[str, Any]]:
    obs, acts, indices = (as_array(arrays[name], name) for name in ("obs", "acts", "indices"))
    bounds = [0, *indices.astype(np.int64).ravel().tolist(), len(acts)] if len(acts) else [0]
    n_episodes = len(bounds) - 1
    terminal = as_array(arrays.get("terminal", [True] * n_episodes), "terminal")
    flat = {"acts": acts, "rews": arrays.get("rews"), "infos": infos}
    flat = {name: rows for name, rows in flat.items() if rows is not None}
    for name, rows in (flat | {"obs": obs, "terminal": terminal}).items():
        if len(rows) != (wanted := {"obs": len(acts) + n_episodes, "terminal": n_episodes}.get(name, len(acts))):
            raise Refusal(f"{name} has length {len(rows)}, but {len(acts)} acts in {n_episodes} episodes need {wanted}")
    for index, (start, stop) in enumerate(pairwise(bounds)):
        if not start < stop <= len(acts):
            raise ValueError(f"episode {index}: indices has it run from step {start} to {stop}, of {len(acts)} steps")
        # Each earlier episode has one observation more than actions.
        episode = {"obs": obs[start + index : stop + index + 1], "terminal": terminal[index]}
        yield episode | {name: array[start:stop] for name, array in flat.items()}


def _read_baselines(arrays: Mapping[str, Any]) -> Iterator[Steps]:
    obs, acts = as_array(arrays["obs"], "obs"), as_array(arrays["actions"], "actions")
    starts = arrays["episode_starts"]
    if getattr(starts, "dtype", object) == np.dtype(object) and any(np.ndim(start) for start in starts[:2]):
        # Recorded through a VecEnv of one env, every value but the first start has that env's axis.
        starts = np.hstack(list(starts))
        obs, acts = (array[:, 0] if array.shape[1:2] == (1,) else array for array in (obs, acts))
    values = Layout(list(arrays)).gather(arrays.__getitem__)
    values |= {"obs": _without_column_axis(obs), "acts": _without_column_axis(acts), "starts": starts}
    yield Steps.of(values, "the Stable Baselines 2 arrays")


def _without_column_axis(array: np.ndarray) -> np.ndarray:
    """Stable Baselines 2 stores the values of a Discrete space as a column."""
    return array[:, 0] if array.dtype.kind in "iu" and array.shape[1:] == (1,) else array
