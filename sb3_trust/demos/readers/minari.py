"""Minari datasets, read through `minari`."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gymnasium import spaces

from sb3_trust.demos.episode import require_readable
from sb3_trust.demos.files import Permissions, first_bytes, parsing
from sb3_trust.demos.readers.memory import read_runs
from sb3_trust.demos.steps import Steps

_METADATA_FILE = "metadata.json"


def data_folder(folder: Path) -> Path | None:
    """Where the data is, if `folder` is a Minari dataset or its `data` folder."""
    return next((data for data in (folder / "data", folder) if (data / _METADATA_FILE).is_file()), None)


def read_folder(folder: Path, permissions: Permissions) -> Iterator[Steps]:
    """Read the `data` folder of a dataset."""
    for file in folder.rglob("*"):
        if file.suffix in (".json", ".hdf5", ".arrow", ".parquet"):
            first_bytes(file)
    with parsing(_METADATA_FILE):
        metadata = dict(json.loads((folder / _METADATA_FILE).read_bytes()))
    if not {"observation_space", "action_space"} <= metadata.keys():
        permissions.require_pickle("it does not list its spaces, and Minari would build the env that it names")
    try:
        import minari

        with parsing("the Minari dataset"):
            dataset = minari.MinariDataset(folder)
        require_readable(dataset.observation_space, dataset.action_space)
        with parsing("the Minari dataset"):
            step_bytes = _bytes_of(dataset.observation_space) + _bytes_of(dataset.action_space)
            permissions.reserve(max(step_bytes * (dataset.total_steps + dataset.total_episodes), _hdf5_bytes(folder)))
            yield from read_dataset(dataset)
    except ImportError as error:
        raise ImportError(f"reading a Minari dataset needs: pip install 'sb3_trust[minari]' ({error})") from error


def read_dataset(dataset: Any) -> Iterator[Steps]:
    """Read an open `MinariDataset`."""
    require_readable(dataset.observation_space, dataset.action_space)
    return read_runs(dataset.iterate_episodes())


def _bytes_of(space: spaces.Space) -> int:
    if isinstance(space, spaces.Dict):
        return sum(map(_bytes_of, space.values()))
    return math.prod(space.shape or ()) * (space.dtype.itemsize if space.dtype else 0)


def _hdf5_bytes(folder: Path) -> int:
    """HDF5 arrays can be compressed or sparse, so their size shows neither in the metadata nor on disk."""
    sizes = []
    for path in folder.glob("*.hdf5"):
        import h5py

        with h5py.File(path, "r") as file:
            file.visititems(lambda _, node: sizes.append(getattr(node, "nbytes", 0)))
    return sum(sizes)
