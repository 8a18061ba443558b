"""What OfflineCPO learns beside CPO's networks, stored as the tensors and plain values that load without any code."""

from dataclasses import dataclass, fields, is_dataclass
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np
import torch as th

from sb3_trust.offline.estimate import Estimate
from sb3_trust.offline.plant import Plant

Weights = dict[str, th.Tensor]


@dataclass
class Learnt:
    """SB3 saves and loads it as it does a network."""

    plant: Plant | None = None
    clone: Weights | None = None
    #: Where CPO last stood, so that it can go on from there after the clone was returned.
    frontier: Weights | None = None
    estimate: Estimate | None = None

    def state_dict(self) -> dict[str, Any]:
        return pack(self)

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        vars(self).update(vars(unpack(Learnt, state)))


def pack(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: pack(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, dict):
        return {key: pack(part) for key, part in value.items()}
    if isinstance(value, list):
        return [pack(part) for part in value]
    return th.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value


def unpack(kind: Any, packed: Any) -> Any:
    """The inverse of ``pack``. The classes come from the annotations, so the file names none."""
    if packed is None:
        return None
    if get_origin(kind) is UnionType:
        return unpack(get_args(kind)[0], packed)
    if get_origin(kind) is list:
        return [unpack(get_args(kind)[0], part) for part in packed]
    if isinstance(kind, type) and is_dataclass(kind):
        return kind(**{name: unpack(hint, packed[name]) for name, hint in get_type_hints(kind).items()})
    return packed.numpy(force=True) if kind is np.ndarray else packed
