"""The table of steps that every reader yields."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sb3_trust.demos.episode import as_array, as_observations, is_scalar, named_arrays
from sb3_trust.demos.files import Refusal
from sb3_trust.ops.observations import concatenate_obs, map_obs, obs_parts

FLAGS = ("dones", "terminated", "truncated", "starts")
LABELS = ("episode", "env")
CLOCKS = ("step", "time")
_ONE_VALUE = ("rews", "costs", *FLAGS, *LABELS, *CLOCKS)

#: Names a row, given its position, as the user would look it up.
RowName = Callable[[int], str]


@dataclass
class Steps:
    """One row a step: a whole log, or one run of steps from a source that is already split."""

    #: By the fields of ``names.py``. ``obs`` may have one row more, which holds the final observation.
    columns: dict[str, Any]
    #: ``None``, or one entry a step that `read_infos` takes.
    infos: Any = None
    #: What the source says of a run as a whole, under `Episode`'s names. A log has ``None``.
    ending: dict[str, bool] | None = None
    #: By the source's name for a column, the rows in which it has no value.
    missing: dict[Any, np.ndarray] = field(default_factory=dict)
    row_name: RowName = "step {}".format
    #: Whether the rows are known to be in order even if no column shows it.
    is_ordered: bool = True

    def __len__(self) -> int:
        return len(self.columns["acts"])

    @classmethod
    def of(cls, values: Mapping[str, Any], where: str, n_final: int = 0, **options: Any) -> "Steps":
        """Steps from lists, tensors or arrays, which must agree in length.

        :param values: single values among them describe a whole run, as its total reward does, and are left out
        :param n_final: 1 if ``obs`` ends with the final observation
        """
        columns = {
            name: _column(name, value, f"{where}: {name}")
            for name, value in values.items()
            if name in ("obs", "acts") or not (name == "infos" or value is None or is_scalar(value))
        }
        # imitation's lazy list would decode jsonpickle, which can run code. torch collates infos into one dict, which
        # says nothing of single steps.
        infos = getattr(values.get("infos"), "_encoded_list", values.get("infos"))
        steps = cls(columns, None if isinstance(infos, Mapping) else infos, **options)
        for name, rows in (steps._arrays() | ({} if steps.infos is None else {"infos": steps.infos})).items():
            if len(rows) != (wanted := len(steps) + name.startswith("obs") * n_final):
                is_short = len(rows) == len(steps)
                hint = " If its final observation was not recorded, give it has_final_obs=False." if is_short else ""
                raise Refusal(f"{where}: {name} has length {len(rows)}, but {len(steps)} acts need {wanted}.{hint}")
        if "next_obs" in columns and _shapes(columns["next_obs"]) != _shapes(columns["obs"]):
            raise Refusal(f"{where}: obs and next_obs differ in shape: {steps._layout()}")
        if steps.ending is None and not steps.missing:
            floats = ((name, array) for name, array in steps._arrays().items() if array.dtype.kind == "f")
            steps.missing = {name: np.isnan(array).any(axis=tuple(range(1, array.ndim))) for name, array in floats}
        return steps

    @classmethod
    def joined(cls, batches: Iterable[Mapping[str, Any]]) -> "Steps":
        """imitation's batches as one log. They may be shuffled."""
        first, *others = parts = [cls.of(batch, f"batch {index}", ending={}) for index, batch in enumerate(batches)]
        for index, other in enumerate(others, 1):
            if other._layout() != first._layout():
                raise Refusal(f"batch {index} has the fields {other._layout()}, but batch 0 has {first._layout()}")
        values = {name: concatenate_obs([part.columns[name] for part in parts]) for name in first.columns}
        infos = [info for part in parts for info in ([None] * len(part) if part.infos is None else part.infos)]
        return cls.of(values | {"infos": infos}, "the batches", is_ordered=False)

    def any(self, masks: Iterable[np.ndarray]) -> np.ndarray:
        """The rows that are true in any of the masks, of which there may be none."""
        return np.any([np.zeros(len(self), bool), *masks], axis=0)

    def _arrays(self) -> dict[str, np.ndarray]:
        return {key: array for name, value in self.columns.items() for key, array in named_arrays(value, name).items()}

    def _layout(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape[1:] for name, array in self._arrays().items()}


def _shapes(obs: Any) -> Any:
    return map_obs(lambda array: array.shape[1:], obs)


def _column(name: str, value: Any, where: str) -> Any:
    column: Any
    if name in (*LABELS, *CLOCKS) and (column := np.asarray(value)).dtype.kind not in "biuf":
        if name in CLOCKS:
            from sb3_trust.demos.times import clock

            parts = column.reshape(len(column), -1).T
            column = np.column_stack([clock(part, name, "step {}".format, name == "step") for part in parts])
        else:
            column = np.unique(column.astype(str), return_inverse=True)[1].reshape(column.shape)
    else:
        column = (as_observations if name in ("obs", "next_obs", "costs") else as_array)(value, where)
    if name == "time" and column.shape[1:] == (2,):  # a date, and a time that may have its own date
        column = column[:, 1] + column[:, 0] * (np.nanmax(column[:, 1]) < 2 * 86_400)
    if name in _ONE_VALUE:
        column = map_obs(lambda array: array[:, 0] if array.shape[1:] == (1,) else array, column)
        if shapes := [array.shape[1:] for array in obs_parts(column) if array.ndim > 1]:
            raise Refusal(f"{where} must have one value a step, found steps of shape {shapes[0]}")
    if name == "rews" and column.dtype.kind != "f":
        return column.astype(np.float64)
    if name == "costs" and not isinstance(column, dict):
        return {"cost": column}
    return column.astype(bool, copy=False) if name == "action_masks" else column
