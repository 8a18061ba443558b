"""Show demonstrations of a bare plant as ``History``, ``Shield`` and ``Residual`` would have."""

from dataclasses import replace

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_trust._alerts import warn
from sb3_trust.core.last_step import stack_obs
from sb3_trust.demos.demonstrations import Demonstrations
from sb3_trust.demos.expert.casting import cast_to_space
from sb3_trust.demos.expert.views import fits
from sb3_trust.envs.wrapping import Wrapping
from sb3_trust.ops.observations import index_obs, map_obs
from sb3_trust.units.wrappers import wrappers_of


def as_wrapped(demonstrations: Demonstrations, env: VecEnv) -> Demonstrations:
    """The demonstrations as they are, unless the env has those wrappers and they come from the plant beneath."""
    if (record := wrappers_of(env).shipped) is None:
        return demonstrations
    plant, shapes = Wrapping.from_json(record), map_obs(lambda array: array.shape[1:], demonstrations[0].obs)
    if not (fits(shapes, plant.observation_space) and fits(demonstrations[0].acts.shape[1:], plant.action_space)):
        return demonstrations
    if any(stage.state_size for stage in plant.stages) and all(len(e) == 1 and not e.terminal for e in demonstrations):
        raise ValueError(f"{plant} needs each step's past, but the demonstrations are single steps in no known order")
    space, outer = plant.observation_space, env.unwrapped.observation_space
    parts = dict(space.spaces) if isinstance(space, spaces.Dict) else space
    episodes, n_beyond = [], 0
    for episode in demonstrations:
        obs = map_obs(lambda array, part: cast_to_space([array], part, "obs"), episode.obs, parts)
        acts = cast_to_space([episode.acts], plant.action_space, "acts", bounded=True)
        rows = [index_obs(obs, step) for step in range(len(episode) + 1)]
        seen, acts = env.env_method("as_wrapped", rows, acts, indices=[0])[0]
        if map_obs(np.shape, seen[0]) != map_obs(lambda part: part.shape, getattr(outer, "spaces", outer)):
            return demonstrations  # a further wrapper changes them, which the caller's check of the shapes reports
        if plant.outer_action_space is not plant.action_space:
            n_beyond += int((np.abs(acts).reshape(len(acts), -1).max(axis=1) > 1 + 1e-4).sum())
            acts = acts.clip(-1, 1)
        episodes.append(replace(episode, obs=stack_obs(seen, outer), acts=acts))
    if n_beyond:
        warn(
            f"In {n_beyond} of {demonstrations.n_transitions} steps, the demonstrations' action lies further from the "
            "controller's than Residual's max_deviation, and counts as the nearest one within it. Widen max_deviation."
        )
    return Demonstrations(episodes)
