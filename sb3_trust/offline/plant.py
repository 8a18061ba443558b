"""The plant as the logs show it: all that is fitted, as plain arrays."""

from dataclasses import dataclass, replace

import numpy as np

from sb3_trust.offline.dynamics import Dynamics
from sb3_trust.offline.ensemble import Linear, Resamples
from sb3_trust.offline.inputs import Inputs
from sb3_trust.offline.logs import Logs
from sb3_trust.offline.outcomes import Curve, Outcome
from sb3_trust.offline.support import Support, varying_actions

#: A policy is trained on the first half of the members, so the second half can judge it.
N_MEMBERS = 8
TRAINERS, JUDGES, EVERYONE = slice(N_MEMBERS // 2), slice(N_MEMBERS // 2, None), slice(None)
#: A network takes this many gradient steps for each square root of the number of rows.
_EFFORT = 12.0


@dataclass(frozen=True)
class Replay:
    """Held-out episodes, simulated from their first observation under their logged actions.

    Arrays are (n_episodes, n_steps + 1, n_columns), with NaN after an episode's end.
    """

    logged: np.ndarray
    #: The mean and the standard deviation of several simulations.
    mean: np.ndarray
    deviation: np.ndarray

    @classmethod
    def of(cls, logs: Logs, inputs: Inputs, dynamics: Dynamics, resamples: Resamples) -> "Replay":
        n_runs, n_episodes = 12, int(np.clip(min(2000 // logs.horizon, logs.is_whole.sum() // 5), 2, 24))
        held_out = (np.flatnonzero((counts == 0) & logs.is_whole) for counts in resamples.counts)
        episodes = np.stack([np.resize(resamples.rng.permutation(each), n_episodes) for each in held_out])
        firsts, lengths = logs.firsts[episodes].repeat(n_runs, axis=1), logs.lengths[episodes].repeat(n_runs, axis=1)
        obs = logs.obs[firsts]
        past, steps = inputs.first_past(obs), [(obs, obs)]
        for age in range(lengths.max()):
            rows = firsts + np.minimum(age, lengths - 1)
            acts = logs.acts[rows]
            next_obs = dynamics.sample(obs, inputs(obs, acts, past), EVERYONE, resamples.rng)
            past, obs = inputs.next_past(past, obs, acts), next_obs
            is_logged = (age < lengths) & logs.has_next[rows] & ~logs.ends[rows]
            steps.append((np.where(is_logged[..., None], logs.next_obs[rows], np.nan), obs))
        logged, runs = np.stack(steps, axis=3).reshape(2, episodes.size, n_runs, len(steps), -1)
        runs = np.where(np.isnan(logged), np.nan, runs)
        return cls(logged[:, 0], runs.mean(axis=1), runs.std(axis=1))

    @property
    def error(self) -> np.ndarray:
        """Each column's root-mean-square error."""
        return np.sqrt(np.nanmean(np.square(self.mean - self.logged)[:, 1:], axis=(0, 1)))

    @property
    def persistence_error(self) -> np.ndarray:
        """The error of expecting the first observation to last."""
        return replace(self, mean=self.logged[:, :1]).error


@dataclass(frozen=True)
class Plant:
    inputs: Inputs
    dynamics: Dynamics
    #: The reward, and then each cost.
    signals: list[Outcome]
    #: For each signal, the curve that takes its place in steps after which the episode goes on.
    curves: list[Curve | None]
    end: Outcome
    #: The mean signals of the logged steps that ended an episode early.
    final_signals: np.ndarray
    support: Support
    #: The logged episodes' first observations.
    starts: np.ndarray
    horizon: int
    stops_at_horizon: bool
    #: What the logs themselves say: each whole episode's signals, and whether each column of the action varied.
    totals: np.ndarray
    varies: np.ndarray
    replay: Replay
    fingerprint: int
    #: The mean signals of the logged episodes when they are run again in the simulator. That needs the clone.
    rehearsed: np.ndarray

    @classmethod
    def fit(cls, logs: Logs, rng: np.random.Generator) -> "Plant":
        resamples = Resamples.draw(N_MEMBERS, logs.lengths, logs.is_whole, rng)
        present = Inputs.fit(logs)
        for inputs in present, replace(present, remembers=True):
            x = inputs.of_logs(logs)
            dynamics = Dynamics.fit(logs, x, resamples, _EFFORT)
            signals = [Outcome.fit(x, each, resamples, _EFFORT, is_cost=i > 0) for i, each in enumerate(logs.signals.T)]
            if inputs.remembers or not _state_is_hidden(logs, inputs, dynamics, signals, resamples):
                break
        goes_on = logs.has_next & ~logs.ends
        # Noise rounds off a cost's edge by itself. The network is then truer, as it needs no model of the noise.
        is_sharp = np.ones(logs.obs.shape[1], bool)
        is_sharp[dynamics.noisy] = dynamics.units < 0.25 * inputs.obs.scale[dynamics.noisy]
        steps = np.hstack([logs.obs, logs.acts, logs.next_obs * is_sharp])[goes_on]
        return cls(
            inputs,
            dynamics,
            signals,
            [None, *(Curve.find(steps, costs) for costs in logs.signals[goes_on, 1:].T)],
            Outcome.fit(x, logs.early_ends, resamples, _EFFORT),
            logs.signals[logs.early_ends == 1].sum(axis=0) / max(np.nansum(logs.early_ends), 1),
            Support.fit(logs, inputs, rng),
            logs.obs[logs.firsts[logs.has_start]],
            logs.horizon,
            logs.stops_at_horizon,
            logs.totals,
            varying_actions(logs, inputs, resamples.first(1), 2 * _EFFORT),
            Replay.of(logs, inputs, dynamics, resamples),
            logs.fingerprint,
            rehearsed=logs.totals.mean(axis=0),
        )

    @property
    def misses(self) -> np.ndarray:
        """By how much the logs' return and costs exceed their rehearsal's, beyond what chance explains."""
        differences = self.totals.mean(axis=0) - self.rehearsed
        chance = 2 * self.totals.std(axis=0) / np.sqrt(len(self.totals))
        return differences - differences.clip(-chance, chance)

    @property
    def tolerance(self) -> float:
        """The share of a policy's steps that may be unknown. It is less where the logs show little of a danger."""
        n_events = [cost.n_events for cost in self.signals[1:] if cost.n_events or cost.network is None]
        return float(np.interp(min(n_events, default=np.inf), (0, 50), (0.005, 0.02)))


def _state_is_hidden(
    logs: Logs, inputs: Inputs, dynamics: Dynamics, signals: list[Outcome], resamples: Resamples
) -> bool:
    """Whether the past explains, in held-out episodes, some of what a simulator without memory gets wrong."""
    resamples, n_rows = resamples.where(~np.isnan(logs.signals).any(axis=1)), min(len(logs.obs), 20_000)
    rows = np.concatenate([resamples.training_rows(n_rows), resamples.held_out_rows(n_rows // 2)], axis=1)
    x, with_past = inputs.of_logs(logs)[rows], replace(inputs, remembers=True).of_logs(logs)[rows]
    obs, goes_on = logs.obs[rows], (logs.has_next & ~logs.ends)[rows, None]
    expected = sum(dynamics.sample(obs, x, EVERYONE, resamples.rng) for _ in range(3)) / 3
    logged, expected = (((each - obs) * goes_on)[..., dynamics.noisy] for each in (logs.next_obs[rows], expected))
    truth = np.dstack([logged, logs.signals[rows]])
    errors = truth - np.dstack([expected, *(signal(x, EVERYONE) for signal in signals)])

    def left_over(x: np.ndarray) -> np.ndarray:
        samples = np.arange(rows.size).reshape(rows.shape)[:, :n_rows]
        law = Linear.fit(x.reshape(rows.size, -1), errors.reshape(rows.size, -1), samples)
        return np.square(errors - law(x))[:, n_rows:].mean(axis=(0, 1))

    unexplained = left_over(x)
    explained, variance = unexplained - left_over(with_past), truth.var(axis=(0, 1), dtype=np.float64)
    return bool(np.any((explained > 0.01 * unexplained) & (explained > 0.002 * variance) & (variance > 0)))
