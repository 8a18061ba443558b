"""Hand a long list of arguments on, so that a class spells it out only in its signature."""

import inspect
from typing import Any


def arguments(names: dict[str, Any], without: tuple[str, ...] = ()) -> dict[str, Any]:
    """A constructor's arguments, from its ``locals()`` on entry, to hand on to its parent's."""
    return {name: value for name, value in names.items() if name not in ("self", "__class__", *without)}


def taken_by(parent: type, names: dict[str, Any]) -> dict[str, Any]:
    """Those of a constructor's ``locals()`` that are public arguments of ``parent`` too."""
    return {name: names[name] for name in parameters(parent) if name in names}


def parameters(cls: type) -> dict[str, Any]:
    """The annotation of each public argument of a constructor, with those that its ``**kwargs`` hand to a parent."""
    found: dict[str, Any] = {}
    for parent in cls.__mro__[:-1]:
        if "__init__" in vars(parent):
            taken = list(inspect.signature(vars(parent)["__init__"]).parameters.values())[1:]
            named = [each for each in taken if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
            found = {each.name: each.annotation for each in named if not each.name.startswith("_")} | found
            if not any(each.kind is each.VAR_KEYWORD for each in taken):
                break
    return found
