"""Logs as flat arrays, checked for what a simulator needs of them."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_trust._guards import require_finite
from sb3_trust.demos import Demonstrations
from sb3_trust.demos.expert import ExpertSteps
from sb3_trust.offline.columns import from_rows, to_rows
from sb3_trust.ops.observations import index_obs, map_obs

StepFunction = Callable[[Any, Any, Any, dict[str, Any]], float]
#: By the column of the signal that each gives: 0 for the reward, and then the costs.
Functions = Mapping[int, StepFunction]

MIN_STEPS, MIN_EPISODES = 200, 5
#: Whole numbers up to this are taken for choices. A valve's percentage is logged in whole numbers too.
_MOST_CHOICES = 20


def spaces_of(demonstrations: Demonstrations) -> tuple[spaces.Space, spaces.Space]:
    """The observation space and the action space of logs that come without an env."""
    boxes = map_obs(lambda part: spaces.Box(-np.inf, np.inf, part.shape[1:] or (1,)), demonstrations[0].obs)
    observation_space = spaces.Dict(boxes) if isinstance(boxes, dict) else boxes
    acts = np.concatenate([episode.acts for episode in demonstrations])
    if acts.dtype.kind != "f" and acts.size == len(acts) and 0 <= acts.min() <= acts.max() <= _MOST_CHOICES:
        return observation_space, spaces.Discrete(int(acts.max()) + 1)
    acts = acts.reshape(len(acts), *(acts.shape[1:] or (1,))).astype(np.float32)
    return observation_space, spaces.Box(acts.min(axis=0), acts.max(axis=0))


def by_signal(reward_fn: Any, cost_fn: Any, keys: list[str]) -> Functions:
    if not isinstance(cost_fn, Mapping):
        cost_fn = {} if cost_fn is None else {keys[0] if len(keys) == 1 else None: cost_fn}
    if not set(cost_fn) <= set(keys):
        raise ValueError(f"cost_fn must be a dict of functions whose keys are among those of cost_limit, {keys}")
    functions = {1 + keys.index(key): function for key, function in cost_fn.items()}
    functions |= {} if reward_fn is None else {0: reward_fn}
    if not all(map(callable, functions.values())):
        raise ValueError("reward_fn and cost_fn must be functions of (obs, action, next_obs, info)")
    return functions


def call(function: StepFunction, obs: Any, acts: np.ndarray, next_obs: Any) -> np.ndarray:
    """A user's reward or cost for each step of a batch."""

    def each(batch: Any) -> Any:
        return (index_obs(batch, row) for row in range(len(acts))) if isinstance(batch, dict) else batch

    values = np.array([function(*step, {}) for step in zip(each(obs), acts, each(next_obs), strict=True)], np.float32)
    if values.size != len(acts):
        raise ValueError(f"reward_fn and cost_fn must each return one number, not an array of shape {values.shape[1:]}")
    require_finite("value of reward_fn or cost_fn", values)
    return values.reshape(-1)


