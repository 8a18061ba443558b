"""Write files atomically, and never in the place of a file of another kind."""

import io
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PathOrStream = str | os.PathLike | io.BufferedIOBase

#: How each kind of file starts. The first pattern that matches counts.
_KINDS = {
    rb"PK\x03\x04.{26}data": "a model",
    rb"PK\x03\x04": "a zip archive",
    rb"\x80[\x02-\x05].*VecNormalize": "VecNormalize's statistics",
    rb"\x80[\x02-\x05]": "a replay buffer or another pickle",
    rb"\x08.\x12": "an ONNX file",
    rb"\{": "a JSON file",
}


def with_suffix(path: str | os.PathLike, suffix: str) -> Path:
    """``path``, with ``suffix`` added unless it has one. The end of ``run_limit0.05`` is none."""
    path = Path(path)
    return path if path.suffix[1:2].isalpha() else path.with_name(path.name + suffix)


def _kind_of(path: Path) -> str | None:
    with path.open("rb") as file:
        start = file.read(128)
    return next((kind for pattern, kind in _KINDS.items() if re.match(pattern, start, re.DOTALL)), None)


@contextmanager
def atomic_write(destination: PathOrStream, suffix: str = "") -> Iterator[io.BufferedIOBase]:
    """Open a binary file that replaces ``destination`` only once the block has written all of it.

    :param destination: a path, or an open stream, which is written directly
    :param suffix: added to a path that has none: ``".zip"``
    :raises ValueError: if the path holds another kind of file, which then stays
    """
    if not isinstance(destination, str | os.PathLike):
        yield destination
        return
    path = with_suffix(destination, suffix).resolve()
    if path.exists() and not path.is_file():
        raise ValueError(f"Cannot save to {path}: it exists and is not a regular file")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            if (kind := _kind_of(path)) not in (None, _kind_of(partial)):
                raise ValueError(f"Cannot save to {path}: it holds {kind}, which would be lost. Choose another name.")
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_whole(source: PathOrStream, suffix: str) -> tuple[bytes, str]:
    """The bytes of a file that ``atomic_write`` or SB3 wrote, and what to call it in errors."""
    if isinstance(source, str | os.PathLike):
        paths = with_suffix(source, suffix), Path(source), Path(os.fspath(source) + suffix)
        return next(filter(Path.is_file, paths), paths[0]).read_bytes(), os.fspath(source)
    if source.seekable():
        source.seek(0)
    return source.read(), "The stream"
