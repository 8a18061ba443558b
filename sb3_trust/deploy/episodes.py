"""Run a policy's episodes, and add up their rewards and costs."""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, is_vecenv_wrapped

from sb3_trust._alerts import warn
from sb3_trust.core.costs import describe_missing, read_cost
from sb3_trust.core.hyperparameters import POSITIVE_INT
from sb3_trust.deploy.policy import Policy
from sb3_trust.deploy.stepper import Stepper, rows_for

#: An episode that lasts this many steps may never end.
_LONG_EPISODE = 100_000


@dataclass(frozen=True)
class ConstrainedEvaluation:
    """The episodes of an evaluation. Every array has one entry for each episode, in the same order."""

    #: The undiscounted returns.
    rewards: np.ndarray
    #: The numbers of steps.
    lengths: np.ndarray
    #: The undiscounted sums of the costs, by ``info`` key.
    costs: dict[str, np.ndarray]


@dataclass
class Episode:
    #: The env that it ran in.
    row: int
    #: Tells its first observation from others.
    start: int
    costs: dict[str, float]
    #: The most that any step before the last has cost.
    dearest: dict[str, float]
    reward: float = 0.0
    length: int = 0
    #: The ``info`` keys that its steps have had.
    keys: set[str] = field(default_factory=set)


class EpisodeRunner:
    """Gathers episodes. It can be asked for more at any time within the stepper's block.

    :param keys: the costs to add up
    :param first_seed: episode i is reset with this plus i, whichever env it runs in
    :param on_episode: called with each episode and its last ``info``
    """

    def __init__(
        self,
        stepper: Stepper,
        keys: Sequence[str],
        first_seed: int | None = None,
        on_episode: Callable[[Episode, Mapping[str, Any]], None] | None = None,
        render: bool = False,
    ) -> None:
        self._stepper, self._keys, self._first_seed = stepper, list(keys), first_seed
        self._on_episode, self._render = on_episode, render
        has_vec_monitor = is_vecenv_wrapped(stepper.env, VecMonitor)
        #: For each env, whether its returns are a ``Monitor``'s, and so unchanged by wrappers around that.
        self._is_monitored = [has_vec_monitor or has_monitor for has_monitor in stepper.lanes.has_monitor]
        #: The envs to use.
        self.rows = list(range(stepper.env.num_envs))
        self.episodes: list[Episode] = []

    def run(self, total: int) -> ConstrainedEvaluation:
        """Run episodes until there are ``total``, and return all of them."""
        for first, rows in self._stepper.waves(self.rows, range(len(self.episodes), total)):
            for _ in self.step_wave(rows, None if self._first_seed is None else self._first_seed + first):
                pass
        return ConstrainedEvaluation(
            np.array([episode.reward for episode in self.episodes], float),
            np.array([episode.length for episode in self.episodes], int),
            {key: np.array([episode.costs[key] for episode in self.episodes]) for key in self._keys},
        )

    def warn_of_missing_keys(self) -> None:
        seen = set().union(*(episode.keys for episode in self.episodes))
        if missing := [key for key in self._keys if key not in seen]:
            warn(f"The evaluation counts 0 for {describe_missing(missing, seen)}.")

    def step_wave(self, rows: list[int], seed: int | None = None) -> Iterator[None]:
        """Run an episode in each of these envs, and yield after every step."""
        stepper, keys = self._stepper, self._keys
        if seed is not None:
            # Some envs draw from these. Their own generators start from the plain seed, and must not run in step.
            np.random.seed(seed + 2**31)
            random.seed(seed + 2**31)
        stepper.start(rows, seed)
        zeros = dict.fromkeys(keys, 0.0)
        running = {row: Episode(row, _digest(stepper.raw.obs, row), zeros.copy(), zeros.copy()) for row in rows}
        for step in stepper.steps():
            rewards = stepper.raw.rewards.tolist()
            for row in step.rows:
                episode, info, ends = running[row], step.infos[row], row in step.ended
                episode.keys.update(info)
                episode.reward += rewards[row]
                episode.length += 1
                for key in keys:
                    cost = read_cost(info, key)
                    episode.costs[key] += cost
                    if cost > episode.dearest[key] and not ends:
                        episode.dearest[key] = cost
                if ends:
                    self._finish(episode, info)
            if episode.length == _LONG_EPISODE:
                warn(
                    f"An episode has lasted {_LONG_EPISODE} steps, and the evaluation waits for its end. "
                    "If the env has no time limit, wrap it in gymnasium.wrappers.TimeLimit.",
                )
            if self._render:
                stepper.env.render()
            yield
        self.episodes += running.values()

    def _finish(self, episode: Episode, info: Mapping[str, Any]) -> None:
        if "episode" in info and self._is_monitored[episode.row]:
            episode.reward, episode.length = float(info["episode"]["r"]), int(info["episode"]["l"])
        if not math.isfinite(episode.reward):
            raise ValueError("Found a NaN or an infinity in a reward of the evaluation.")
        if self._on_episode is not None:
            self._on_episode(episode, info)


def evaluate(
    policy: Policy, env: VecEnv, n_episodes: int, keys: Sequence[str], **options: Any
) -> ConstrainedEvaluation:
    """Run a number of episodes, on whatever seeds the env has.

    :param options: for the ``EpisodeRunner``
    """
    POSITIVE_INT.check("n_eval_episodes", n_episodes)
    with Stepper(policy, env) as stepper:
        runner = EpisodeRunner(stepper, keys, **options)
        runner.rows = rows_for(env.num_envs, n_episodes)
        result = runner.run(n_episodes)
    runner.warn_of_missing_keys()
    return result


def _digest(obs: Any, row: int) -> int:
    if isinstance(obs, np.ndarray):
        return hash(obs[row].tobytes())
    return hash(tuple(_digest(part, row) for part in (obs.values() if isinstance(obs, dict) else obs)))
