"""Find the class that a file names among those that the program already has. Nothing is imported."""

import gc
import inspect
import sys
from collections.abc import Iterable


class NeedsCode(Exception):
    """The file holds something that only its own code could build. The message names that."""


def replaced_method(kind: type, names: Iterable[str]) -> str | None:
    """One of the names that is a method of ``kind``. A class stored under it would be called in the method's place."""
    return next((name for name in names if inspect.isroutine(getattr(kind, name, None))), None)


def _descendants(kinds: Iterable[type]) -> set[type]:
    return {each for kind in kinds for each in (kind, *_descendants(type.__subclasses__(kind)))}


def _namesakes(module: str, name: str, kinds: Iterable[type]) -> list[type]:
    found = [each for each in _descendants(kinds) if each.__name__ == name]
    # The script that was run then may be imported now, and the other way round.
    found = [each for each in found if each.__module__ == module] or [
        each for each in found if "__main__" in (module, each.__module__)
    ]
    # A notebook's cell that runs again leaves the earlier class behind.
    return [each for each in found if getattr(sys.modules.get(each.__module__), name, None) is each] or found


def find_class(module: str, name: str, kinds: tuple[type, ...]) -> type:
    """The one subclass of any of ``kinds`` that has this name."""
    name = name.rpartition(".")[2]
    if len(_namesakes(module, name, kinds)) > 1:
        gc.collect()  # a class that was defined in a function outlives the call
    match _namesakes(module, name, kinds):
        case [only]:
            return only
        case []:
            expected = " or ".join(kind.__name__ for kind in kinds)
            raise NeedsCode(f"{module}.{name} (if that is a subclass of {expected}, import or define it first)")
    raise NeedsCode(f"{module}.{name} (the program has several classes of that name)")
