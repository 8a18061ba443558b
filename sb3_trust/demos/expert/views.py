"""Show demonstrated observations as a VecEnv's wrappers would: normalised, stacked and transposed."""

from collections.abc import Callable

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack, VecNormalize, VecTransposeImage
from stable_baselines3.common.vec_env.stacked_observations import StackedObservations

from sb3_trust.demos.demonstrations import Demonstrations
from sb3_trust.demos.expert.casting import cast_to_space, has_shape_of, warn_if_far_outside
from sb3_trust.ops.observations import Obs, index_obs, map_obs

_REPLAYED = (VecNormalize, VecFrameStack, VecTransposeImage)


class ObservationView:
    """All observations of the demonstrations, final ones included, as rows of one table.

    It stores single raw frames and applies the wrappers to the rows asked for. So images stay uint8, stacking takes no
    memory, and `VecNormalize`'s statistics are those of the moment.
    """

    def __init__(self, demonstrations: Demonstrations, env: VecEnv) -> None:
        first = demonstrations[0].obs
        space, self._wrappers = _entry_point(map_obs(lambda array: array.shape[1:], first), env)
        self._space = space
        parts = [episode.obs for episode in demonstrations]
        if isinstance(space, spaces.Dict):
            self._frames: Obs = {
                key: cast_to_space([obs[key] for obs in parts], part, f"obs[{key!r}]") for key, part in space.items()
            }
        else:
            self._frames = cast_to_space(parts, space, "obs")  # type: ignore[arg-type]
        counts = np.array([len(episode) + 1 for episode in demonstrations])
        self._first_row = np.repeat(np.cumsum(counts) - counts, counts)

    def warn_if_far_outside(self) -> None:
        if isinstance(self._space, spaces.Dict):
            for key, part in self._space.items():
                warn_if_far_outside(self._frames[key], part, f"obs[{key!r}]")
        else:
            warn_if_far_outside(self._frames, self._space, "obs")

    @property
    def stacks_frames(self) -> bool:
        return any(isinstance(wrapper, VecFrameStack) for wrapper in self._wrappers)

    def __call__(self, rows: np.ndarray, normalize: bool = True) -> Obs:
        """New arrays for the rows, as the env's outermost wrapper gives them."""
        return self._through(self._wrappers, rows, normalize)

    def beneath(self, wrapper: VecEnvWrapper, rows: np.ndarray) -> Obs:
        """The rows as they reach one of the wrappers."""
        return self._through(self._wrappers[: self._wrappers.index(wrapper)], rows, True)

    def _through(self, wrappers: list[VecEnvWrapper], rows: np.ndarray, normalize: bool) -> Obs:
        if not wrappers:
            return index_obs(self._frames, rows)
        *inner, wrapper = wrappers
        if isinstance(wrapper, VecFrameStack):
            return self._stack(wrapper.stacked_obs, lambda rows: self._through(inner, rows, normalize), rows)
        obs = self._through(inner, rows, normalize)
        if isinstance(wrapper, VecNormalize):
            return wrapper.normalize_obs(obs) if normalize else obs
        return wrapper.transpose_observations(obs)

    def _stack(self, stacker: StackedObservations, frames_at: Callable[[np.ndarray], Obs], rows: np.ndarray) -> Obs:
        first = self._first_row[rows]

        def frames(age: int) -> Obs:
            obs = frames_at(np.maximum(rows - age, first))
            map_obs(lambda part: part.__setitem__(rows - age < first, 0), obs)  # zeros precede an episode's start
            return obs

        history = [frames(age) for age in reversed(range(stacker.n_stack))]
        stackers = getattr(stacker, "sub_stacked_observations", stacker)
        return map_obs(lambda part, *parts: np.concatenate(parts, axis=part.stack_dimension), stackers, *history)


def _entry_point(shapes: Obs, env: VecEnv) -> tuple[spaces.Space, list[VecEnvWrapper]]:
    """The innermost space that the observations fit, and the wrappers that they then pass, innermost first."""
    levels = [env]
    while isinstance(levels[0], VecEnvWrapper):
        levels.insert(0, levels[0].venv)
    # What a user's own wrapper makes of observations cannot be replayed, so the demonstrations must have passed it.
    lowest = max(
        index
        for index, level in enumerate(levels)
        if not isinstance(level, VecEnvWrapper)
        or (not isinstance(level, _REPLAYED) and level.observation_space != level.venv.observation_space)
    )
    for index in range(lowest, len(levels)):
        if fits(shapes, levels[index].observation_space):
            if any(isinstance(level, VecNormalize) and level.norm_obs for level in levels[: index + 1]):
                raise ValueError(
                    f"episode 0: obs has the shape {shapes} that {type(levels[index]).__name__} gives it, but "
                    "VecNormalize lies beneath that wrapper and cannot be applied afterwards. "
                    "Make VecNormalize the outermost wrapper, or record with record_demonstrations."
                )
            wrappers: list[VecEnvWrapper] = [level for level in levels[index + 1 :] if isinstance(level, _REPLAYED)]
            return levels[index].observation_space, wrappers
    expected = dict.fromkeys(str(_shapes_of(level.observation_space)) for level in levels[lowest:])
    raise ValueError(
        f"episode 0: obs has steps of shape {shapes}, but the env's observation space has the shape "
        f"{' or, once wrapped, '.join(expected)}"
    )


def fits(shapes: Obs, space: spaces.Space) -> bool:
    if isinstance(space, spaces.Dict):
        return (
            isinstance(shapes, dict)
            and shapes.keys() == space.spaces.keys()
            and all(has_shape_of(part, shapes[key]) for key, part in space.items())
        )
    return not isinstance(shapes, dict) and has_shape_of(space, shapes)


def _shapes_of(space: spaces.Space) -> Obs:
    return map_obs(lambda part: part.shape, dict(space.spaces) if isinstance(space, spaces.Dict) else space)
