"""imitation's columns in a Parquet file."""

from pathlib import Path

import pyarrow.parquet as pq

from sb3_trust.demos.episode import Episode
from sb3_trust.demos.readers.columns import COLUMNS, check_columns, read_batches
from sb3_trust.demos.readers.files import Permissions, parsing

# Parquet stores every narrower integer as INT32.
_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}


def read_file(path: Path, permissions: Permissions) -> list[Episode]:
    """Read a Parquet file, after adding up the sizes that its columns declare."""
    with parsing("the Parquet file"), path.open("rb") as file:
        metadata = pq.read_metadata(file)
        leaves = {index: leaf for index, leaf in enumerate(metadata.schema) if leaf.path.partition(".")[0] in COLUMNS}
        for group in range(metadata.num_row_groups):
            for index, leaf in leaves.items():
                # Run-length and dictionary codes keep even the "uncompressed" size small, so count the values too.
                chunk = metadata.row_group(group).column(index)
                value_bytes = max(_VALUE_BYTES.get(leaf.physical_type, 8), leaf.length)
                permissions.reserve(max(chunk.total_uncompressed_size, chunk.num_values * value_bytes))

        # Left as dictionaries, strings take no more room than they declare, however often they repeat.
        strings = [leaf.path for leaf in leaves.values() if leaf.physical_type == "BYTE_ARRAY"]
        table = pq.ParquetFile(file, metadata=metadata, read_dictionary=strings)
        names = table.schema_arrow.names
        check_columns(names)
        columns = [name for name in names if name in COLUMNS]
        return read_batches(
            batch
            for group in range(metadata.num_row_groups)
            for batch in table.iter_batches(16, row_groups=[group], columns=columns, use_threads=False)
        )
