"""Give warnings from the line of the user's program that led to them."""

import inspect
import warnings

_LIBRARIES = ("sb3_trust.", "stable_baselines3.")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn from the innermost caller that belongs neither to this package nor to SB3, however deep that lies."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
