"""Parquet files, with one row an episode as imitation has it, or one row a step."""

from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from sb3_trust.demos.episode import Episode
from sb3_trust.demos.readers.columns import COLUMNS
from sb3_trust.demos.readers.files import Permissions, parsing
from sb3_trust.demos.readers.names import Columns, Layout
from sb3_trust.demos.readers.tables import read_stream

# Parquet stores every narrower integer as INT32.
_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}


def read_file(path: Path, columns: Columns, permissions: Permissions) -> list[Episode]:
    """Read a Parquet file, after adding up the sizes that its columns declare."""
    # Arrow's threads abort the process if they still hold a Python file object when the interpreter exits.
    with pa.OSFile(str(path)) as file, parsing("the Parquet file"):
        metadata = pq.read_metadata(file)
        schema = metadata.schema.to_arrow_schema()
        layout = Layout(schema.names, columns)
        layout.require_complete()
        wanted = [name for name in schema.names if name in (*COLUMNS, *layout.used())]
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
        return read_stream(batches, schema, columns, permissions)
