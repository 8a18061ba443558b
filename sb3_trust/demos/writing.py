"""Write episodes as imitation does: a `datasets` folder with one Arrow stream."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from sb3_trust.demos.episode import Episode
from sb3_trust.demos.files import STATE_FILE, listed_shards
from sb3_trust.demos.infos import write_infos
from sb3_trust.storage.files import atomic_write

_SHARD = "data-00000-of-00001.arrow"
_COLUMNS = ("obs", "acts", "infos", "terminal", "rews")
_BATCH_VALUES = 2**22
_MAX_LIST_VALUES = 2**31 - 1


def write_folder(episodes: Sequence[Episode], folder: Path) -> None:
    """Save to `folder`, which at every moment holds either the earlier demonstrations or the new ones."""
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file, and demonstrations are saved as a folder. Choose another path.")
    try:
        earlier = listed_shards(folder) if (folder / STATE_FILE).exists() else []
    except ValueError as error:
        raise FileExistsError(f"{folder} has a {STATE_FILE} that is not a dataset's. Choose another path.") from error

    # With no features listed, `datasets` takes them from the stream's schema, so this suits any data. After it, one
    # rename switches over: the shard's if the earlier state names that shard, and otherwise the state's.
    _write_json(folder / "dataset_info.json", dict.fromkeys(("citation", "description", "homepage", "license"), ""))
    # The fingerprint names the caches of `datasets`, so it must change with the data. It must not change otherwise,
    # because runs are compared by the content of their demonstration files.
    digest, batches = hashlib.sha256(), _batches(episodes)
    with atomic_write(folder / _SHARD) as file, pa.ipc.new_stream(file, (first := next(batches)).schema) as writer:
        for batch in chain([first], batches):
            writer.write_batch(batch)
            digest.update(batch.serialize())
    state = {"_data_files": [{"filename": _SHARD}], "_fingerprint": digest.hexdigest()[:16], "_format_kwargs": {}}
    unset = dict.fromkeys(("_format_columns", "_format_type", "_split"))
    _write_json(folder / STATE_FILE, state | unset | {"_output_all_columns": False})
    for shard in earlier:
        if shard.suffix == ".arrow" and shard != folder / _SHARD:
            shard.unlink(missing_ok=True)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(content, indent=2).encode())


def _batches(episodes: Sequence[Episode]) -> Iterator[pa.RecordBatch]:
    """Record batches of a few megabytes each, all with the same schema."""
    fields = [episode.fields() for episode in episodes]
    common = [name for name in fields[0] if all(name in arrays for arrays in fields)]
    dtypes = {name: np.result_type(*{arrays[name].dtype for arrays in fields}) for name in common}
    sizes = np.array([max(array.size for array in arrays.values()) for arrays in fields])
    large = sizes.max() + _BATCH_VALUES > _MAX_LIST_VALUES

    starts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // _BATCH_VALUES, prepend=-1)).tolist()
    for start, stop in zip(starts, [*starts[1:], len(episodes)], strict=True):
        group = episodes[start:stop]
        lists = {
            name: _nested([arrays[name] for arrays in fields[start:stop]], dtype, large)
            for name, dtype in dtypes.items()
        }
        if isinstance(keys := episodes[0].obs, dict):
            lists["obs"] = pa.StructArray.from_arrays([lists[f"obs[{key!r}]"] for key in keys], list(keys))
        infos = (write_infos(episode, "rews" not in lists) for episode in group)
        lists["infos"] = pa.array([[json.dumps(info) if info else "{}" for info in each] for each in infos])
        lists["terminal"] = pa.array([episode.terminal for episode in group])
        yield pa.RecordBatch.from_pydict({name: lists[name] for name in _COLUMNS if name in lists})


def _nested(arrays: list[np.ndarray], dtype: np.dtype, large: bool) -> pa.Array:
    """One row an array, as lists of lists."""
    list_array, offset_type = (pa.LargeListArray, np.int64) if large else (pa.ListArray, np.int32)
    joined = np.concatenate(arrays, dtype=dtype)
    values = pa.array(joined.ravel())
    for axis in range(joined.ndim - 1, 0, -1):
        offsets = np.arange(np.prod(joined.shape[:axis]) + 1, dtype=offset_type) * joined.shape[axis]
        values = list_array.from_arrays(offsets, values)
    return list_array.from_arrays(np.cumsum([0, *map(len, arrays)], dtype=offset_type), values)
