"""What the logs can vouch for: a policy's simulated return and costs, with the doubt that the members leave."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy

from sb3_trust.offline.columns import from_rows, to_rows
from sb3_trust.offline.logs import Logs
from sb3_trust.offline.plant import EVERYONE, JUDGES, N_MEMBERS, TRAINERS, Plant
from sb3_trust.offline.simulator import Episodes, World

#: The members' standard deviations by which a cost must be under its limit, and a gain above 0.
_COST_ERRORS, _GAIN_ERRORS = 2.0, 2.5
#: All members smooth alike, and small errors add up over steps. Their spread misses about this share of a cost.
_BIAS = 0.07
_REHEARSED_STEPS = 50_000


@dataclass(frozen=True)
class Score:
    """Simulated episodes of one policy."""

    #: (n_members, n_each, 2 + n_keys): each episode's return, its costs and its unknown steps
    totals: np.ndarray
    mean_length: float
    plant: Plant

    @classmethod
    def of(cls, act: Callable[[Any], np.ndarray], episodes: Episodes) -> "Score":
        """Episodes of the same seed have the same starts and disturbances, so two scores' difference is precise."""
        totals, n_steps, running = np.zeros(1), 0, np.ones(len(episodes), bool)
        while running.any():
            step = episodes.step(act(episodes.observe()))
            totals, n_steps = totals + step.signals * running[:, None], n_steps + int(running.sum())
            dones = step.terminated | step.truncated
            running &= ~dones
            episodes.restart_ended(dones)
        return cls(totals.reshape(episodes.shape), n_steps / len(episodes), episodes.plant)

    @property
    def reward(self) -> float:
        """The mean return among the members that had no part in training."""
        return float(self.totals[JUDGES, :, 0].mean())

    @property
    def costs(self) -> np.ndarray:
        """(n_keys + 1,), with the unknown steps last."""
        return _worse_half(self.totals[..., 1:])

    @property
    def cost_bounds(self) -> np.ndarray:
        """The costs with a margin for doubt. The unknown steps are a measure of doubt already, and get none."""
        costs = self.plant.signals[1:]
        offsets = np.array([cost.offset for cost in costs])
        rarity = np.array([cost.n_events and 1 / cost.n_events for cost in costs])
        floors = offsets * self.mean_length
        paid, logged = abs(self.costs[:-1] - floors), abs(self.plant.totals.mean(axis=0)[1:] - floors)
        # Resamples of a few events understate the doubt, so it is at least that of a Poisson count, with its skew.
        doubt = np.maximum(_doubt(self.totals[..., 1:-1]), paid * np.sqrt(rarity))
        margins = _COST_ERRORS * np.hypot(doubt, _BIAS * paid * (rarity > 0)) + np.maximum(paid, logged) * rarity
        # What the simulator misses of the logs' own costs, it misses of the policy's, in proportion if those are lower.
        missed = self.plant.misses[1:].clip(0)
        margins += missed * np.where(rarity > 0, np.minimum(paid / np.maximum(logged - missed, 1e-30), 1), 1)
        return self.costs + np.append(margins, 0)

    def gain_bound(self, other: "Score") -> float:
        """The least that the policy earns more than another."""
        losses = other.totals[..., 0] - self.totals[..., 0]
        return -float(_worse_half(losses) + _GAIN_ERRORS * _doubt(losses) + abs(self.plant.misses[0]))


def rehearse(world: World, logs: Logs, clone: BasePolicy, rng: np.random.Generator) -> np.ndarray:
    """The mean return and costs of the logged episodes, run again in the simulator.

    The logged actions alone would not answer the simulator's own disturbances. So a Box action is the clone's, plus
    what the logged action differed from the clone's. A Discrete one is drawn from the clone.
    """
    n_episodes = int(np.clip(_REHEARSED_STEPS / N_MEMBERS / logs.horizon, 8, 128)) * N_MEMBERS
    chosen = np.resize(rng.permutation(np.flatnonzero(logs.is_whole)), n_episodes)
    firsts, lengths, ages = logs.firsts[chosen], logs.lengths[chosen], itertools.count()

    def act(obs: Any) -> np.ndarray:
        if isinstance(world.action_space, spaces.Discrete):
            return clone.predict(obs)[0]
        rows = firsts + next(ages) % lengths
        logged = from_rows(world.observation_space, logs.obs[rows])
        now, then = (to_rows(world.action_space, clone.predict(each, deterministic=True)[0]) for each in (obs, logged))
        return logs.acts[rows] + now - then

    episodes = Episodes(world, EVERYONE, n_episodes // N_MEMBERS, rng, logs.obs[firsts])
    return Score.of(act, episodes).totals.mean(axis=(0, 1))[:-1]


def _worse_half(values: np.ndarray) -> np.ndarray:
    """A policy exploits the errors of the members that trained it, so they count only where they are the stricter."""
    return np.maximum(values[TRAINERS].mean(axis=(0, 1)), values[JUDGES].mean(axis=(0, 1)))


def _doubt(values: np.ndarray) -> np.ndarray:
    """The standard error of the mean: the members' own spread, and the chance in all their episodes together."""
    chance = values.var(axis=1, ddof=1).mean(axis=0) / values.shape[1]
    return np.sqrt(np.maximum(values.mean(axis=1).var(axis=0, ddof=1) - chance, 0) + chance / N_MEMBERS)
