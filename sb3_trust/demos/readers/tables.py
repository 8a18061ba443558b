"""Tables: DataFrames, Arrow's tables, and the columns of a CSV file. A row is a step, or else a whole episode."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sb3_trust.demos.cells import TEXT, CellReader, trimmed
from sb3_trust.demos.episode import as_observations
from sb3_trust.demos.files import Permissions, Refusal
from sb3_trust.demos.names import Columns, Layout
from sb3_trust.demos.readers.lists import Decoder, Release, is_numeric, stand_in
from sb3_trust.demos.readers.memory import OTHER_KEYS, is_step, read_runs
from sb3_trust.demos.steps import CLOCKS, FLAGS, LABELS, RowName, Steps
from sb3_trust.demos.times import clock, is_dated
from sb3_trust.ops.observations import obs_parts


def read_rows(layout: Layout, cells_of: Callable[[Any], Any], row_name: RowName, reader: CellReader) -> Steps:
    """Check the cells of a table with one row a step.

    :param cells_of: gives the column of a name, as an Arrow array, or as a list of arrays and None
    """
    missing: dict[Any, np.ndarray] = {}
    flags, places = layout.used(*FLAGS, "action_masks"), layout.used(*LABELS, *CLOCKS)

    def column(name: Any) -> Any:
        cells = cells_of(name)
        if not isinstance(cells, list):
            cells = _plain(cells, is_label=name in layout.used(*LABELS))
        is_text = getattr(cells, "type", None) in TEXT
        if name in layout.used(*CLOCKS) and not is_numeric(cells.type):
            values = clock(cells, name, row_name, is_needed=name in layout.chosen or name in layout.used("step"))
        else:
            values, missing[name] = _values(reader.numbers(cells, name, row_name) if is_text else cells, name, row_name)
        for array in obs_parts(values):
            if array.dtype.kind == "f":
                missing[name] = missing.get(name, False) | np.isnan(array).reshape(len(array), -1).any(axis=1)
            wrong = np.isinf(array) | ((array != 0) & (array != 1) & (array == array) if name in flags else False)
            if wrong.any():
                wanted, at = "0 or 1, or true or false" if name in flags else "a finite number", np.argwhere(wrong)[0]
                raise Refusal(f"{row_name(at[0])}: {name} is {array[tuple(at)]:g}, but it must be {wanted}")
        if name in places:
            return np.where(missing[name], np.nan, values) if missing[name].any() else values
        # Text has no types, and Discrete observations and actions are whole numbers.
        if is_text and name in layout.used("obs", "acts", "next_obs"):
            known = np.nan_to_num(values)
            return known.astype(np.int64) if np.all((known == np.rint(known)) & (abs(known) < 2**53)) else values
        return values

    values = layout.gather(column)
    reader.check_decimal_marks()
    return Steps.of(values, "the table", missing=missing, row_name=row_name)


def _plain(cells: Any, is_label: bool) -> pa.Array:
    """Labels as numbers, and other values out of their dictionary."""
    cells = cells.unify_dictionaries().combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    if is_label:
        cells = trimmed(cells) if cells.type in TEXT else pc.if_else(cells.is_null(nan_is_null=True), None, cells)
        return cells.dictionary_encode().indices
    if pa.types.is_dictionary(cells.type):
        # Decoded in full, a long string that repeats could fill the memory.
        short = (
            pc.utf8_slice_codeunits(cells.dictionary, 0, 2**12) if cells.dictionary.type in TEXT else cells.dictionary
        )
        cells = short.take(cells.indices)
    return cells.cast(pa.float64()) if pa.types.is_decimal(cells.type) else cells


def _values(cells: Any, name: Any, row_name: RowName) -> tuple[Any, np.ndarray]:
    """A column as an array or a dict of arrays, and its empty cells. Those take another's value, to keep the type."""
    if isinstance(cells, np.ndarray):
        return cells, np.zeros(len(cells), bool)
    is_empty = np.array([cell is None for cell in cells] if isinstance(cells, list) else cells.is_null())
    if is_empty.all():
        raise Refusal(f"every row has a missing cell in {name!r}. Leave out empty columns.")
    rows = np.where(is_empty, is_empty.argmin(), np.arange(len(cells)))
    if isinstance(cells, list):
        return as_observations([cells[row] for row in rows], name), is_empty
    return Decoder(row_name).dense(cells.take(rows) if is_empty.any() else cells, name), is_empty


