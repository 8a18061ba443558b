"""A column of step numbers or times as numbers. Times become seconds, so a date and a time of day can be added."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sb3_trust._alerts import warn
from sb3_trust.demos.cells import TEXT, CellReader, trimmed
from sb3_trust.demos.files import Refusal

_NO_NUMBER = r"\d[-/:]\d|\d\.\d+\.\d|\d[-/ .]+\pL|\pL{3}[ .]+\d"
_PARTS = (
    r"^(?P<date>.*?)(?:(?:^|[ t_]+)(?P<hour>[01]?\d|2[0-4]):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:\.\d+)?))?"
    r" ?(?P<half>[ap]m)? ?[a-z]*(?:(?P<sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?)?$"
)
#: With spaces for all punctuation. The empty one reads a time of day.
_DATES = [
    "",
    "%Y %m %d",
    "%Y %b %d",
    *(f"{each} %{year}" for each in ("%d %m", "%m %d", "%d %b", "%b %d", "%d %B", "%B %d") for year in "Yy"),
]


def is_dated(cell: Any) -> bool:
    return bool(re.match(r"\W*\w+[-./ ]\w+[-./, ]+\d+[ T,]+\d\d?:\d\d", str(cell)))


def clock(cells: Any, name: str, row_name: Callable[[int], str], is_needed: bool) -> np.ndarray:
    """float64, with NaN for a missing cell.

    :param is_needed: if not, a column whose very first cell is no time gives a warning, and a clock that stands still
    """
    if not isinstance(cells, np.ndarray) and cells.type not in TEXT:
        cells = cells.to_numpy(zero_copy_only=False)
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "mM":
        return np.divide(cells - np.zeros(1, cells.dtype), np.timedelta64(1, "s"))
    cells = trimmed(pa.array(cells.astype(str)) if isinstance(cells, np.ndarray) else cells)
    try:
        _read(cells[: cells.is_valid().index(True).as_py() + 1], name, row_name)
    except Refusal as error:
        if is_needed:
            raise
        warn(f"The demonstrations keep their order, and are not checked for gaps in time: {error}")
        return np.zeros(len(cells))
    return _read(cells, name, row_name)


def _read(cells: Any, name: str, row_name: Callable[[int], str]) -> np.ndarray:
    if not pc.any(pc.match_substring_regex(cells, _NO_NUMBER)).as_py():
        return CellReader(decimal_commas=True).numbers(cells, name, row_name)

    fields = pc.extract_regex(pc.replace_substring(pc.ascii_lower(cells), ",", "."), _PARTS)
    dates, hour, minute, second, half, sign, zone_hour, zone_minute = fields.flatten()
    hours = np.where(_is(half, ""), _number(hour), _number(hour) % 12 + 12 * _is(half, "pm"))
    zone = np.where(_is(sign, "-"), -1, 1) * (60 * _number(zone_hour) + _number(zone_minute))
    codes = dates.fill_null("").dictionary_encode()
    rows, names = np.array(codes.indices), codes.dictionary.to_pylist()
    # 01/02/2024 is read both ways. That is harmless if only one gives dates, or both give the same intervals.
    readings = np.array([[_day(date, form) for date in names] for form in _DATES])
    is_read = ~np.isnan(readings)[:, rows] | np.array(cells.is_null())
    found = readings[is_read.all(axis=1)]
    if len(found) and not np.any(np.ptp(found - np.nanmin(found, axis=1, keepdims=True), axis=0) > 0):
        return found[0, rows] + 60 * (60 * hours + _number(minute) - zone) + _number(second)
    row = int(is_read.argmin(axis=1).max()) * (not len(found))
    problem = "whose day and month could be swapped" if len(found) else "which is no time that can be read"
    raise Refusal(f"{row_name(row)}: {name} is {cells[row].as_py()!r:.60}, {problem}. Write it as 2024-05-31 13:45.")


def _is(cells: Any, text: str) -> np.ndarray:
    return np.array(pc.equal(cells, text).fill_null(False))


def _number(cells: Any) -> np.ndarray:
    return np.array(pc.utf8_lpad(cells, 1, "0").cast(pa.float64()))


def _day(date: str, form: str) -> float:
    """Seconds since 1900, or NaN. Those who write dates with points put the day before the month."""
    with suppress(ValueError):
        if not (form.startswith("%m") and "." in date.rstrip(".")):
            return (datetime.strptime(re.sub(r"\W+", " ", date).strip(), form) - datetime(1900, 1, 1)).total_seconds()
    return np.nan
