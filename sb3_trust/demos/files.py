"""What the file readers share: the caller's limits, and errors for files that cannot be read."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

STATE_FILE = "state.json"
#: What Python needs for an episode and its arrays, however few steps it has.
_EPISODE_BYTES = 1000


@dataclass
class Permissions:
    """What one call of `load_demonstrations` may do, and how much data its files have declared so far."""

    allow_pickle: bool
    max_bytes: float
    declared: int = 0

    def __post_init__(self) -> None:
        if not self.max_bytes > 0:
            raise ValueError(f"max_bytes must be positive, got {self.max_bytes}")

    def reserve(self, n_bytes: int) -> None:
        """Call before unpacking `n_bytes`."""
        self.declared += max(n_bytes, 0)
        if self.declared > self.max_bytes:
            raise Refusal(
                f"it declares {self.declared:,} bytes of data, more than the limit max_bytes={self.max_bytes:,.0f}. "
                "If that size is right, raise the limit: load_demonstrations(path, max_bytes=...)"
            )

    def reserve_episodes(self, n_episodes: int) -> None:
        """Call before making that many episodes."""
        self.reserve(n_episodes * _EPISODE_BYTES)

    def require_pickle(self, reason: str) -> None:
        """Call before anything that could run code from the file."""
        if not self.allow_pickle:
            raise Refusal(
                f"{reason}, so reading it can run code. If you trust it: load_demonstrations(path, allow_pickle=True)"
            )


class Refusal(ValueError):
    """An error that already names its cause, which `parsing` therefore lets through."""


@contextmanager
def parsing(name: str) -> Iterator[None]:
    """Turn whatever a library raises on a broken file, and there is no end to the types, into one ValueError."""
    try:
        yield
    except (Refusal, MemoryError, PermissionError, ImportError):
        raise
    except Exception as error:
        raise Refusal(f"{name} is damaged or cut off (truncated): {type(error).__name__}: {error}") from error


def first_bytes(path: Path) -> bytes:
    """The start of a file that is neither empty nor a Git LFS pointer."""
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise Refusal(f"{path.name} is empty")
    if b"version https://git-lfs" in start:
        raise Refusal(f"{path.name} is a Git LFS pointer, not the data. Fetch the data with `git lfs pull`.")
    return start


def listed_shards(folder: Path) -> list[Path]:
    """The data files that a dataset's state.json names. Stale ones can lie beside them."""
    first_bytes(folder / STATE_FILE)
    with parsing(STATE_FILE):
        names = [Path(entry["filename"]) for entry in json.loads((folder / STATE_FILE).read_bytes())["_data_files"]]
    for name in names:
        if name.anchor or ".." in name.parts:
            raise Refusal(f"{STATE_FILE} names {name}, which is outside the folder")
    return [folder / name for name in names]
