"""Writing a figure to the file that a flag names."""

import sys
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from sb3_trust.storage.files import atomic_write
from sb3_trust.zoo.errors import UsageError


def picture_path(path: Path) -> Path:
    """The path, with ``.png`` if it has no suffix."""
    path = path if path.suffix else Path(f"{path}.png")
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise UsageError(f"cannot write {path}: end its name with .png, .svg or .pdf")
    return path


def save_picture(figure: Figure, path: Path) -> None:
    try:
        with atomic_write(path) as file:
            figure.savefig(file, format=path.suffix[1:], dpi=110)  # type: ignore[arg-type]
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot write {path}: {error}") from error
    print(f"Wrote {path}", file=sys.stderr)