def layout_of(schema: pa.Schema, columns: Columns) -> Layout:
    return Layout(schema.names, columns).complete(any(map(pa.types.is_timestamp, schema.types[:1])))


def read_batches(
    batches: Iterable[pa.RecordBatch],
    schema: pa.Schema,
    columns: Columns,
    permissions: Permissions,
    release: Release = lambda part: None,
) -> Iterator[Steps]:
    """:param schema: of the whole table. The batches may leave out the columns that are not used."""
    layout = layout_of(schema, columns)
    wanted = [name for name in schema.names if name in (*layout.used(), *OTHER_KEYS)]

    def checked(batch: pa.RecordBatch) -> pa.RecordBatch:
        permissions.reserve(8 * batch.num_rows)  # a column of nulls has a length, but takes no room in the file
        batch.validate()
        return batch.select(wanted)

    batches = (checked(batch) for batch in batches if batch.num_rows)
    if (first := next(batches, None)) is None:
        return
    batches = chain([first], batches)
    numeric = {field.name for field in schema if is_numeric(field.type)}
    if is_step(layout, {name: stand_in(first[name]) for name in wanted}):
        layout.warn_of_unused(numeric.__contains__)
        (table := pa.Table.from_batches(batches)).validate(full=True)
        yield read_rows(layout, table.column, "row {} (counting from 0)".format, CellReader())
    else:
        layout.warn_of_unused(lambda name: name in numeric and schema.field(name).type.num_fields > 0, OTHER_KEYS)
        yield from read_runs(_episodes(batches, release), columns)


def _episodes(batches: Iterable[pa.RecordBatch], release: Release) -> Iterator[dict[str, Any]]:
    n_read = 0
    for batch in batches:
        decoder = Decoder(lambda row, first=n_read: f"episode {first + row}", release)  # type: ignore[misc]
        parts = [decoder.rows(batch[name], name) for name in batch.schema.names]
        yield from (dict(zip(batch.schema.names, row, strict=True)) for row in zip(*parts, strict=True))
        n_read += batch.num_rows


def read_frame(frame: Any, columns: Columns) -> Iterator[Steps]:
    """Read a pandas DataFrame. Its cells may hold arrays of any shape, which Arrow's cannot."""
    if frame.index.name is None and frame.index.dtype.kind == "M":
        frame = frame.rename_axis("timestamp")
    if levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(levels)
    frame = frame.dropna(how="all")
    layout = Layout(frame.columns, columns).complete(any(map(is_dated, frame.iloc[:1, :1].to_numpy(object).flat)))
    if len(frame) == 0:
        return
    first = {
        name: frame[name].iloc[frame[name].notna().argmax()] for name in (*layout.used(), *OTHER_KEYS) if name in frame
    }
    if not is_step(layout, first):
        yield from read_runs(frame.to_dict("records"), columns)
        return

    def cells_of(name: Any) -> Any:
        series, is_empty = frame[name], frame[name].isna().to_numpy()
        if isinstance(first[name], Mapping) or np.ndim(first[name]):
            return series.where(~is_empty, None).tolist()
        return pa.array(series.to_numpy(str), mask=is_empty) if series.dtype == object else pa.array(series)

    layout.warn_of_unused({name for name, dtype in frame.dtypes.items() if dtype.kind in "biuf"}.__contains__)
    yield read_rows(layout, cells_of, lambda row: f"row {frame.index[row]}", CellReader())
