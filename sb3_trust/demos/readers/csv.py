"""CSV files with one row a step. pyarrow splits every row, the header too."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from sb3_trust.demos.cells import VECTOR, CellReader
from sb3_trust.demos.files import Permissions, Refusal, parsing
from sb3_trust.demos.names import Columns, Layout, leaves
from sb3_trust.demos.readers.tables import read_rows
from sb3_trust.demos.steps import Steps
from sb3_trust.demos.times import is_dated

#: A comma comes late, because it may be a decimal mark between other separators.
_SEPARATORS = "\t;|,"
#: How far into a file its header is looked for.
_HEAD_BYTES, _HEAD_LINES = 2**20, 30
_LOOKS_NUMERIC = re.compile(r"\[?\s*([-+]?[.,]?\d[-+\d.,e\s]*|true|false)\]?", re.IGNORECASE)


def read_file(path: Path, columns: Columns, permissions: Permissions) -> Iterator[Steps]:
    """Errors count the rows from 1, as a spreadsheet does."""
    permissions.reserve(path.stat().st_size)
    content = path.read_text("utf-8-sig", "replace").encode() + b"\n"
    head = content[:_HEAD_BYTES].splitlines(keepends=True)
    positions = [each for each in leaves(columns or {}) if each is not None]
    is_numbered = bool(positions) and all(isinstance(each, Integral) for each in positions)
    with parsing("the CSV file"):
        top, separator, layout, has_header = (_by_position if is_numbered else _by_header)(head, columns)
        below = (_cells(head, line, separator) for line in range(top + has_header, min(len(head), top + _HEAD_LINES)))
        names, sample = layout.names, next(filter(any, below), [])
        layout.complete(any(map(is_dated, sample[:1])))
        # Some programs end the header with a separator but not the rows, or the other way round.
        width = len(names) if any(names[len(sample) :]) or any(sample[len(names) :]) or not sample else len(sample)
        body = pa.py_buffer(content)[sum(map(len, head[:top])) :]
        table, rows = _read_rows(body, separator, width, has_header, first_row=top + 1)
    del content, body
    if not len(rows):
        raise Refusal(f"the table is empty: there is no row below its header in row {top + 1}")
    permissions.reserve(8 * len(rows) * len(layout.used()))
    columns_by_name = dict(zip(names, table.columns, strict=False))
    layout.warn_of_unused(lambda name: name in columns_by_name and _is_number(columns_by_name[name][0].as_py()))
    yield read_rows(layout, columns_by_name.__getitem__, lambda row: f"row {rows[row]}", CellReader(separator == ";"))


def _is_number(cell: str) -> bool:
    return bool(_LOOKS_NUMERIC.fullmatch(cell.strip()))


def _parse(text: pa.Buffer, separator: str, on_other_width: Any, names: Sequence[str] = ()) -> pa.Table:
    # The streaming open_csv would free the handler on a thread of its own, which aborts an exiting interpreter.
    # In one block, a quote that is never closed takes the rest of the file, where it can be found.
    reading = pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=min(len(text) + 1, 2**28))
    rules = {"newlines_in_values": True, "ignore_empty_lines": False, "invalid_row_handler": on_other_width}
    as_text = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()))
    return pyarrow.csv.read_csv(text, reading, pyarrow.csv.ParseOptions(delimiter=separator, **rules), as_text)


def _cells(head: list[bytes], line: int, separator: str) -> list[str]:
    """The row that starts at a line. A quoted cell may go on below it."""
    with suppress(pa.ArrowInvalid):
        text = pa.py_buffer(b"".join(head[line : line + _HEAD_LINES]))
        return [name.strip(' \t"') for name in _parse(text, separator, lambda row: "skip").column_names]
    return []


def _by_header(head: list[bytes], columns: Columns) -> tuple[int, str, Layout, bool]:
    """The line and the separator that give the most of the wanted names. So a title above the table does no harm."""
    found, failures = [], []
    for line in range(min(len(head), _HEAD_LINES)):
        for separator in [each for each in _SEPARATORS if each.encode() in b"".join(head[line : line + 2])] or ",":
            names = _cells(head, line, separator)
            try:
                found.append((line, separator, Layout(names, columns).complete(), True))
            except Refusal as error:
                failures.append((-sum(name[:1].isalpha() and not _is_number(name) for name in names), line, str(error)))
    if found:
        return max(found, key=lambda candidate: len(candidate[2].used()))
    n_words, line, problem = min(failures)
    if not n_words:
        raise Refusal("it has no header. Give the columns' positions, as in columns={'obs': [0, 1], 'acts': 2}")
    raise Refusal(f"read as a CSV file in UTF-8, with its header in row {line + 1}: {problem}")


def _by_position(head: list[bytes], columns: Columns) -> tuple[int, str, Layout, bool]:
    """The table starts at the first line with a number in a wanted column. Whatever stands above it is a heading."""
    for line in range(min(len(head), _HEAD_LINES)):
        for separator in _SEPARATORS + " ":
            cells = _cells(head, line, separator)
            with suppress(Refusal):
                layout = Layout(range(len(cells)), columns)
                if len(cells) > 1 and any(_is_number(cells[position]) for position in layout.used()):
                    break
        else:
            continue
        if (numbers := [*filter(None, cells)]) == [*map(str, range(len(numbers)))]:
            raise Refusal(f"row {line + 1} could be a header or a step. If it is a header, give its names as strings.")
        return line, separator, layout.complete(), False
    raise Refusal(f"none of the first {_HEAD_LINES} rows has numbers in the columns {leaves(columns)}, counting from 0")


def _read_rows(body: Any, separator: str, width: int, has_header: bool, first_row: int) -> tuple[pa.Table, np.ndarray]:
    """The rows that are not empty, as text, and their numbers in the file."""
    skipped: list[int] = []
    faults: list[str] = []

    def on_other_width(row: Any) -> str:
        if row.text.strip(f' \t"{separator}') and row.number > has_header:
            hint = " Is a quote left open?" * ('"' in row.text)
            faults.append(f"row {first_row + row.number - 1} has {row.actual_columns} cells, and not {width}.{hint}")
            return "error"
        skipped.append(row.number - 1)
        return "skip"

    try:
        table = _parse(body, separator, on_other_width, [*map(str, range(width))])
    except pa.ArrowInvalid as error:
        raise Refusal(faults[0] if faults else f"{error}. Is a quote left open?") from None
    rows = np.delete(np.arange(len(table) + len(skipped)), skipped) + first_row
    is_empty = np.ones(len(table), bool)
    mark = rf"\x{ord(separator):02x}"
    a_row = rf"\n([^\n{mark}]*{mark}){{{min(width - 1, 999)}}}"
    for cells in table.columns:
        is_empty[is_empty] = np.array(pc.equal(pc.utf8_trim_whitespace(cells.filter(is_empty)), ""))
        if pc.any(pc.match_substring(cells, "\n")).as_py():
            holds_rows = pc.and_not(pc.match_substring_regex(cells, a_row), pc.match_substring_regex(cells, VECTOR))
            if (row := pc.index(holds_rows, True).as_py()) >= 0:
                raise Refusal(f"row {rows[row]} opens a quote that takes in the rows below it. Close or remove it.")
    is_kept = ~is_empty & (rows >= first_row + has_header)
    return table.filter(is_kept), rows[is_kept]
