"""Atomic files, and the stamp that says what a model's zip holds."""

import io
import json
import os
import pickle
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stable_baselines3.common.save_util import open_path

from sb3_trust._version import __version__

#: Raise this when older releases could no longer read what is saved.
FORMAT_VERSION = 2
#: The member of the zip that names the algorithm and the format, and holds our own state as plain data.
STAMP_NAME = "sb3_trust.json"

PathOrStream = str | os.PathLike | io.BufferedIOBase


@contextmanager
def atomic_write(destination: PathOrStream, suffix: str = "") -> Iterator[io.BufferedIOBase]:
    """Open a binary file that replaces ``destination`` only once the block has written all of it.

    :param destination: a path, or an open stream, which is written directly
    :param suffix: added to a path that has none, as SB3 does: ``".zip"``
    """
    if not isinstance(destination, str | os.PathLike):
        yield destination
        return
    path = Path(destination)
    path = (path if path.suffix else path.with_name(path.name + suffix)).resolve()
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
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def save_buffer(buffer: object, destination: PathOrStream) -> None:
    with atomic_write(destination, ".pkl") as file:
        pickle.dump(buffer, file, pickle.HIGHEST_PROTOCOL)


@contextmanager
def naming_damage(source: object) -> Iterator[None]:
    """Turn the errors of unpickling a broken replay buffer into one that names the file and the cause."""
    try:
        yield
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError(f"{source} is damaged, cut off or not a replay buffer ({error})") from error


def read_whole(source: PathOrStream, suffix: str) -> tuple[io.BytesIO, str]:
    """A file's bytes, and what to call it in errors."""
    if isinstance(source, str | os.PathLike):
        with open_path(os.fspath(source), "r", suffix=suffix) as file:
            return io.BytesIO(file.read()), os.fspath(source)
    if source.seekable():
        source.seek(0)
    return io.BytesIO(source.read()), "The stream"


def add_stamp(archive: io.BytesIO, algorithm: str, state: dict[str, Any]) -> None:
    stamp = {"algorithm": algorithm, "format_version": FORMAT_VERSION, "sb3_trust_version": __version__}
    with zipfile.ZipFile(archive, "a") as members:
        members.writestr(STAMP_NAME, json.dumps(stamp | {"state": state}))


def read_stamp(archive: io.BytesIO, source: str) -> dict[str, Any]:
    """The stamp of a model's zip, once the zip is known to be whole and in a format that this release reads.

    :param source: what to call the file in errors
    """
    try:
        with zipfile.ZipFile(archive) as members:
            if broken := members.testzip():
                raise zipfile.BadZipFile(f"{broken} fails its checksum")
            if STAMP_NAME not in members.namelist():
                # The weights are zips too, and a cut-off model opens as the last whole one of them.
                if "data" not in members.namelist():
                    raise zipfile.BadZipFile("it holds no model")
                raise ValueError(
                    f"{source} was not saved by sb3_trust: it holds another library's algorithm. "
                    "Load it with its own class; `model.policy.load_state_dict` can then take over its weights."
                )
            stamp = json.loads(members.read(STAMP_NAME))
            version, _ = int(stamp["format_version"]), stamp["algorithm"]
    except (zipfile.BadZipFile, zlib.error, EOFError, json.JSONDecodeError, KeyError, NotImplementedError) as error:
        raise ValueError(f"{source} is damaged, cut off or not a model's zip ({error})") from error
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{source} has the newer format version {version}; this release reads up to {FORMAT_VERSION}. "
            "Upgrade sb3_trust."
        )
    return stamp
