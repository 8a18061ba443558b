"""SB3's replay buffers, taught to keep action masks, costs, true final observations and the ends of cut episodes."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.her.her_replay_buffer import HerReplayBuffer

from sb3_trust.ops.observations import Obs, map_obs

#: Gives the (n,) rewards of n steps from their observations, actions, next observations and terminal flags.
RewardFunction = Callable[[Obs, th.Tensor, Obs, th.Tensor], th.Tensor]


class ReplayBatch(NamedTuple):
    """SB3's ``ReplayBufferSamples``, with the valid actions before and after each transition, and its costs."""

    observations: Obs
    actions: th.Tensor
    next_observations: Obs
    dones: th.Tensor
    rewards: th.Tensor
    #: What multiplies the next observation's value, where that is not gamma
    discounts: th.Tensor | None = None
    action_masks: th.Tensor | None = None
    next_action_masks: th.Tensor | None = None
    #: (batch, n_costs), summed over the steps of a return as the rewards are
    costs: th.Tensor | None = None
    #: How many rows, at the batch's end, come from demonstrations
    n_demonstrated: int = 0


def map_batches(function: Callable[..., Any], first: ReplayBatch, *others: ReplayBatch) -> ReplayBatch:
    """Apply ``function`` to each tensor of a batch, with the matching tensors of ``others`` as further arguments."""
    fields = zip(first[:-1], *(other[:-1] for other in others), strict=True)
    return ReplayBatch._make([*(None if parts[0] is None else map_obs(function, *parts) for parts in fields), 0])


def as_batch(samples: Any) -> ReplayBatch:
    """The samples of any replay buffer, with all of our fields."""
    if isinstance(samples, ReplayBatch):
        return samples
    return ReplayBatch(**{name: getattr(samples, name) for name in ReplayBatch._fields if hasattr(samples, name)})


class BaseTrustBuffer(ReplayBuffer):
    """What our buffers share. Room for action masks and costs is made when the first ones come."""

    #: False where the observations are stored as the policy saw them, already normalised
    normalizes_observations = True
    #: (buffer_size, n_envs, n_actions)
    action_masks: np.ndarray | None = None
    next_action_masks: np.ndarray | None = None
    #: (buffer_size, n_envs, n_costs), and the ``info`` key of each cost
    costs: np.ndarray | None = None
    cost_keys: tuple[str, ...] = ()

    def _normalize_obs(self, obs: Obs, env: VecNormalize | None = None) -> Obs:  # type: ignore[override]
        return env.normalize_obs(obs) if env is not None and self.normalizes_observations else obs

    def add_masks(self, masks: np.ndarray, next_masks: np.ndarray) -> None:
        """Keep the masks of the step that ``add`` stores next."""
        if self.action_masks is None or self.next_action_masks is None:
            self.action_masks, self.next_action_masks = np.zeros((2, self.buffer_size, *masks.shape), dtype=bool)
            # Steps from an env without masks may be here already.
            self.action_masks[: self.size()] = self.next_action_masks[: self.size()] = True
        self.action_masks[self.pos], self.next_action_masks[self.pos] = masks, next_masks

    def add_costs(self, keys: Sequence[str], costs: Any) -> None:
        """Keep the (n_envs, n_costs) costs of the step that ``add`` stores next."""
        if self.costs is None or not self.size():
            self.costs, self.cost_keys = np.zeros((self.buffer_size, self.n_envs, len(keys)), np.float32), tuple(keys)
        self.costs[self.pos] = costs


