"""Parse a pickle into what it asks for, without importing or calling anything that it names."""

import io
import pickle
from typing import Any, ClassVar

from sb3_trust.storage.moves import moved

#: cloudpickle fills in a class or a function by calling one of these, in place of pickle's own way to set a state.
_STATE_SETTERS = ("_class_setstate", "_function_setstate")


class Recipe:
    """The record of a call that a pickle would make. A subclass stands for what is called, and names it."""

    module: ClassVar[str]
    name: ClassVar[str]
    args: tuple[Any, ...]
    state: Any
    #: What the pickle would append to the result, or the keys and values that it would set.
    items: list[Any]

    def __new__(cls, *args: Any) -> "Recipe":
        recipe = super().__new__(cls)
        recipe.args, recipe.state, recipe.items = args, None, []
        if cls.name in _STATE_SETTERS and isinstance(args[0], Recipe):
            args[0].state = args[1]
        return recipe

    def __call__(self, *args: Any) -> "Recipe":
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items.append((key, value))

    def append(self, item: Any) -> None:
        self.items.append(item)


class _Parser(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Recipe]:
        module, name = moved(module, name)
        return type("Recipe", (Recipe,), {"module": module, "name": name})


def parse(pickled: bytes) -> Any:
    """Plain values and containers, with a subclass of ``Recipe`` for each name and an instance for each call."""
    return _Parser(io.BytesIO(pickled)).load()
