"""Sample files in every format, with the counts and sums that their writers reported, and small made-up episodes."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa

DATA = Path(__file__).parent / "data"
MANIFEST = json.loads((DATA / "manifest.json").read_text())
SHARD = "data-00000-of-00001.arrow"


def episodes(lengths=(3, 5, 2), obs_shape=(4,), seed=0):
    rng = np.random.default_rng(seed)
    return [
        {
            "obs": rng.normal(size=(n + 1, *obs_shape)).astype(np.float32),
            "acts": rng.integers(2, size=n),
            "rews": rng.normal(size=n),
        }
        for n in lengths
    ]


def assert_same_episodes(actual, expected):
    """Values, dtypes and ends all agree."""
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        found, wanted = (episode.fields() | episode.extras() for episode in (ours, theirs))
        assert found.keys() == wanted.keys()
        for name, array in found.items():
            assert (array.shape, array.dtype) == (wanted[name].shape, wanted[name].dtype)
            np.testing.assert_array_equal(array, wanted[name])
        for name in ("terminal", "truncated", "has_final_obs"):
            assert getattr(ours, name) is getattr(theirs, name)


def read_table(name):
    return pa.ipc.open_stream((DATA / name / SHARD).read_bytes()).read_all()


def write_stream(path, table, compression=None):
    with pa.ipc.new_stream(str(path), table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table)
