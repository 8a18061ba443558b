"""Record an expert's episodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.type_aliases import GymEnv

from sb3_trust._alerts import warn
from sb3_trust.core.costs import declared_limit
from sb3_trust.core.hyperparameters import POSITIVE_INT
from sb3_trust.demos.demonstrations import Demonstrations
from sb3_trust.demos.episode import require_readable
from sb3_trust.demos.infos import FINAL_OBS_KEY, TRUNCATED_KEY
from sb3_trust.deploy.policy import row_of
from sb3_trust.deploy.sources import as_policy, as_vec_env
from sb3_trust.deploy.stepper import Stepper, rows_for
from sb3_trust.ops.observations import map_obs

_ADDED_BY_SB3 = {TRUNCATED_KEY, "terminal_observation"}


def record_demonstrations(
    expert: Any,
    env: GymEnv | str,
    n_episodes: int,
    *,
    deterministic: bool = False,
    seed: int | None = None,
    cost_keys: str | Sequence[str] | None = None,
) -> Demonstrations:
    """Run an expert for whole episodes.

    The expert acts as it would in :func:`sb3_trust.certify`. The observations and rewards that are recorded are those
    beneath any `VecNormalize`. If the env has action masks, they are recorded too.

    :param expert: anything with SB3's ``predict``, a controller that is called with one observation, or the path of an
        exported file. A controller's ``reset()``, if it has one, is called before each episode.
    :param env: an env, its id, or a `VecEnv`
    :param n_episodes: how many episodes to record
    :param deterministic: passed to ``predict``
    :param seed: seeds the env
    :param cost_keys: the ``info`` keys to keep as each episode's ``costs``. Any number in an ``info`` can be given a
        limit later, so by default all of them are kept.
    """
    POSITIVE_INT.check("n_episodes", n_episodes)
    policy, episodes = as_policy(expert, deterministic, "expert"), []
    with as_vec_env(env) as venv:
        require_readable(venv.observation_space, venv.action_space)
        if seed is not None:
            venv.seed(seed)
        with Stepper(policy, venv, records=True) as stepper:
            for _, rows in stepper.waves(rows_for(venv.num_envs, n_episodes), range(n_episodes)):
                episodes += _record_wave(stepper, rows)
        _turn_numbers_into_costs(episodes, cost_keys, declared_limit(venv))
    return Demonstrations(episodes)


def _record_wave(stepper: Stepper, rows: list[int]) -> list[dict[str, Any]]:
    stepper.start(rows)
    raw = stepper.raw
    episodes: dict[int, Any] = {r: {"obs": [row_of(raw.obs, r)], "acts": [], "rews": [], "numbers": []} for r in rows}
    for step in stepper.steps():
        for row in step.rows:
            episode, info = episodes[row], raw.infos[row]
            episode["acts"].append(raw.actions[row])
            episode["rews"].append(float(raw.rewards[row]))
            episode["numbers"].append(_numbers_in(info))
            if step.masks is not None:
                episode.setdefault("action_masks", []).append(step.masks[row])
            if row not in step.ended:
                episode["obs"].append(row_of(raw.obs, row))
                continue
            episode["truncated"] = info.get(TRUNCATED_KEY)
            episode[FINAL_OBS_KEY] = "terminal_observation" in info
            if episode[FINAL_OBS_KEY]:
                # A VecEnv casts its other observations to the space's type, but not this one.
                final = map_obs(lambda a, b: np.array(b, a.dtype), episode["obs"][-1], info["terminal_observation"])
                episode["obs"].append(final)
    return list(episodes.values())


def _numbers_in(info: dict[str, Any]) -> dict[str, float]:
    """The entries that are one number each. They are read at once, because an env may reuse its dict or arrays."""
    numbers = {}
    for key, value in info.items():
        if getattr(value, "shape", None) in ((), (1,)) or (isinstance(value, list) and len(value) == 1):
            value = value[0] if isinstance(value, list) else value.item()
        if isinstance(key, str) and key not in _ADDED_BY_SB3:
            numbers[key] = float(value) if isinstance(value, int | float) else np.nan
    return numbers


def _turn_numbers_into_costs(episodes: list[dict[str, Any]], keys: str | Sequence[str] | None, declared: Any) -> None:
    """Give every episode the same cost keys. A step that does not report one counts as 0."""
    numbers = [episode.pop("numbers") for episode in episodes]
    seen = list({key: None for steps in numbers for step in steps for key in step})
    if keys is not None:
        required = kept = [keys] if isinstance(keys, str) else list(keys)
        if missing := [key for key in required if key not in seen]:
            warn(f"No step reported the cost_keys {missing} (seen: {seen}). They count as 0.")
    else:
        limited = [] if declared is None else list(declared) if isinstance(declared, dict) else ["cost"]
        required, kept = [*limited, "cost"], list(dict.fromkeys([*limited, *seen]))
    for key in kept:
        costs = [np.array([step.get(key, 0.0) for step in steps]) for steps in numbers]
        if all(np.isfinite(part).all() for part in costs):
            for episode, part in zip(episodes, costs, strict=True):
                episode.setdefault("costs", {})[key] = part
        elif key in required:
            raise ValueError(f"The cost info[{key!r}] must be one finite number at every step that reports it")