class TrustReplayBuffer(BaseTrustBuffer):
    """SB3's buffer, whose n-step returns, masks and memory optimisation all work together and with time limits.

    With ``optimize_memory_usage`` the next row holds a step's next observation, except at an episode's end. SB3
    therefore has to treat a time limit as terminal; this buffer keeps the final observations aside.
    """

    #: Length and discount of the returns that ``sample`` gives
    n_steps = 1
    gamma = 0.99
    #: ``sample`` draws from the newest steps, which make up this share of all that were ever added.
    recent_share = 1.0
    _n_overwritten = 0

    def __init__(self, *args: Any, handle_timeout_termination: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, handle_timeout_termination=False, **kwargs)  # type: ignore[misc]
        self.handle_timeout_termination = handle_timeout_termination
        #: How many steps of its episode came before each step
        self.episode_steps = np.zeros((self.buffer_size, self.n_envs), dtype=np.int64)
        self._final_observations: dict[tuple[int, int], np.ndarray] = {}

    def add(
        self, obs: Obs, next_obs: Obs, action: np.ndarray, reward: np.ndarray, done: np.ndarray, infos: list[dict]
    ) -> None:
        row = self.pos
        self._n_overwritten += self.full
        self.episode_steps[row] = (
            np.where(self.dones[row - 1], 0, self.episode_steps[row - 1] + 1) if self.size() else 0
        )
        self.timeouts[row] = 0
        super().add(obs, next_obs, action, reward, done, infos)
        if self.optimize_memory_usage:
            for env in range(self.n_envs):
                self._final_observations.pop((row, env), None)
            self._keep_final_observations(np.flatnonzero(done))

    def end_episodes(self) -> None:
        """Mark the running episodes as cut off, like those that meet a time limit."""
        running = _cut_last_row(self)
        if self.optimize_memory_usage:
            self._keep_final_observations(running)

    def _keep_final_observations(self, envs: np.ndarray) -> None:
        for env in envs.tolist():
            self._final_observations[(self.pos - 1) % self.buffer_size, env] = self.observations[self.pos, env].copy()

    def newest_rows(self, count: int) -> np.ndarray:
        """The rows of each env's last ``count`` steps, or of all if there are fewer."""
        return (self.pos - 1 - np.arange(min(count, self._n_whole_rows()))) % self.buffer_size

    def random_rows(self, count: int) -> np.ndarray:
        return (self.pos - 1 - np.random.randint(self._n_whole_rows(), size=count)) % self.buffer_size

    def _n_whole_rows(self) -> int:
        # The newest next observation has overwritten the oldest observation.
        return self.size() - 1 if self.optimize_memory_usage and self.full else self.size()

    def sample(self, batch_size: int, env: VecNormalize | None = None, reward_fn: RewardFunction | None = None) -> Any:
        """Draw transitions at random.

        :param reward_fn: gives the reward of each step of each return, in place of the stored one
        """
        n_recent = min(math.ceil(self.recent_share * (self.size() + self._n_overwritten)), self._n_whole_rows())
        rows = (self.pos - 1 - np.random.randint(n_recent, size=batch_size)) % self.buffer_size
        if reward_fn is None:
            return self._get_samples(rows, env)
        return self.gather(rows, self._random_envs(rows), env, reward_fn)

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        return self.gather(batch_inds, self._random_envs(batch_inds), env)

    def _random_envs(self, rows: np.ndarray) -> np.ndarray:
        return np.random.randint(self.n_envs, size=len(rows)) if self.n_envs > 1 else np.zeros_like(rows)

    def gather(
        self,
        rows: np.ndarray,
        envs: np.ndarray,
        vec_normalize: VecNormalize | None = None,
        reward_fn: RewardFunction | None = None,
    ) -> ReplayBatch:
        """The transitions that start at these rows of these envs."""
        first = last = every = self._picker(rows, envs)
        steps, weights, discounts = rows[None], None, None
        if self.n_steps > 1:
            steps, weights = self._returns(rows, envs)
            last, every = self._picker(steps[-1], envs), self._picker(steps, envs)
            discounts = np.float32(self.gamma) * weights.min(axis=0, where=weights > 0, initial=1)

        def add_up(values: np.ndarray) -> th.Tensor:
            """(batch, width) sums over the steps of each return."""
            if weights is None:
                return self._tensor(values.reshape(len(rows), -1))
            return self._tensor((weights[..., None] * values.reshape(*steps.shape, -1)).sum(axis=0))

        if reward_fn is None:
            rewards = self._normalize_reward(every(self.rewards), vec_normalize)
        else:
            rewards = self._rewards_by(reward_fn, steps, envs, vec_normalize)
        return ReplayBatch(
            observations=self._observation_tensors(map_obs(first, self.observations), vec_normalize),
            actions=self._tensor(first(self.actions)),
            next_observations=self._observation_tensors(self._next_observations(steps[-1], envs), vec_normalize),
            dones=self._tensor((last(self.dones) * (1 - last(self.timeouts)))[:, None]),
            rewards=add_up(rewards),
            discounts=None if discounts is None else self._tensor(discounts[:, None]),
            action_masks=None if self.action_masks is None else self._tensor(first(self.action_masks)),
            next_action_masks=None if self.next_action_masks is None else self._tensor(last(self.next_action_masks)),
            costs=None if self.costs is None else add_up(every(self.costs)),
        )

    def _returns(self, rows: np.ndarray, envs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The (n_steps, batch) rows of the returns that start at these rows, and the discount of each.

        A return that meets the end of its episode repeats its last row, with a discount of 0.
        """
        steps, weights = np.empty((self.n_steps, len(rows)), np.int64), np.ones((self.n_steps, len(rows)), np.float32)
        steps[0] = rows
        for step in range(1, self.n_steps):
            following = (steps[step - 1] + 1) % self.buffer_size
            goes_on = (self._picker(steps[step - 1], envs)(self.dones) == 0) & (following != self.pos)
            steps[step], weights[step] = np.where(goes_on, following, steps[step - 1]), goes_on * self.gamma**step
        return steps, weights

    def _rewards_by(
        self, reward_fn: RewardFunction, steps: np.ndarray, envs: np.ndarray, vec_normalize: VecNormalize | None
    ) -> np.ndarray:
        rows, envs = steps.ravel(), np.tile(envs, len(steps))
        pick = self._picker(rows, envs)
        rewards = reward_fn(
            self._observation_tensors(map_obs(pick, self.observations), vec_normalize),
            self._tensor(pick(self.actions)),
            self._observation_tensors(self._next_observations(rows, envs), vec_normalize),
            self._tensor(pick(self.dones) > pick(self.timeouts)),
        )
        return rewards.float().numpy(force=True).reshape(steps.shape)

    def gather_states(
        self, rows: np.ndarray, envs: np.ndarray, vec_normalize: VecNormalize | None = None
    ) -> tuple[Obs, th.Tensor | None]:
        """Only the observations and action masks of ``gather``."""
        pick = self._picker(rows, envs)
        masks = None if self.action_masks is None else self._tensor(pick(self.action_masks))
        return self._observation_tensors(map_obs(pick, self.observations), vec_normalize), masks

    def _picker(self, rows: np.ndarray, envs: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """``array[rows, envs]``, several times as fast."""
        flat = rows * self.n_envs + envs
        return lambda array: array.reshape(-1, *array.shape[2:]).take(flat, axis=0)

    def _next_observations(self, rows: np.ndarray, envs: np.ndarray) -> Obs:
        if not self.optimize_memory_usage:
            return map_obs(self._picker(rows, envs), self.next_observations)
        observations = self.observations[(rows + 1) % self.buffer_size, envs]
        for index in np.flatnonzero(self.dones[rows, envs]):
            observations[index] = self._final_observations[rows[index], envs[index]]
        return observations

    def _observation_tensors(self, observations: Obs, vec_normalize: VecNormalize | None) -> Obs:
        return map_obs(self._tensor, self._normalize_obs(observations, vec_normalize))

    def _tensor(self, array: np.ndarray) -> th.Tensor:
        tensor = th.from_numpy(array)
        return tensor if self.device.type == "cpu" else tensor.to(self.device)


class TrustDictReplayBuffer(TrustReplayBuffer, DictReplayBuffer):
    """The same for Dict observations."""


class TrustHerReplayBuffer(BaseTrustBuffer, HerReplayBuffer):
    """SB3's hindsight replay. A relabelled step keeps its masks and costs, so they must not depend on the goal."""

    _knows_rewards_fit = False

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        # SB3 joins the real and the relabelled steps field by field, in the order in which it asks for them.
        self._sampled: list[tuple[np.ndarray, np.ndarray]] = []
        batch = ReplayBatch(*super().sample(batch_size, env))
        rows, envs = np.concatenate(self._sampled, axis=1)
        extras = {name: getattr(self, name) for name in ("action_masks", "next_action_masks", "costs")}
        found: dict[str, Any] = {name: self.to_torch(a[rows, envs]) for name, a in extras.items() if a is not None}
        return batch._replace(**found)

    def _get_real_samples(self, batch_indices: np.ndarray, env_indices: np.ndarray, env: Any = None) -> Any:
        self._sampled.append((batch_indices, env_indices))
        return super()._get_real_samples(batch_indices, env_indices, env)

    def _get_virtual_samples(self, batch_indices: np.ndarray, env_indices: np.ndarray, env: Any = None) -> Any:
        if not self._knows_rewards_fit and len(batch_indices) > 1:
            self._require_batched_rewards((batch_indices, env_indices))
        self._sampled.append((batch_indices, env_indices))
        return super()._get_virtual_samples(batch_indices, env_indices, env)

    def _require_batched_rewards(self, steps: tuple[np.ndarray, np.ndarray]) -> None:
        assert self.env is not None
        goals = [self.next_observations[key][steps] for key in ("achieved_goal", "desired_goal")]
        (rewards,) = self.env.env_method("compute_reward", *goals, self.infos[steps], indices=[0])
        if np.size(rewards) != len(steps[0]):
            raise ValueError(
                f"Hindsight replay gave the env's compute_reward() {len(steps[0])} pairs of goals, and got "
                f"{np.size(rewards)} back. It must return one reward for each row: reduce over axis=-1 only."
            )
        self._knows_rewards_fit = True


def choose_buffer_class(requested: type[ReplayBuffer] | None, observation_space: spaces.Space) -> type[ReplayBuffer]:
    """Our subclass in place of SB3's own three buffers; any other class as it is."""
    if requested is None:
        requested = DictReplayBuffer if isinstance(observation_space, spaces.Dict) else ReplayBuffer
    ours: dict[type[ReplayBuffer], type[ReplayBuffer]] = {
        ReplayBuffer: TrustReplayBuffer,
        DictReplayBuffer: TrustDictReplayBuffer,
        HerReplayBuffer: TrustHerReplayBuffer,
    }
    return ours.get(requested, requested)


def end_episodes(buffer: ReplayBuffer) -> None:
    """Close the running episodes of any buffer, so that no sample joins them to the steps that come next."""
    if buffer.size() == 0:
        return
    if isinstance(buffer, TrustReplayBuffer):
        buffer.end_episodes()
    elif isinstance(buffer, HerReplayBuffer):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The last trajectory in the replay buffer will be truncated")
            buffer.truncate_last_trajectory()
    elif buffer.handle_timeout_termination:
        _cut_last_row(buffer)
    elif buffer.optimize_memory_usage:
        # The next observation is about to be overwritten, so nothing may bootstrap from it.
        buffer.dones[buffer.pos - 1] = 1


def _cut_last_row(buffer: ReplayBuffer) -> np.ndarray:
    """Mark the newest steps as time limits, and return the envs whose episodes had not ended there."""
    running = np.flatnonzero(buffer.dones[buffer.pos - 1] == 0)
    buffer.dones[buffer.pos - 1, running] = buffer.timeouts[buffer.pos - 1, running] = 1
    return running


def holds_enough(buffer: ReplayBuffer, n_transitions: int) -> bool:
    """Whether the buffer is full or has that many transitions, and some of them can be sampled."""
    if not buffer.full and buffer.pos * buffer.n_envs < max(n_transitions, 1):
        return False
    # Hindsight replay samples only from finished episodes.
    return not isinstance(buffer, HerReplayBuffer) or bool(buffer.ep_length[: buffer.size()].any())
