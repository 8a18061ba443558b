"""Read what earlier releases pickled, wherever their classes have gone since."""

import base64
import io
import json
import pickle
import zipfile
from collections.abc import Callable
from importlib import import_module
from typing import IO, Any

from stable_baselines3.common.save_util import is_json_serializable


class Retired:
    """Stands in for a class that no longer exists. ``vars()`` gives the saved attributes to a migration."""


#: Each class that a release pickled and that has moved: its new module and name, or ``None`` if it is retired.
MOVES: dict[tuple[str, str], tuple[str, str] | None] = {
    # The algorithms that limit costs read these in their ``_migrate``.
    ("sb3_trust.common.costs", "CostTracker"): None,
    ("sb3_trust.trust_region.cost_estimate", "CostEstimator"): None,
    ("sb3_trust.trust_region.aim", "Scatter"): None,
    **{
        ("sb3_trust.common.replay", name): ("sb3_trust.core.replay", name)
        for name in ("TrustReplayBuffer", "TrustDictReplayBuffer", "TrustHerReplayBuffer")
    },
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in MOVES:
            return super().find_class(module, name)
        moved = MOVES[module, name]
        return Retired if moved is None else getattr(import_module(moved[0]), moved[1])


def unpickle(source: bytes | IO[bytes]) -> Any:
    return _Unpickler(io.BytesIO(source) if isinstance(source, bytes) else source).load()


def migrated(
    archive: io.BytesIO, custom_objects: dict[str, Any], migrate: Callable[[dict[str, Any]], None]
) -> tuple[io.BytesIO, dict[str, Any]]:
    """An older zip with its attributes brought up to date, and the ``custom_objects`` with which SB3 is to load it.

    :param migrate: changes the attributes in place. Those that pickle none of our classes are still SB3's entries.
    """
    result = io.BytesIO()
    with zipfile.ZipFile(archive) as old, zipfile.ZipFile(result, "w") as new:
        saved = json.loads(old.read("data"))
        for name, entry in saved.items():
            if name not in custom_objects and isinstance(entry, dict) and ":serialized:" in entry:
                pickled = base64.b64decode(entry[":serialized:"])
                if b"sb3_trust." in pickled:
                    saved[name] = unpickle(pickled)
        migrate(saved)
        objects = {name: value for name, value in saved.items() if not is_json_serializable(value)}
        new.writestr("data", json.dumps(saved | dict.fromkeys(objects)))
        for name in set(old.namelist()) - {"data"}:
            new.writestr(name, old.read(name))
    return result, objects | custom_objects
