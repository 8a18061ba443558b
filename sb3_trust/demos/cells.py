"""Numbers and vectors from cells of text, as programs and spreadsheets write them."""

from bisect import bisect_left
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sb3_trust.demos.files import Refusal

TEXT = (pa.string(), pa.large_string())
_THOUSANDS = r"^[-+]?[1-9]\d{0,2},\d{3}$"
_WORDS = {"true": "1", "yes": "1", "on": "1", "false": "0", "no": "0", "off": "0"}
_MISSING = ["", "na", "n/a", "#n/a", "nan", "nat", "none", "null"]
#: How Python, NumPy and torch print a vector, and what of that is not its numbers.
VECTOR, _WRAPPING = r"^\s*(\[|\(.*,|(array|tensor)\()", r"dtype=[\w.]+|[\w.]*\(|[\[\]),]"


def trimmed(cells: Any) -> Any:
    """Without the spaces and quotes around them, and null where they are empty or say that they are."""
    text = pc.utf8_trim(cells, ' \t\r\n"\xa0')
    return pc.if_else(pc.is_in(pc.ascii_lower(text), pa.array(_MISSING, text.type)), None, text)


class CellReader:
    """Reads the cells of one table, and makes sure that they agree on what a comma means.

    :param decimal_commas: whether a comma is known to be the decimal mark, as it is between semicolons
    """

    def __init__(self, decimal_commas: bool = False) -> None:
        self._comma_is_decimal = decimal_commas
        #: Where each mark was first met.
        self._first: dict[str, str] = {}

    def numbers(self, cells: Any, name: str, row_name: Any) -> np.ndarray:
        """float64, with NaN for a missing cell. Cells that hold vectors give a second axis."""
        try:
            values = cells.cast(pa.float64())
        except pa.ArrowInvalid:
            cells = trimmed(cells)
            if pc.any(pc.match_substring_regex(cells, VECTOR)).as_py():
                return self._vectors(cells, name, row_name)
            values = self._spelt_numbers(cells, name, row_name)
        self._find_mark(".", cells, name, row_name)
        return np.array(values)

    def _spelt_numbers(self, cells: Any, name: str, row_name: Any) -> Any:
        if len(commas := cells.filter(pc.match_substring(cells, ","))):
            self._find_mark(",", cells, name, row_name)
            self._comma_is_decimal |= not pc.all(pc.match_substring_regex(commas, _THOUSANDS)).as_py()
        text = pc.replace_substring(pc.replace_substring(pc.ascii_lower(cells), ",", "."), "−", "-")
        words = pa.array(_WORDS.values(), text.type).take(pc.index_in(text, pa.array(_WORDS, text.type)))
        if (row := _first_unreadable(text := pc.coalesce(words, text))) < len(text):
            found = f"{row_name(row)}: {name} is {cells[row].as_py()!r:.60}"
            raise Refusal(f"{found}, but it must be a plain number such as -1234.5")
        return text.cast(pa.float64())

    def _vectors(self, cells: Any, name: str, row_name: Any) -> np.ndarray:
        rows = np.flatnonzero(np.array(cells.is_valid()))
        bare = pc.replace_substring_regex(cells.drop_null(), _WRAPPING, " ")
        parts = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(bare))
        widths = np.array(pc.list_value_length(parts))
        if len(odd := np.flatnonzero(widths != (width := np.bincount(widths).argmax()))):
            found = f"{row_name(rows[odd[0]])}: {name} holds {widths[odd[0]]} numbers"
            raise Refusal(f"{found}, but most of its cells hold {width}")
        numbers = CellReader().numbers(pc.list_flatten(parts), name, lambda at: row_name(rows[at // width]))
        values = np.full((len(cells), width), np.nan)
        values[rows] = numbers.reshape(-1, width)
        return values

    def _find_mark(self, mark: str, cells: Any, name: str, row_name: Any) -> None:
        if mark not in self._first and (row := pc.index(pc.match_substring(cells, mark), True).as_py()) >= 0:
            self._first[mark] = f"{row_name(row)}: {name} is {cells[row].as_py()!r:.60}"

    def check_decimal_marks(self) -> None:
        """Call after the last cell. 1,234 and 1.234 can each be a thousand times off, so neither is guessed."""
        advice = "Save the numbers with one decimal mark, and without thousands separators."
        if len(self._first) == 2:
            raise Refusal(
                f"some numbers have a comma ({self._first[',']}), and some a point ({self._first['.']}). {advice}"
            )
        if "," in self._first and not self._comma_is_decimal:
            raise Refusal(f"{self._first[',']}, whose comma could mark decimals or thousands. {advice}")


def _first_unreadable(text: Any) -> int:
    """The first row that Arrow cannot cast, which its error does not name. It is the length if there is none."""

    def fails(last: int) -> bool:
        with suppress(pa.ArrowInvalid):
            text[: last + 1].cast(pa.float64())
            return False
        return True

    return bisect_left(range(len(text)), True, key=fails) if fails(len(text)) else len(text)
