"""CSV files with one row a step, as programs and spreadsheets save them."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from sb3_trust.demos.episode import Episode
from sb3_trust.demos.readers.cells import CellReader
from sb3_trust.demos.readers.files import Permissions, Refusal, parsing
from sb3_trust.demos.readers.names import Columns, Layout
from sb3_trust.demos.readers.steps import LABELS
from sb3_trust.demos.readers.tables import label_numbers, read_rows

_SEPARATORS = ",;\t|"
#: How far into a file its header is looked for.
_HEAD_BYTES, _HEAD_LINES = 2**20, 100
_LOOKS_NUMERIC = re.compile(r"\s*([-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?|true|false)\s*", re.IGNORECASE)


@dataclass
class _Header:
    layout: Layout
    separator: str
    #: Its line, counting from 1, and the byte at which the next line starts.
    line: int
    end: int
    #: The cells of the first row below it that has any.
    sample: list[str]


def read_file(path: Path, columns: Columns, permissions: Permissions) -> list[Episode]:
    """Read a CSV file. Errors count its rows from 1, as an editor or a spreadsheet does."""
    header = _find_header(path, columns)
    if not header.sample:
        raise Refusal(f"the table is empty: there is no row below its header in row {header.line}")
    layout = header.layout
    sample = dict(zip(layout.names, header.sample, strict=False))
    layout.warn_of_unused(lambda name: bool(_LOOKS_NUMERIC.fullmatch(sample.get(name, ""))))

    cells, labels = CellReader(decimal_commas=header.separator == ";"), layout.used(*LABELS)
    positions = {name: layout.names.index(name) for name in layout.used()}
    parts: dict[str, list[Any]] = {name: [] for name in positions}
    lines = []
    permissions.reserve(path.stat().st_size)
    with parsing("the CSV file"):
        for batch, rows in _batches(path, header):
            permissions.reserve(8 * len(rows) * len(positions))
            lines.append(rows)
            for name, position in positions.items():
                if name in labels:
                    text = pc.ascii_trim_whitespace(batch[position])
                    parts[name].append(pc.if_else(pc.equal(text, ""), None, text))
                else:
                    parts[name].append(cells.numbers(batch[position], name, lambda row, rows=rows: f"row {rows[row]}"))  # type: ignore[misc]
    cells.check_decimal_marks()

    def column(name: str) -> np.ndarray:
        if name in labels:
            return label_numbers(pa.chunked_array(parts[name]))
        values = np.concatenate(parts[name])
        # Text has no types, and Discrete observations and actions are whole numbers.
        is_whole = name in layout.used("obs", "acts", "next_obs") and all(map(_is_whole, parts[name]))
        return values.astype(np.int64) if is_whole else values

    return read_rows(layout, column, lambda row: f"row {np.concatenate(lines)[row]}", permissions)


def _is_whole(values: np.ndarray) -> bool:
    return bool(((values == np.rint(values)) & (np.abs(values) < 2**53)).all())


def _find_header(path: Path, columns: Columns) -> _Header:
    """The line and the separator that give the most of the wanted names. So a title above the table does no harm."""
    with path.open("rb") as file:
        raw = file.read(_HEAD_BYTES).splitlines(keepends=True)[:_HEAD_LINES]
    lines = [line.decode("utf-8-sig", errors="replace") for line in raw]

    def cells(line: str, separator: str) -> list[str]:
        with parsing("the CSV file"):
            return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]

    found, failures = [], []
    for index, line in enumerate(lines):
        for separator in _SEPARATORS:
            names = cells(line, separator)
            try:
                layout = Layout(names, columns)
                layout.require_complete()
                found.append((-len(layout.used()), index, separator, layout))
            except Refusal as error:
                failures.append((-sum(name[:1].isalpha() for name in names), index, str(error)))
    if not found:
        _, index, problem = min(failures)
        raise Refusal(f"read as a CSV file with its header in row {index + 1}: {problem}")
    _, index, separator, layout = min(found, key=lambda candidate: candidate[:2])
    sample = next(filter(any, (cells(line, separator) for line in lines[index + 1 :])), [])
    return _Header(layout, separator, index + 1, sum(map(len, raw[: index + 1])), sample)


def _batches(path: Path, header: _Header) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """The rows that are not empty, as text, with their numbers in the file."""
    (batches, gaps), n_read = _read_text(path, header), 0
    while batches:
        batch = batches.popleft()
        counts = np.arange(n_read, n_read := n_read + batch.num_rows) + 1
        rows = header.line + counts + np.searchsorted(gaps - np.arange(len(gaps)), counts, side="right")
        filled = np.zeros(batch.num_rows, bool)
        for cells in batch.columns:
            if not filled.all():
                filled |= pc.binary_length(pc.ascii_trim_whitespace(cells)).to_numpy() > 0
        yield (batch, rows) if filled.all() else (batch.filter(filled), rows[filled])


def _read_text(path: Path, header: _Header) -> tuple[deque[pa.RecordBatch], np.ndarray]:
    """All the cells below the header, and the numbers of the blank rows of another width that were skipped."""
    names, sample = header.layout.names, header.sample
    # Some programs end the header with a separator but not the rows, or the other way round.
    width = len(names) if any(names[len(sample) :]) or any(sample[len(names) :]) else len(sample)
    skipped: list[int] = []
    faults: list[str] = []

    def on_other_width(row: Any) -> str:
        if row.text.strip(f' \t"{header.separator}'):
            faults.append(f"row {header.line + row.number} has {row.actual_columns} cells, but the header has {width}")
            return "error"
        skipped.append(row.number)
        return "skip"

    labels = [str(position) for position in range(width)]
    with pa.OSFile(str(path)) as file:
        file.seek(header.end)
        try:
            # The streaming open_csv would free the handler on a thread of its own, which aborts an exiting interpreter.
            table = pyarrow.csv.read_csv(
                file,
                pyarrow.csv.ReadOptions(column_names=labels, use_threads=False, block_size=2**22),
                pyarrow.csv.ParseOptions(
                    delimiter=header.separator,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=on_other_width,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(labels, pa.string()), check_utf8=False),
            )
        except pa.ArrowInvalid:
            if faults:
                raise Refusal(faults[0]) from None
            raise
    return deque(table.to_batches()), np.array(skipped, np.int64)
