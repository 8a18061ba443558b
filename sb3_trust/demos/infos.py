"""What imitation's format has no column for travels in the steps' infos, so that imitation still reads our files.

Each step's info holds its costs under their own keys, and its action mask. The last info says how the episode ended,
and which of those entries there are. Where it lists none, the other infos are never decoded.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_trust.demos.episode import Episode, as_array

TRUNCATED_KEY = "TimeLimit.truncated"
FINAL_OBS_KEY = "has_final_obs"
_COST_KEYS, _HAS_MASKS, _MASK_KEY = "cost_keys", "has_action_masks", "action_mask"
_HAS_REWARDS, _REWARD_KEY = "has_rewards", "rews"


def write_infos(episode: Episode, with_rewards: bool) -> list[dict[str, Any]]:
    """One info a step, of plain JSON values. `read_infos` reads them back.

    :param with_rewards: for a set in which only some episodes have rewards, which imitation's column cannot hold
    """
    columns = {key: costs.tolist() for key, costs in (episode.costs or {}).items()}
    last: dict[str, Any] = {_COST_KEYS: list(columns)} if columns else {}
    if episode.action_masks is not None:
        columns[_MASK_KEY], last[_HAS_MASKS] = episode.action_masks.astype(int).tolist(), True
    if with_rewards and episode.rews is not None:
        columns[_REWARD_KEY], last[_HAS_REWARDS] = episode.rews.tolist(), True
    if episode.truncated is not None:
        last[TRUNCATED_KEY] = episode.truncated
    if not episode.has_final_obs:
        last[FINAL_OBS_KEY] = False
    infos = [{key: values[step] for key, values in columns.items()} for step in range(len(episode))]
    infos[-1] |= last
    return infos


def read_infos(infos: Any) -> dict[str, Any]:
    """The fields of an episode that its infos give.

    :param infos: None, or one entry a step: a dict, or a dict as jsonpickle text, or either as an Arrow scalar
    """
    last = _decode(infos[-1]) if infos is not None and len(infos) else {}
    fields: dict[str, Any] = {
        "truncated": _flag(last.get(TRUNCATED_KEY)),
        "has_final_obs": _flag(last.get(FINAL_OBS_KEY)) is not False,
    }
    keys = last[_COST_KEYS] if isinstance(last.get(_COST_KEYS), list) else []
    steps = [_decode(info) for info in infos] if keys or last.get(_HAS_MASKS) or last.get(_HAS_REWARDS) else []

    def column(key: str, default: float | None = None) -> np.ndarray:
        return as_array([step.get(key, default) for step in steps], f"infos[{key!r}]")

    if keys:
        fields["costs"] = {key: column(key, 0.0) for key in map(str, keys)}
    if last.get(_HAS_MASKS):
        fields["action_masks"] = column(_MASK_KEY).astype(bool)
    if last.get(_HAS_REWARDS):
        fields["rews"] = column(_REWARD_KEY)
    return fields


def _decode(info: Any) -> Mapping[str, Any]:
    info = info.as_py() if hasattr(info, "as_py") else info
    if isinstance(info, str):
        try:
            # jsonpickle's text is plain JSON, and reading it as such runs no code.
            info = json.loads(info)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"an entry of infos is not JSON ({error})") from error
    return info if isinstance(info, Mapping) else {}


def _flag(value: Any) -> bool | None:
    if isinstance(value, Mapping):
        # jsonpickle writes numpy.bool_ as a call whose last argument is its one byte, in base 64.
        return next((flag for byte, flag in (("AQ==", True), ("AA==", False)) if byte in str(value)), None)
    return None if value is None else bool(value)
