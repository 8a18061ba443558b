"""A policy by its name: a run's folder, a model's zip, an exported file, or a function's import path."""

from pathlib import Path
from typing import Any

from sb3_trust.zoo.errors import UsageError
from sb3_trust.zoo.run.config_files import located
from sb3_trust.zoo.run.hyperparameters import imported
from sb3_trust.zoo.run.saved_run import SavedRun, run_parser


def locate_policy(setting: str, name: Any, file_folder: Path) -> Any:
    """Make the path of a saved policy absolute, or check that a named one can be imported."""
    if not isinstance(name, str | Path):
        return name
    parts = str(name).split(".")
    is_dotted = len(parts) > 1 and parts[-1] not in ("zip", "onnx") and all(map(str.isidentifier, parts))
    if isinstance(name, str) and is_dotted:
        imported(setting, name)
        return name
    return located(setting, Path(name).expanduser(), file_folder)


def locate_expert(entry: dict[str, Any], file_folder: Path) -> None:
    if "expert" in entry:
        entry["expert"] = locate_policy("expert", entry["expert"], file_folder)


def load_policy(setting: str, name: Any) -> Any:
    """The function, model or file that a located name stands for."""
    if not isinstance(name, str):
        return name
    if not Path(name).is_absolute():
        return imported(setting, name)
    try:
        return SavedRun.open(run_parser("train", None).parse([name])).policy
    except UsageError as error:
        raise UsageError(f"{setting}: {error}") from error