class Logs:
    """The logged steps in a row, cut into episodes of at most ``horizon`` steps.

    :param env: gives the spaces
    :param keys: of the costs
    :param horizon: by default the length of the longest episode
    :raises ValueError: if the logs do not fit the spaces, lack a reward or a cost, or are too short
    """

    def __init__(
        self,
        demonstrations: Demonstrations,
        env: VecEnv,
        keys: Sequence[str],
        functions: Functions,
        horizon: int | None,
    ) -> None:
        steps = ExpertSteps(demonstrations, env)
        rows = np.arange(len(steps))
        self.demonstrations, self.keys = demonstrations, list(keys)
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.obs = to_rows(env.observation_space, steps.observations(rows))
        self.next_obs = to_rows(env.observation_space, steps.next_observations(rows))
        self.acts = to_rows(env.action_space, steps.actions)
        self.has_next = steps.has_next

        self.horizon = int(horizon or steps.lengths.max())
        lasts = np.cumsum(steps.lengths) - 1
        #: (n_steps,): the steps of its episode that came before
        self.ages = (rows - np.repeat(lasts + 1 - steps.lengths, steps.lengths)) % self.horizon
        #: (n_episodes,)
        self.firsts = np.flatnonzero(self.ages == 0)
        self.lengths = np.diff(self.firsts, append=len(rows))
        finished = np.zeros(len(rows), bool)
        finished[lasts] = [episode.terminal for episode in demonstrations]
        #: Whether episodes were cut out of longer runs, so that the plant goes on after them.
        self.is_endless = bool(steps.lengths.max() > self.horizon or not finished.any())
        #: (n_steps,): the episode ended before its time was up
        self.ends = steps.terminated & (self.ages < self.horizon - 1)
        if self.is_endless:  # such a run simply stops somewhere, unless it says that it failed
            self.ends[lasts] &= [episode.truncated is False for episode in demonstrations]
        #: (n_episodes,): it does not begin in the middle, as what follows a gap in the logs does
        self.has_start = np.append(True, finished[self.firsts[1:] - 1]) | self.is_endless
        self.has_start |= self.lengths == self.horizon
        self.is_whole = self.has_start & (self.ends[self.firsts + self.lengths - 1] | (self.lengths == self.horizon))
        self._require_enough()
        #: (n_steps,): ``ends``, with NaN where it may have been the time limit. After a gap, the age is not known.
        self.early_ends = np.where(
            self.has_start.repeat(self.lengths) & (self.ages < self.horizon - 1), self.ends, np.nan
        )

        #: (n_steps, 1 + n_keys): the reward and the costs, and NaN where a function would need an unknown observation
        self.signals = np.column_stack([self._signal(steps, index, functions) for index in range(1 + len(keys))])

    def _require_enough(self) -> None:
        n_steps, n_whole = int(self.has_next.sum()), int(self.is_whole.sum())
        if n_steps < MIN_STEPS or n_whole < MIN_EPISODES:
            raise ValueError(
                f"The logs are too few: a simulator needs at least {MIN_STEPS} steps with their next observation and "
                f"{MIN_EPISODES} whole episodes, and is seldom useful below several thousand rows. These have "
                f"{n_steps} such steps, and {n_whole} episodes that end or last {self.horizon} steps. If the log never "
                "resets, pass horizon= to cut it into episodes of that many steps. If missing cells cut it, fill them."
            )

    def _signal(self, steps: ExpertSteps, index: int, functions: Functions) -> np.ndarray:
        if index in functions:
            return self._computed(functions[index], steps.actions)
        key = self.keys[index - 1]
        logged = [(episode.costs or {}).get(key) if index else episode.rews for episode in self.demonstrations]
        if any(values is None for values in logged):
            what, field, argument = (
                (f"costs under {key!r}", "costs", "cost_fn") if index else ("reward", "rews", "reward_fn")
            )
            raise ValueError(
                f"The logs have no {what}. Name the column with load_demonstrations(..., columns={{{field!r}: ...}}), "
                f"or pass {argument}, a function of (obs, action, next_obs, info)."
            )
        return np.concatenate(logged, dtype=np.float32)  # type: ignore[arg-type]

    def _computed(self, function: StepFunction, acts: np.ndarray) -> np.ndarray:
        obs, next_obs = (from_rows(self.observation_space, rows) for rows in (self.obs, self.next_obs))
        values = call(function, obs, acts, next_obs)
        # Where no next observation was logged, the value counts only if other next observations give the same.
        rows = np.flatnonzero(~self.has_next)
        for other in self.next_obs.min(axis=0), self.next_obs.max(axis=0):
            others = from_rows(self.observation_space, np.tile(other, (len(rows), 1))) if len(rows) else None
            if others is not None:
                values[rows[call(function, index_obs(obs, rows), acts[rows], others) != values[rows]]] = np.nan
        if np.isnan(values[self.early_ends == 1]).any():
            raise ValueError(
                "reward_fn or cost_fn reads next_obs, but the logs lack the final observation of episodes that ended "
                "early, so what such an end costs is unknown. Log next_obs, or the reward and the costs themselves."
            )
        return values

    @property
    def fingerprint(self) -> int:
        return zlib.crc32(np.column_stack([self.obs, self.acts, self.signals, self.ages.astype(np.float32)]).tobytes())

    @property
    def totals(self) -> np.ndarray:
        """(n_whole_episodes, 1 + n_keys): the return and the costs. An unknown value counts as the one before it."""
        signals = np.where(np.isnan(self.signals), np.roll(self.signals, 1, axis=0), self.signals)
        return np.add.reduceat(signals, self.firsts, dtype=np.float64)[self.is_whole]

    @property
    def stops_at_horizon(self) -> bool:
        """Whether nothing follows the horizon: a clock in the observation has then run out."""
        is_last = self.ages == self.horizon - 1
        if self.is_endless or not is_last.any() or is_last.all():
            return False
        last, earlier = self.obs[is_last], self.obs[~is_last]
        return bool(np.any((last.min(axis=0) > earlier.max(axis=0)) | (last.max(axis=0) < earlier.min(axis=0))))
