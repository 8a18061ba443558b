"""Recognise a source of demonstrations, hand it to its reader, and cut the reader's steps into episodes."""

import math
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sb3_trust.demos.cutting import cut
from sb3_trust.demos.demonstrations import Demonstrations
from sb3_trust.demos.episode import Episode
from sb3_trust.demos.files import STATE_FILE, Permissions, Refusal, first_bytes, parsing
from sb3_trust.demos.names import Columns, by_field
from sb3_trust.demos.readers import minari, npz
from sb3_trust.demos.readers.memory import read_objects
from sb3_trust.demos.steps import Steps

_PATH_TYPES = (str, bytes, os.PathLike)


def load_demonstrations(
    source: Any, allow_pickle: bool = False, *, max_bytes: float = 4 * 2**30, columns: Mapping[str, Any] | None = None
) -> Demonstrations:
    """Read demonstrations from a path, from a list of paths, or from memory.

    A file is recognised by its content, not by its name.

    :param source: a table with one row a step (a CSV or Parquet file, a DataFrame); imitation's folder, npz or pickle;
        a Stable Baselines 2 npz; a Minari dataset; arrays under d3rlpy's or D4RL's names; imitation's trajectories,
        transitions or batches; a ``datasets.Dataset``; or any objects or dicts with ``obs`` and ``acts``
    :param allow_pickle: whether reading may run code from the file. Only for files that you trust.
    :param max_bytes: files that together declare more data than this (4 GiB) are refused before they are unpacked
    :param columns: the columns or keys of the fields that do not have their usual names, as in
        ``{"obs": ["x", "speed"], "acts": "force", "episode": "run"}``. None leaves a field out.
    :raises FileNotFoundError: if a path does not exist
    :raises ValueError: if the source is empty, damaged, inconsistent, too large or not demonstrations
    """
    if isinstance(source, Demonstrations):
        return source
    permissions, columns = Permissions(allow_pickle, max_bytes), by_field(columns)
    if isinstance(source, _PATH_TYPES):
        return _load_path(source, columns, permissions)
    if isinstance(source, list | tuple) and source and all(isinstance(item, _PATH_TYPES) for item in source):
        return Demonstrations(episode for path in source for episode in _load_path(path, columns, permissions))
    source = list(source) if isinstance(source, Iterator) else source
    if isinstance(source, list | tuple) and any(isinstance(item, Episode) for item in source):
        return Demonstrations(source)
    permissions = Permissions(allow_pickle, math.inf)  # what is in memory already needs no limit
    return _episodes(_read_memory(source, columns, permissions), permissions)


def _episodes(steps: Iterable[Steps], permissions: Permissions) -> Demonstrations:
    return Demonstrations(episode for table in steps for episode in cut(table, permissions))


def _read_memory(source: Any, columns: Columns, permissions: Permissions) -> Iterator[Steps]:
    if type(source).__name__ == "TrajectoryDatasetSequence":
        # imitation's loader is lazy. Its table is read far faster than its rows, and without decoding jsonpickle.
        source = source.dataset
    if hasattr(source, "with_format") and hasattr(source, "num_rows") and not isinstance(source, dict):
        source = source.with_format("arrow")[:]
    if hasattr(source, "to_arrow"):  # a Polars DataFrame
        source = source.to_arrow()
    if (is_frame := hasattr(source, "iloc") and hasattr(source, "columns")) or hasattr(source, "to_batches"):
        from sb3_trust.demos.readers import tables  # pyarrow is slow to import

        if is_frame:
            return tables.read_frame(source, columns)
        return tables.read_batches(source.to_batches(), source.schema, columns, permissions)
    if hasattr(source, "iterate_episodes"):
        return minari.read_dataset(source)
    if isinstance(source, np.ndarray) and source.dtype.names:
        source = {name: source[name] for name in source.dtype.names}
    if isinstance(source, Mapping):
        return npz.read_arrays(source, columns, permissions)
    # d3rlpy's datasets list their episodes.
    return read_objects(getattr(source, "episodes", source), columns)


def _load_path(name: str | bytes | os.PathLike, columns: Columns, permissions: Permissions) -> Demonstrations:
    path = Path(os.fsdecode(name)).expanduser()
    if not name or not path.exists():
        raise FileNotFoundError(f"no demonstrations at {os.fsdecode(name)!r}: no such file or folder")
    try:
        return _episodes((_read_folder if path.is_dir() else _read_file)(path, columns, permissions), permissions)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error.__cause__


def _read_folder(folder: Path, columns: Columns, permissions: Permissions) -> Iterator[Steps]:
    from sb3_trust.demos.readers import arrow

    if (folder / STATE_FILE).is_file():
        return arrow.read_folder(folder, columns, permissions)
    if data := minari.data_folder(folder):
        return minari.read_folder(data, permissions)
    found = [state.parent for state in folder.glob(f"*/{STATE_FILE}")]
    found += [file for suffix in ("arrow", "csv", "parquet", "npz", "pkl") for file in folder.glob(f"*.{suffix}")]
    names = sorted({path.name for path in found})
    hint = f" Give one of the paths inside it, or a list of them: {', '.join(names[:5])}" if names else ""
    raise ValueError(f"the folder has neither imitation's {STATE_FILE} nor Minari's metadata.json.{hint}")


def _read_file(path: Path, columns: Columns, permissions: Permissions) -> Iterator[Steps]:
    from sb3_trust.demos.readers import arrow, csv

    start = first_bytes(path)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return npz.read_file(path, columns, permissions)
    if start.startswith(b"PAR1"):
        return arrow.read_parquet(path, columns, permissions)
    if start.startswith(b"\xff\xff\xff\xff"):
        return arrow.read_streams([path], columns, permissions)
    # Pickles have a signature only from protocol 2 on.
    if start.startswith(b"\x80") or path.suffix in (".pkl", ".pickle"):
        return _read_memory(_unpickle(path, permissions), columns, permissions)
    if start.startswith(b"\x89HDF"):
        raise ValueError("it is an HDF5 file. Open one of D4RL's with h5py, and pass the open file.")
    if b"\0" not in start:
        return csv.read_file(path, columns, permissions)
    raise ValueError(
        f"unknown format (it starts with {start[:12]!r}). Expected a CSV file in UTF-8 (not UTF-16, and not "
        "compressed), an npz, Parquet, Arrow or pickle file, or the folder of an imitation or Minari dataset."
    )


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "imitation":
            # Only the fields matter, and pickle sets those on an empty class of the same name.
            return type(name, (), {})
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError) as error:
            raise Refusal(f"the pickle needs {module}.{name}, which cannot be imported here ({error})") from error


def _unpickle(path: Path, permissions: Permissions) -> Any:
    permissions.require_pickle("it is a pickle")
    permissions.reserve(path.stat().st_size)
    with parsing("the pickle"), path.open("rb") as file:
        return _Unpickler(file).load()
