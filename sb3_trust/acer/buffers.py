"""A replay buffer of runs of consecutive steps."""

from dataclasses import dataclass

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_trust.core.acting import masked_logits
from sb3_trust.core.rollouts import Rollout
from sb3_trust.ops.observations import Obs, assign_obs, flatten_steps, index_obs, map_obs


@dataclass
class Runs:
    """A batch of runs. A step's row is ``time * n_runs + run``."""

    #: One row a step, followed by one for each next observation that is not itself a step of the batch.
    observations: Obs
    #: (n_steps, n_runs): the row of the observation that followed each step
    next_rows: np.ndarray
    #: (n_rows, ...), as sampled: Box actions are flat and not clipped
    actions: np.ndarray
    #: (n_rows, n_statistics): the logits, or the means and log standard deviations, that the actions were drawn from.
    #: An action that a mask forbade has the logit -inf.
    behaviour: np.ndarray
    #: (n_steps, n_runs)
    rewards: np.ndarray
    #: (n_steps, n_runs): the episode reached a terminal state
    terminals: np.ndarray
    #: (n_steps, n_runs): the run's next step, if it has one, belongs to another episode
    ends: np.ndarray


class RunBuffer(BaseBuffer):
    """A ring of the newest steps of every env, in their order. Arrays are (buffer_size, n_envs, ...).

    :param buffer_size: capacity in steps, over all envs
    :param optimize_memory_usage: keep a step's next observation only where it is not the next step's observation.
        That halves the memory and samples the same runs.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
    ) -> None:
        super().__init__(buffer_size // n_envs, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = optimize_memory_usage
        shape = (self.buffer_size, n_envs)
        self.observations = _zeros(observation_space, shape)
        self.next_observations = None if optimize_memory_usage else _zeros(observation_space, shape)
        #: In place of ``next_observations``: by (position, env), those that no later row holds.
        self.final_observations: dict[tuple[int, int], Obs] = {}
        if isinstance(action_space, spaces.Discrete):
            self.actions = np.zeros(shape, np.int64)
            self.behaviour = np.zeros((*shape, int(action_space.n)), np.float32)
        else:
            self.actions = np.zeros((*shape, self.action_dim), np.float32)
            self.behaviour = np.zeros((*shape, 2 * self.action_dim), np.float32)
        self.rewards = np.zeros(shape, np.float32)
        self.terminals = np.zeros(shape, bool)
        #: The next row does not continue this step's episode.
        self.ends = np.zeros(shape, bool)

    def add(self, rollout: Rollout, behaviour: np.ndarray) -> None:
        """Store a rollout, which continues the newest steps unless its episodes start anew or `cut` was called.

        :param behaviour: (n_steps * n_envs, n_statistics), the distributions that its actions were drawn from
        """
        n_steps = len(rollout.rewards)
        newest = (self.pos - 1) % self.buffer_size
        self.ends[newest] |= rollout.episode_starts[0]
        positions = np.arange(self.pos, self.pos + n_steps) % self.buffer_size
        following = rollout.next_observations()
        if self.next_observations is None:
            self._keep_final_observations(positions, rollout.dones, following)
        else:
            assign_obs(self.next_observations, positions, following)
        assign_obs(self.observations, positions, rollout.observations)
        self.actions[positions] = rollout.actions.reshape(n_steps, *self.actions.shape[1:])
        behaviour = behaviour.reshape(n_steps, self.n_envs, -1)
        self.behaviour[positions] = masked_logits(behaviour, rollout.masks)
        self.rewards[positions] = rollout.rewards
        self.terminals[positions] = rollout.dones & ~rollout.truncated
        self.ends[positions] = rollout.dones
        self.full = self.full or self.pos + n_steps >= self.buffer_size
        self.pos = (self.pos + n_steps) % self.buffer_size

    def cut(self) -> None:
        """End every env's run at its newest step, because what is added next will not continue it."""
        self.ends[self.pos - 1] = True

    def newest(self, n_steps: int, env: VecNormalize | None = None) -> Runs:
        """The last ``n_steps`` of every env."""
        return self._runs(np.full(self.n_envs, self.pos - n_steps), np.arange(self.n_envs), n_steps, env)

    def sample_runs(self, n_runs: int, n_steps: int, env: VecNormalize | None = None) -> Runs:
        """Runs from random envs and starting steps. None reaches from the newest step round to the oldest.

        :param env: normalises observations and rewards with its present statistics
        """
        choices = np.random.randint((self.size() - n_steps + 1) * self.n_envs, size=n_runs)
        ages, envs = np.divmod(choices, self.n_envs)
        return self._runs(self.pos - n_steps - ages, envs, n_steps, env)

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> ReplayBufferSamples:
        """Single transitions, as SB3's ``sample`` gives them."""
        steps = batch_inds, np.random.randint(self.n_envs, size=len(batch_inds))
        observations, following = (
            map_obs(self.to_torch, self._normalize_obs(obs, env))
            for obs in (index_obs(self.observations, steps), self._following(*steps))
        )
        actions, dones, rewards = (
            self.to_torch(array.reshape(len(batch_inds), -1))
            for array in (
                self.actions[steps],
                self.terminals[steps].astype(np.float32),
                self._normalize_reward(self.rewards[steps], env),
            )
        )
        return ReplayBufferSamples(observations, actions, following, dones, rewards)

    def _runs(self, starts: np.ndarray, envs: np.ndarray, n_steps: int, env: VecNormalize | None) -> Runs:
        positions = (starts + np.arange(n_steps)[:, None]) % self.buffer_size
        slots = (positions * self.n_envs + envs).ravel()

        def gather(array: np.ndarray) -> np.ndarray:
            return flatten_steps(array).take(slots, axis=0)

        ends, terminals = gather(self.ends), gather(self.terminals)
        ends[-len(envs) :] = True
        bootstrapped = (ends & ~terminals).nonzero()[0]
        # A terminal step's next row is never valued, so any valid row will do.
        next_rows = np.arange(len(envs), len(slots) + len(envs)) % len(slots)
        next_rows[bootstrapped] = np.arange(len(slots), len(slots) + len(bootstrapped))
        observations = map_obs(
            lambda stored, following: np.concatenate([gather(stored), following]),
            self.observations,
            self._following(*np.divmod(slots[bootstrapped], self.n_envs)),
        )
        return Runs(
            observations=self._normalize_obs(observations, env),
            next_rows=next_rows.reshape(positions.shape),
            actions=gather(self.actions),
            behaviour=gather(self.behaviour),
            rewards=self._normalize_reward(gather(self.rewards), env).reshape(positions.shape),
            terminals=terminals.reshape(positions.shape),
            ends=ends.reshape(positions.shape),
        )

    def _following(self, positions: np.ndarray, envs: np.ndarray) -> Obs:
        """The observations that truly followed these steps."""
        if self.next_observations is not None:
            return index_obs(self.next_observations, (positions, envs))
        following = index_obs(self.observations, ((positions + 1) % self.buffer_size, envs))
        for row, key in enumerate(zip(positions.tolist(), envs.tolist(), strict=True)):
            if key in self.final_observations:
                assign_obs(following, row, self.final_observations[key])
        return following

    def _keep_final_observations(self, positions: np.ndarray, dones: np.ndarray, following: Obs) -> None:
        newest = (self.pos - 1) % self.buffer_size
        for env in range(self.n_envs):
            continued = [] if self.ends[newest, env] else [newest]
            for position in (*continued, *positions.tolist()):
                self.final_observations.pop((position, env), None)
        kept = dones.copy()
        kept[-1] = True
        for step, env in np.argwhere(kept).tolist():
            self.final_observations[int(positions[step]), env] = map_obs(np.array, index_obs(following, (step, env)))


def _zeros(space: spaces.Space, shape: tuple[int, ...]) -> Obs:
    if isinstance(space, spaces.Dict):
        return {key: _zeros(part, shape) for key, part in space.spaces.items()}
    return np.zeros((*shape, *(space.shape or ())), space.dtype)
