"""A checked set of episodes."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np

from sb3_trust.demos.cutting import cut
from sb3_trust.demos.episode import Episode, check_episode
from sb3_trust.demos.infos import write_infos
from sb3_trust.demos.readers.memory import read_runs


class Demonstrations(Sequence[Episode]):
    """A sequence of episodes. Get one from `load_demonstrations` or `record_demonstrations`.

    A slice, a list of positions or a mask of booleans selects episodes, and ``+`` joins two sets.

    :param episodes: episodes of other sets, or objects or dicts with ``obs`` and ``acts``
    """

    def __init__(self, episodes: Iterable[Any]):
        self._episodes: list[Episode] = []
        for index, item in enumerate(episodes):
            self._episodes += [item] if isinstance(item, Episode) else cut(next(read_runs([item], first=index)))
        if not self._episodes:
            raise ValueError("the demonstrations are empty: there is no episode")
        for index, episode in enumerate(self._episodes):
            check_episode(episode, index, self._episodes[0])

    def __len__(self) -> int:
        return len(self._episodes)

    def __iter__(self) -> Iterator[Episode]:
        return iter(self._episodes)

    @overload
    def __getitem__(self, index: int) -> Episode: ...

    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> "Demonstrations": ...

    def __getitem__(self, index: Any) -> "Episode | Demonstrations":
        if isinstance(index, slice):
            return Demonstrations(self._episodes[index])
        if np.ndim(index) == 0:
            return self._episodes[index]
        positions = np.arange(len(self))[np.asarray(index)] if len(index) else []
        return Demonstrations(self._episodes[position] for position in positions)

    def __add__(self, other: Sequence[Any]) -> "Demonstrations":
        return Demonstrations([*self, *other]) if isinstance(other, Demonstrations | list | tuple) else NotImplemented

    def __repr__(self) -> str:
        return f"Demonstrations({len(self)} episodes, {self.n_transitions} transitions)"

    @property
    def n_transitions(self) -> int:
        """The number of steps in all episodes together."""
        return sum(map(len, self._episodes))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a folder in imitation's current format.

        Demonstrations already at `path` are replaced, and stay whole if saving fails. Other files there are kept.
        """
        from sb3_trust.demos.writing import write_folder

        write_folder(self._episodes, Path(path).expanduser())

    def to_imitation(self) -> list[Any]:
        """The episodes as imitation's ``TrajectoryWithRew``, or ``Trajectory`` without rewards. Needs imitation."""
        try:
            from imitation.data import types
        except ImportError as error:
            raise ImportError("to_imitation() needs imitation: pip install 'sb3_trust[imitation]'") from error

        has_rewards = all(episode.rews is not None for episode in self._episodes)

        def convert(episode: Episode) -> Any:
            infos = np.array(write_infos(episode, not has_rewards))
            fields = (types.maybe_wrap_in_dictobs(episode.obs), episode.acts, infos, episode.terminal)
            return types.TrajectoryWithRew(*fields, episode.rews) if has_rewards else types.Trajectory(*fields)

        return [convert(episode) for episode in self._episodes]
