"""Parquet files and Arrow IPC streams. imitation's current format is a folder of such streams."""

import mmap
import struct
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sb3_trust.demos.files import STATE_FILE, Permissions, Refusal, first_bytes, listed_shards, parsing
from sb3_trust.demos.names import Columns
from sb3_trust.demos.readers.memory import OTHER_KEYS
from sb3_trust.demos.readers.tables import layout_of, read_batches
from sb3_trust.demos.steps import Steps

_END_OF_STREAM = b"\xff\xff\xff\xff\x00\x00\x00\x00"
_HUGE_PAGE = 2**21
# Parquet stores every narrower integer as INT32.
_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}


def read_parquet(path: Path, columns: Columns, permissions: Permissions) -> Iterator[Steps]:
    """Read a Parquet file, after adding up the sizes that its columns declare."""
    # Arrow's threads abort the process if they still hold a Python file object when the interpreter exits.
    with pa.OSFile(str(path)) as file, parsing("the Parquet file"):
        metadata = pq.read_metadata(file)
        schema = metadata.schema.to_arrow_schema()
        layout = layout_of(schema, columns)
        wanted = [name for name in schema.names if name in (*OTHER_KEYS, *layout.used())]
        prefixes = tuple(f"{name}." for name in wanted)
        leaves = {index: leaf for index, leaf in enumerate(metadata.schema) if f"{leaf.path}.".startswith(prefixes)}
        for group in range(metadata.num_row_groups):
            for index, leaf in leaves.items():
                # Run-length and dictionary codes keep even the "uncompressed" size small, so count the values too.
                chunk = metadata.row_group(group).column(index)
                value_bytes = max(_VALUE_BYTES.get(leaf.physical_type, 8), leaf.length)
                permissions.reserve(max(chunk.total_uncompressed_size, chunk.num_values * value_bytes))

        # Left as dictionaries, strings take no more room than they declare, however often they repeat.
        strings = [leaf.path for leaf in leaves.values() if leaf.physical_type == "BYTE_ARRAY"]
        table = pq.ParquetFile(file, metadata=metadata, read_dictionary=strings)
        # About a million values at a time, whether a row is a step or an episode of images.
        n_rows = max(1, 2**22 * metadata.num_rows // max(permissions.declared, 1))
        batches = chain.from_iterable(
            table.iter_batches(n_rows, row_groups=[group], columns=wanted, use_threads=False)
            for group in range(metadata.num_row_groups)
        )
        yield from read_batches(batches, schema, columns, permissions)


def read_folder(folder: Path, columns: Columns, permissions: Permissions) -> Iterator[Steps]:
    """Read a folder that `datasets` wrote with `save_to_disk`."""
    shards = listed_shards(folder)
    for shard in shards:
        if not shard.is_file():
            raise FileNotFoundError(f"{folder}: {STATE_FILE} names the data file {shard.name}, which is missing")
    return read_streams(shards, columns, permissions)


def read_streams(paths: list[Path], columns: Columns, permissions: Permissions) -> Iterator[Steps]:
    """Read streams in order, once all are known to be whole and small enough."""
    maps = [_open_stream(path, permissions) for path in paths]
    if not maps:
        return

    def release(part: np.ndarray) -> None:
        for mapped in maps:
            _release(mapped, part)

    with parsing(", ".join(path.name for path in paths[:3])):
        streams = [pa.ipc.open_stream(pa.py_buffer(mapped)) for mapped in maps]
        yield from read_batches(chain(*streams), streams[0].schema, columns, permissions, release)


def _release(mapped: mmap.mmap, part: np.ndarray) -> None:
    """Give back the pages behind a view. List offsets make a file of images two to five times the images' size."""
    offset = part.ctypes.data - pa.py_buffer(mapped).address
    if 0 <= offset < len(mapped) and hasattr(mmap, "MADV_DONTNEED"):
        start = offset - offset % _HUGE_PAGE  # reading one byte can map the whole huge page around it
        mapped.madvise(mmap.MADV_DONTNEED, start, offset + part.nbytes - start)


def _open_stream(path: Path, permissions: Permissions) -> mmap.mmap:
    first_bytes(path)
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with parsing(path.name):
        stream = pa.BufferReader(pa.py_buffer(mapped))
        end_of_data = 0
        for message in pa.ipc.MessageReader.open_stream(stream):
            permissions.reserve(_unpacked_size(message))
            end_of_data = stream.tell()
        # Arrow itself takes a stream that stops between two batches for a whole one.
        if mapped[end_of_data : end_of_data + len(_END_OF_STREAM)] != _END_OF_STREAM:
            raise Refusal(f"{path.name} is cut off (truncated): the stream has no end marker")
    return mapped


def _unpacked_size(message: pa.Message) -> int:
    """The bytes that a message's buffers take once decompressed, which pyarrow tells only by decompressing them.

    The numbers are those of the fields in Arrow's Message.fbs.
    """
    if message.type == "schema":
        return 0
    metadata, body = memoryview(message.metadata), memoryview(message.body)
    batch = _follow(metadata, struct.unpack_from("<I", metadata)[0], 2)  # Message.header
    if message.type == "dictionary":
        batch = _follow(metadata, batch, 1)  # DictionaryBatch.data
    if not _follow(metadata, batch, 3):  # RecordBatch.compression
        return len(body)
    buffers = _follow(metadata, batch, 2)  # RecordBatch.buffers
    (count,) = struct.unpack_from("<I", metadata, buffers)
    spans = struct.iter_unpack("<qq", metadata[buffers + 4 : buffers + 4 + 16 * count])
    # A compressed buffer starts with its full length, or with -1 if it was left as it is.
    return sum(max(length, struct.unpack_from("<q", body, offset)[0]) for offset, length in spans if length)


def _follow(data: memoryview, table: int, field: int) -> int:
    """Where a field of a FlatBuffers table points, or 0 if it is absent."""
    vtable = table - struct.unpack_from("<i", data, table)[0]
    slot = 4 + 2 * field
    offset = struct.unpack_from("<H", data, vtable + slot)[0] if slot < struct.unpack_from("<H", data, vtable)[0] else 0
    return offset and table + offset + struct.unpack_from("<I", data, table + offset)[0]
