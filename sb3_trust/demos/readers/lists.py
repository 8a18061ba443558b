"""Arrow's nested lists as arrays, decoded a whole column at a time."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from sb3_trust.demos.files import Refusal
from sb3_trust.demos.steps import RowName
from sb3_trust.ops.observations import index_obs

#: Called with each part once it is read, so that a memory-mapped source can give back its pages.
Release = Callable[[np.ndarray], None]

#: Values checked or copied at a time.
_CHUNK = 2**18


def is_numeric(kind: pa.DataType) -> bool:
    while isinstance(inner := getattr(kind, "storage_type", None) or getattr(kind, "value_type", None), pa.DataType):
        kind = inner
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def stand_in(column: pa.Array) -> Any:
    """Zeros with the shape and the kind of the column's first value, which may be large."""
    shape, values = [], _storage(column[column.is_valid().index(True).as_py() :] if column.null_count else column)
    while _is_list(values.type):
        values = _storage(values[:1].flatten())
        shape.append(len(values))
    if pa.types.is_struct(values.type):
        parts = zip(values.type, values.flatten(), strict=True)
        return {field.name: np.broadcast_to(0, (*shape, *np.shape(stand_in(part)))) for field, part in parts}
    return np.broadcast_to(0.0 if pa.types.is_floating(values.type) else 0, shape)


class Decoder:
    def __init__(self, row_name: RowName, release: Release = lambda part: None):
        self._row_name, self._release = row_name, release

    def rows(self, column: pa.Array, name: str) -> list[Any]:
        """The cells of a column with one row an episode. Lists become arrays that own their memory."""
        column = _storage(column)
        if pa.types.is_struct(column.type):
            fields = zip(column.type, column.flatten(), strict=True)
            parts = {field.name: self.rows(part, f"{name}[{field.name!r}]") for field, part in fields}
            return [dict(zip(parts, row, strict=True)) for row in zip(*parts.values(), strict=True)]
        if name == "infos" or not _is_list(column.type):
            column.validate(full=True)
            return [cell.values if _is_list(column.type) else cell.as_py() for cell in column]
        self._refuse_nulls(column, name, np.arange(len(column) + 1))
        steps, offsets = _unnest(column)
        bounds = offsets.astype(np.int64) - offsets[0]
        if (np.diff(bounds) < 0).any():
            raise Refusal(f"the column {name} is damaged: its offsets decrease")
        values = self.dense(steps, name, bounds)
        return [index_obs(values, slice(*pair)) for pair in pairwise(bounds)]

    def dense(self, values: pa.Array, name: str, bounds: np.ndarray | None = None) -> Any:
        """Steps as one array, or as a dict of arrays. Row i of the table has those from bounds[i] to bounds[i + 1]."""
        shape, bounds = [len(values)], np.arange(len(values) + 1) if bounds is None else bounds
        while True:
            values = _storage(values)
            self._refuse_nulls(values, name, bounds)
            if pa.types.is_struct(values.type) and len(shape) == 1:
                fields = zip(values.type, values.flatten(), strict=True)
                return {field.name: self.dense(part, f"{name}[{field.name!r}]", bounds) for field, part in fields}
            if not _is_list(values.type):
                break
            values, offsets = _unnest(values)
            shape.append(self._common_width(offsets, name, bounds))
            bounds = bounds * shape[-1]
        if len(values) and not is_numeric(values.type):
            raise Refusal(f"the column {name} must hold numbers, but holds {values.type}")
        flat = np.empty(len(values), values[:0].to_numpy(zero_copy_only=False).dtype if len(values) else float)
        for start in range(0, len(flat), _CHUNK):
            flat[start : start + _CHUNK] = part = values[start : start + _CHUNK].to_numpy(zero_copy_only=False)
            self._release(part)
        return flat.reshape(shape)

    def _common_width(self, offsets: np.ndarray, name: str, bounds: np.ndarray) -> int:
        width = int(offsets[1] - offsets[0]) if len(offsets) > 1 else 0
        for start in range(0, len(offsets) - 1, _CHUNK):
            widths = np.diff(part := offsets[start : start + _CHUNK + 1])
            if len(odd := np.flatnonzero(widths != width)):
                raise Refusal(
                    f"{self._row_at(start + odd[0], bounds)}: {name} is not a regular array: "
                    f"an axis has length {widths[odd[0]]} there and {width} before"
                )
            self._release(part)
        return width

    def _refuse_nulls(self, values: pa.Array, name: str, bounds: np.ndarray) -> None:
        if values.null_count:
            position = 0 if values.null_count == len(values) else values.is_null().index(True).as_py()
            raise Refusal(f"{self._row_at(position, bounds)}: {name} has a missing (null or NaN) value")

    def _row_at(self, position: int, bounds: np.ndarray) -> str:
        return self._row_name(int(np.searchsorted(bounds, position, side="right")) - 1)


def _storage(array: pa.Array) -> pa.Array:
    """`datasets` wraps nested lists in extension types such as Array2D."""
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _unnest(lists: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The values of the lists, and where each list starts."""
    if pa.types.is_fixed_size_list(lists.type):
        return lists.flatten(), np.arange(len(lists) + 1) * lists.type.list_size
    offsets = lists.offsets.to_numpy() if len(lists) else np.zeros(1, np.int32)
    if not 0 <= offsets[0] <= offsets[-1] <= len(lists.values):
        raise Refusal("the table is damaged: a list reaches beyond its values")
    return lists.values[int(offsets[0]) : int(offsets[-1])], offsets
