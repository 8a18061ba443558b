"""Migrations of the settings of algorithms without cost limits. An older model keeps learning as it did."""

from sb3_trust.storage.models import SavedModel


def leave_unscaled(saved: SavedModel) -> None:
    saved.attributes["auto_scale"] = False


def drop_absorbing_reward(saved: SavedModel) -> None:
    saved.attributes.pop("_absorbing_reward", None)


def keep_full_traces(saved: SavedModel) -> None:
    saved.attributes["retrace_lambda"] = 1.0


def keep_entropy_backup(saved: SavedModel) -> None:
    saved.attributes["backup_entropy"] = True
