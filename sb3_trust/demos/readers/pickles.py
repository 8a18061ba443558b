"""Pickles of imitation's classes, read without imitation."""

import pickle
from pathlib import Path
from typing import Any

from sb3_trust.demos.readers.files import Permissions, Refusal, parsing


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "imitation":
            # Only the fields matter, and pickle sets those on an empty class of the same name.
            return type(name, (), {})
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError) as error:
            raise Refusal(f"the pickle needs {module}.{name}, which cannot be imported here ({error})") from error


def unpickle(path: Path, permissions: Permissions) -> Any:
    """The object in a pickle file, with stand-ins for imitation's classes."""
    permissions.require_pickle("it is a pickle")
    permissions.reserve(path.stat().st_size)
    with parsing("the pickle"), path.open("rb") as file:
        return _Unpickler(file).load()
