"""Let a policy act on envs, in waves of episodes that start together."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecTransposeImage, unwrap_vec_normalize

from sb3_trust._alerts import warn
from sb3_trust._guards import require_finite
from sb3_trust.core.last_step import stack_obs
from sb3_trust.core.masks import VecMasks
from sb3_trust.deploy.fitting import observes, require_fit
from sb3_trust.deploy.lanes import Lanes, Tap
from sb3_trust.deploy.policy import ControllerPolicy, Moment, Policy
from sb3_trust.envs.plant import PLANT_KEY
from sb3_trust.envs.wrapping import Wrapping
from sb3_trust.units.inputs import PolicyInputs
from sb3_trust.units.normalization import has_seen_observations
from sb3_trust.units.wrappers import wrappers_of


class Step(NamedTuple):
    """One step of the envs. What it was before ``VecNormalize`` is in ``Stepper.raw``."""

    #: The envs that took it as part of their episode.
    rows: Sequence[int]
    #: Those among them whose episode it ended.
    ended: Sequence[int]
    infos: Sequence[dict[str, Any]]
    #: The masks from which the actions were chosen, if the env has any.
    masks: np.ndarray | None


class Stepper(ExitStack):
    """Within its ``with`` block the env is set up for the policy, and no statistics move. Afterwards it is as it was.

    :param is_baseline: let the policy act on the plant's raw observations, unless it was trained on others
    :param exactly: refuse an env whose Box actions have other bounds than the policy's
    :param records: keep the env's masks even if the policy takes none, and end an episode at every ``done``
    """

    def __init__(
        self, policy: Policy, env: VecEnv, *, is_baseline: bool = False, exactly: bool = False, records: bool = False
    ) -> None:
        super().__init__()
        self.policy, self.env, self._records = policy, env, records
        self._is_raw, self._exactly = is_baseline or policy.is_deployed, exactly
        self._wrappers = wrappers_of(env)

    def __enter__(self) -> "Stepper":
        try:
            self._set_up()
        except BaseException:
            self.close()
            raise
        return self

    def _set_up(self) -> None:
        policy, env = self.policy, self.env
        if self._is_raw and isinstance(env, VecTransposeImage):
            env = env.venv
        self._top, self.lanes, normalizer = env, Lanes(env.unwrapped), unwrap_vec_normalize(env)
        self._insert(self.lanes)
        self.raw = Tap(self._top if normalizer is None else normalizer.venv)
        self._insert(self.raw)
        self._plant = self._bypass_wrappers(env)
        seen = self._plant or env
        require_fit(policy, seen.observation_space, seen.action_space, self._exactly)
        #: What lies between the plant and the policy here.
        self.inputs = self._hold_statistics(env)
        self._masker: VecMasks | None = None
        has_choices = isinstance(env.action_space, spaces.Discrete | spaces.MultiDiscrete)
        if has_choices and (policy.takes_masks or self._records):
            self._top = self._masker = VecMasks(self._top, keeps_next=False)
        policy.start(seen.observation_space, seen.action_space)

    def _insert(self, wrapper: VecEnvWrapper) -> None:
        """Put a wrapper in the place of the env that it wraps, for the length of the block."""
        above: Any = self._top
        if above is wrapper.venv:
            self._top = wrapper
            return
        while above.venv is not wrapper.venv:
            above = above.venv
        self.callback(setattr, above, "venv", wrapper.venv)
        above.venv = wrapper

    def _bypass_wrappers(self, env: VecEnv) -> Wrapping | None:
        """Have ``History``, ``Shield`` and ``Residual`` stand aside, if the policy is to act on the plant itself."""
        policy, shipped = self.policy, self._wrappers.shipped
        was_trained_with_them = policy.observation_space is not None and observes(policy, env.observation_space)
        if shipped is None or not self._is_raw or (was_trained_with_them and not policy.is_deployed):
            return None
        plant = Wrapping.from_json(shipped)
        if self._records:
            raise ValueError(f"An exported file acts on the plant itself, so record it on the env without {plant}")
        if env.action_space != plant.outer_action_space:
            raise ValueError(
                f"A wrapper around {plant} changes the actions, so no policy can act on the plant beneath. "
                "Put that wrapper beneath them."
            )
        self.callback(env.env_method, "bypass", False)
        env.env_method("bypass", True)
        return plant

    def _hold_statistics(self, env: VecEnv) -> PolicyInputs:
        """Show the policy observations under its own ``VecNormalize`` statistics, and failing that, the env's."""
        inputs, normalizer = self.policy.inputs, unwrap_vec_normalize(env)
        self._normalize = inputs.normalize if inputs.statistics and (normalizer is None or self._plant) else None
        space = (self._plant or normalizer or env).observation_space
        if not inputs.fits(space) or (normalizer is None and inputs.is_reshaped):
            raise ValueError(
                f"The model's VecNormalize statistics do not fit the env's observations, {env.observation_space}. "
                "Wrap the env as in training, with a VecNormalize in the same place. It will use those."
            )
        if normalizer is not None:
            self.callback(setattr, normalizer, "training", normalizer.training)
            normalizer.training = False
            if self._plant is None and (inputs.statistics or self._is_raw):
                # The wrapper may lie beneath others that need normalised observations, so it is the one to apply them.
                self.callback(vars(normalizer).pop, "normalize_obs")
                vars(normalizer)["normalize_obs"] = inputs.normalize
            elif normalizer.norm_obs and not self._is_raw:
                inputs = inputs.under(normalizer)
                if not has_seen_observations(normalizer):
                    warn(
                        "The env's VecNormalize has no statistics yet, and the model has none of its own. "
                        "If the model was trained under VecNormalize, use VecNormalize.load().",
                    )
        return replace(inputs, wrapping=self._wrappers.shipped, left_out=self._wrappers.others)

    def waves(self, rows: Sequence[int], episodes: range) -> Iterator[tuple[int, list[int]]]:
        """Deal episodes to the envs in turn. Yields the first episode and the envs of each wave.

        Each env gets a fixed share, because taking the first episodes to end would favour short ones.
        """
        is_controller = isinstance(self.policy, ControllerPolicy)
        singly = self.policy.has_one_memory or (is_controller and self.lanes.steps_singly)
        episode = episodes.start
        while episode < episodes.stop:
            wave = list(rows[episode % len(rows) :][: 1 if singly else episodes.stop - episode])
            yield episode, wave
            episode += len(wave)

    def start(self, rows: list[int], first_seed: int | None = None) -> None:
        """Reset these envs."""
        self.lanes.live, self.lanes.first_seed = rows, first_seed
        self._obs = self._top.reset()

    def steps(self) -> Iterator[Step]:
        """Step the envs that were reset, until the episode of each has ended."""
        lanes, masker, obs = self.lanes, self._masker, self._obs
        starts, shown, age = np.ones(lanes.num_envs, bool), lanes.venv.reset_infos if self._plant else [], 0
        while rows := lanes.live:
            _require_finite_observation(self.raw.obs)
            masks = masker.read() if masker is not None else None
            has_masks = masker is not None and masker.has_found
            if not has_masks and self.policy.deterministic is not None and not self.policy.is_deployed:
                masks = None
            given = None
            if self._plant is not None:
                obs, given = self._plant_view(shown, rows)
            moment = Moment(obs if self._normalize is None else self._normalize(obs), starts, rows, masks, given)
            obs, _, starts, shown = self._top.step(self.policy(moment))
            age += 1
            ended = [row for row in rows if starts[row] and self._ends_episode(row, shown[row], age)]
            if ended:
                lanes.live = [row for row in rows if row not in ended]
            yield Step(rows, ended, shown, masks if has_masks else None)

    def _plant_view(self, infos: Sequence[dict[str, Any]], rows: list[int]) -> tuple[Any, dict[str, np.ndarray]]:
        assert self._plant is not None
        views = [infos[row if row in rows else rows[0]][PLANT_KEY] for row in range(len(infos))]
        if self.policy.is_deployed and (problem := next((view.problem for view in views if view.problem), "")):
            raise ValueError(problem)
        shape = (len(views), *(self._plant.action_space.shape or ()))
        given = {name: np.reshape([view.given[name] for view in views], shape) for name in views[0].given}
        return stack_obs([view.obs for view in views], self._plant.observation_space), given

    def _ends_episode(self, row: int, info: dict[str, Any], age: int) -> bool:
        """Whether a step that is done ends an episode, rather than one of its lives as in Atari."""
        if self._records or not self.lanes.may_have_lives(row, info):
            return True
        # A wrapper around the Monitor has sent `done`. The Monitor has started anew only if the env was really reset.
        return len(self.lanes.get_attr("rewards", row)[0]) < age


def rows_for(n_envs: int, n_episodes: int) -> list[int]:
    """The order in which to deal episodes to the envs, so that any left over go to the last ones, as in SB3."""
    return np.roll(np.arange(n_envs), n_episodes).tolist()


def _require_finite_observation(obs: Any) -> None:
    try:
        require_finite("observation", obs)
    except ValueError:
        raise ValueError("Found a NaN or an infinity in an observation of the evaluation.") from None
