"""Turn a rollout into SB3's ``RolloutBuffer``, with values and log-probabilities computed in one batch."""

from collections.abc import Callable
from typing import ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv

from sb3_trust.core.acting import Actor
from sb3_trust.core.actor_critic import evaluate_actions, start_without_units
from sb3_trust.core.collector import RolloutCollector
from sb3_trust.core.hyperparameters import FLAG, POSITIVE_INT, UNIT, Rule, integer
from sb3_trust.core.rollouts import Rollout, StepObserver
from sb3_trust.ops.advantages import generalized_advantages
from sb3_trust.ops.observations import Obs, flatten_steps, index_obs, map_obs, obs_to_torch, row_chunks


def actions_to_torch(actions: np.ndarray, space: spaces.Space, device: th.device) -> th.Tensor:
    """A batch of actions in the shape that SB3's distributions score: (batch,) if Discrete, else (batch, dim)."""
    if isinstance(space, spaces.Discrete):
        return th.as_tensor(actions.reshape(-1), dtype=th.long, device=device)
    return th.as_tensor(actions.reshape(len(actions), -1), dtype=th.float32, device=device)


def predict_in_chunks(network: Callable[[Obs], th.Tensor], obs: Obs, device: th.device) -> np.ndarray:
    """A network's outputs for a batch of any size, without gradients."""
    with th.no_grad():
        outputs = [network(obs_to_torch(index_obs(obs, rows), device)) for rows in row_chunks(obs)]
    return th.cat(outputs).cpu().numpy()


def with_time_limit_bootstrap(
    signals: np.ndarray, rollout: Rollout, value_of: Callable[[Obs], np.ndarray], gamma: float
) -> np.ndarray:
    """Rewards or costs, (n_steps, n_envs, ...), with γ V(final observation) added at each time limit."""
    signals = signals.copy()
    if rollout.truncated.any():
        cut_short = index_obs(rollout.final_observations, rollout.truncated[rollout.dones])
        signals[rollout.truncated] += gamma * value_of(cut_short)
    return signals


def fill_buffer(buffer: RolloutBuffer, policy: ActorCriticPolicy, rollout: Rollout) -> None:
    """Leave in the buffer what SB3's own ``collect_rollouts`` would, advantages and returns included."""
    device, shape = policy.device, rollout.rewards.shape

    def value_of(obs: Obs) -> np.ndarray:
        return predict_in_chunks(policy.predict_values, obs, device).reshape(-1)

    obs = flatten_steps(rollout.observations)
    actions = actions_to_torch(flatten_steps(rollout.actions), policy.action_space, device)
    masks = None if rollout.masks is None else th.as_tensor(flatten_steps(rollout.masks), device=device)
    with th.no_grad():
        scores = [
            evaluate_actions(
                policy,
                obs_to_torch(index_obs(obs, rows), device),
                actions[rows],
                None if masks is None else masks[rows],
            )[:2]
            for rows in row_chunks(obs)
        ]
    values, log_probs = (th.cat(parts).reshape(shape).cpu() for parts in zip(*scores, strict=True))
    rewards = with_time_limit_bootstrap(rollout.rewards, rollout, value_of, buffer.gamma)
    last_values = value_of(rollout.last_observations)

    buffer.reset()
    buffer.action_masks = rollout.masks  # type: ignore[attr-defined]
    if type(buffer) not in (RolloutBuffer, DictRolloutBuffer):
        for step in range(len(rewards)):
            obs = index_obs(rollout.observations, step)
            buffer.add(
                obs, rollout.actions[step], rewards[step], rollout.episode_starts[step], values[step], log_probs[step]
            )
        buffer.compute_returns_and_advantage(th.as_tensor(last_values)[:, None], rollout.dones[-1])
        return
    buffer.observations = map_obs(
        lambda empty, full: full.reshape(empty.shape), buffer.observations, rollout.observations
    )
    buffer.actions = rollout.actions.reshape(buffer.actions.shape).astype(np.float32)
    buffer.rewards, buffer.values, buffer.log_probs = rewards, values.numpy(), log_probs.numpy()
    buffer.episode_starts[:] = rollout.episode_starts
    buffer.advantages = generalized_advantages(
        rewards, np.vstack([buffer.values, last_values]), rollout.dones, buffer.gamma, buffer.gae_lambda
    )
    buffer.returns = buffer.advantages + buffer.values
    buffer.pos, buffer.full = buffer.buffer_size, True


class BatchedOnPolicyAlgorithm(RolloutCollector, OnPolicyAlgorithm):
    """An actor-critic that only samples actions while it collects, and scores the rollout afterwards."""

    _rules: ClassVar[dict[str, Rule]] = {
        "n_steps": POSITIVE_INT,
        "gamma": UNIT,
        "gae_lambda": UNIT,
        "sde_sample_freq": integer(-1),
        "fast_path": FLAG,
    }
    #: A new Gaussian's standard deviation under ``auto_scale``, in half-widths of the Box. SB3's is 1 on [−1, 1].
    _first_noise: ClassVar[float] = 1.0

    def _build_networks(self) -> None:
        if self.auto_scale:
            start_without_units(self.policy, self.policy_kwargs, self._first_noise)

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        callback.on_rollout_start()
        callback.update_locals({"rollout_buffer": rollout_buffer})
        rollout = self._collect(env, callback, n_rollout_steps)
        if rollout is None:
            return False
        self._observe(flatten_steps(rollout.observations))
        if self._reward_source is not None:
            rollout.rewards = self._reward_source.rollout_rewards(rollout)
        self._store(rollout, rollout_buffer)
        callback.on_rollout_end()
        return True

    def _collect(self, env: VecEnv, callback: BaseCallback, n_steps: int) -> Rollout | None:
        self.policy.set_training_mode(False)
        actor = Actor(self.policy, self.fast_path, self.sde_sample_freq)
        return self._collect_rollout(env, callback, actor, n_steps, observer=self._start_observing())

    def _start_observing(self) -> StepObserver | None:
        """What is to see each step of the coming rollout."""
        return None

    def _store(self, rollout: Rollout, buffer: RolloutBuffer) -> None:
        fill_buffer(buffer, self.policy, rollout)
