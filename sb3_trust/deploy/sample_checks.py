"""Signs that episodes are not the independent sample, with every cost counted, that a bound needs."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence

from sb3_trust.deploy.episodes import Episode

#: What chance would produce less often than this is not put down to chance.
_LOG_UNLIKELY = math.log(1e-6)


def _outcome(episode: Episode) -> Hashable:
    return episode.start, episode.reward, episode.length, *episode.costs.values()


def _by_env(episodes: Sequence[Episode]) -> dict[int, list[Episode]]:
    envs = defaultdict(list)
    for episode in episodes:
        envs[episode.row].append(episode)
    return envs


def is_one_scenario(episodes: Sequence[Episode]) -> bool:
    return len(episodes) > 1 and len(set(map(_outcome, episodes))) == 1


def has_one_start(episodes: Sequence[Episode]) -> bool:
    return len(episodes) > 1 and len({episode.start for episode in episodes}) == 1


def replaying_envs(episodes: Sequence[Episode]) -> set[int]:
    """The envs that replay an earlier one's episodes, as those do that ignore ``reset``'s seed and were built alike."""
    envs = _by_env(episodes)
    if len(envs) < 2:
        return set()
    # A policy's own noise changes the outcomes, but not the starts.
    return _replaying(envs, _outcome) | _replaying(envs, lambda episode: episode.start)


def _replaying(envs: dict[int, list[Episode]], trait: Callable[[Episode], Hashable]) -> set[int]:
    length, alike = min(map(len, envs.values())), defaultdict(list)
    for row, own in envs.items():
        alike[tuple(map(trait, own[:length]))].append(row)
    counts = Counter(value for sequence, rows in alike.items() for value in sequence * len(rows))
    found = set()
    for sequence, (_, *others) in alike.items():
        # The chance that so many of the envs would repeat this sequence, were they independent.
        repeats = sum(math.log(counts[value] / (length * len(envs))) for value in sequence)
        if len(others) * repeats + math.log(len(envs) * math.comb(len(envs), len(others))) < _LOG_UNLIKELY:
            found.update(others)
    return found


def silent_envs(episodes: Sequence[Episode], key: str) -> list[int]:
    """The envs in which no step has reported a key."""
    return [row for row, own in _by_env(episodes).items() if not any(key in episode.keys for episode in own)]


def unreported(episodes: Sequence[Episode], key: str) -> str | None:
    """Who never reports a cost: every env, or some that are silent for longer than a rare cost explains."""
    if not (silent := set(silent_envs(episodes, key))):
        return None
    reports = [key in episode.keys for episode in episodes if episode.row not in silent]
    if not reports:
        return "No step"
    # The chance that the episodes which report it would all fall to so few of the envs.
    choices = math.comb(len(_by_env(episodes)), len(silent))
    chance = sum(reports) * math.log(len(reports) / len(episodes)) + math.log(choices)
    return f"No step of env {min(silent)}" if all(reports) or chance < _LOG_UNLIKELY else None
