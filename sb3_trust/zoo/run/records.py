"""``run.json``: what a run was, and whether it finished. Sweeps resume from it and plots group by it."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from sb3_trust._version import __version__
from sb3_trust.storage.files import atomic_write
from sb3_trust.zoo.errors import UsageError
from sb3_trust.zoo.run.config_files import demonstration_paths
from sb3_trust.zoo.run.user_code import content_digest

#: Raise this when older releases would misread a run's folder. Adding a field needs no new version.
FORMAT_VERSION = 1
RECORD_NAME = "run.json"
#: The folder, beside ``config.yml``, with the normalisation under which the best model was judged.
BEST_STATISTICS = "best_model"


@dataclasses.dataclass
class RunRecord:
    """The fields of ``run.json``, which docs/guides/sweeps.md describes."""

    algo: str
    env: str
    seed: int | None
    settings: dict[str, Any]
    finished: bool = False
    timesteps: int = 0
    seconds: float = 0.0
    cost_limits: dict[str, float] = dataclasses.field(default_factory=dict)
    evaluation: dict[str, Any] | None = None
    verdict: dict[str, Any] | None = None
    code: dict[str, str] = dataclasses.field(default_factory=dict)
    sb3_trust_version: str = __version__

    @property
    def variant(self) -> dict[str, Any]:
        """The settings, with a digest for each that holds code."""
        return self.settings | {key: f"code {digest}" for key, digest in self.code.items()}

    @property
    def identity(self) -> tuple[str, str, int | None, str]:
        """Equal for two runs if one repeats the other."""
        return self.algo, self.env, self.seed, json.dumps([self.settings, self.code], sort_keys=True)

    def write(self, folder: Path) -> None:
        fields = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        with atomic_write(folder / RECORD_NAME) as file:
            file.write(json.dumps(fields, indent=1).encode())

    @classmethod
    def read(cls, folder: Path) -> "RunRecord":
        """:raises UsageError: if the file is damaged or in a newer format"""
        path = folder / RECORD_NAME
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields["format_version"]) <= FORMAT_VERSION:
                return cls(**{name: value for name, value in fields.items() if name in cls.__annotations__})
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{path} is damaged ({error!r}): remove that run's folder") from error
        raise UsageError(
            f"{path} has the newer format version {version}; this release reads up to {FORMAT_VERSION}. "
            "Upgrade sb3_trust."
        )


def settings_of(entry: Mapping[str, Any]) -> dict[str, Any]:
    """An entry as JSON values, equal for two entries that train alike. Files count by their content."""
    settings = _plain({key: value for key, value in entry.items() if key != "expert"})
    if (expert := entry.get("expert")) is not None:
        settings["expert"] = _expert_setting(expert)
    if paths := demonstration_paths(entry):
        settings["demonstrations"] = f"sha256:{_digest(paths)[:12]}"
    return settings


def _expert_setting(expert: Any) -> str:
    if not isinstance(expert, str):
        return f"sha256:{content_digest(expert)}"
    if not (path := Path(expert)).is_absolute():
        return expert
    return f"sha256:{_digest(sorted(path.glob('*.zip')) if path.is_dir() else [path])[:12]}"


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    # As in RL Zoo's config.yml. A repr would hold the object's address, which differs from process to process.
    return yaml.dump(value)


def _digest(paths: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            if file.is_file():
                digest.update(file.read_bytes())
    return digest.hexdigest()
