"""Hand a long list of arguments on, so that a class spells it out only in its signature."""

from typing import Any


def arguments(names: dict[str, Any], without: tuple[str, ...] = ()) -> dict[str, Any]:
    """A constructor's arguments, from its ``locals()`` on entry, to hand on to its parent's."""
    return {name: value for name, value in names.items() if name not in ("self", "__class__", *without)}
