"""Let SB3's own PPO and SAC, which know nothing of a reward source, learn from one."""

import copy
from typing import Any, ClassVar

import numpy as np
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback

from sb3_trust._guards import finite_gradients, require_finite, restored_on_error
from sb3_trust.core.hyperparameters import NON_NEGATIVE, POSITIVE_INT, Rule
from sb3_trust.core.off_policy import TrustOffPolicyAlgorithm
from sb3_trust.core.on_policy import BatchedOnPolicyAlgorithm, fill_buffer
from sb3_trust.core.replay_loop import ReplayLoop
from sb3_trust.core.rewards import RewardSource
from sb3_trust.core.rollouts import Rollout
from sb3_trust.core.temperature import AUTOMATIC
from sb3_trust.ops.observations import concatenate_obs, index_obs, map_obs
from sb3_trust.trust_region import PPOLagrangian


class _RewardedBuffer:
    """A replay buffer whose samples come through a reward source."""

    def __init__(self, buffer: Any, source: RewardSource) -> None:
        vars(self).update(buffer=buffer, source=source)

    def sample(self, batch_size: int, env: Any = None) -> Any:
        return next(self.source.replay_batches(self.buffer, 1, batch_size))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.buffer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.buffer, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.copy, (self.buffer,)  # a saved or copied buffer is the plain one


class _GuardedPPO(PPO, BatchedOnPolicyAlgorithm):  # type: ignore[misc]
    """SB3's PPO update, after this package's collection and within its guards."""

    _rules: ClassVar[dict[str, Rule]] = {
        name: rule for name, rule in PPOLagrangian._rules.items() if not name.startswith(("pid_", "cost_"))
    }

    def train(self) -> None:
        with restored_on_error(self._trained_tensors()), finite_gradients(self.policy.optimizer):
            super().train()


class _GuardedSAC(TrustOffPolicyAlgorithm, SAC, ReplayLoop):  # type: ignore[misc]
    """SB3's SAC update, with this package's buffers and guards."""

    _rules: ClassVar[dict[str, Rule]] = {"ent_coef": AUTOMATIC | NON_NEGATIVE, "target_update_interval": POSITIVE_INT}

    def _train(self, gradient_steps: int, batch_size: int) -> None:
        # SB3's update samples from the attribute, so it runs on a shallow copy that has the rewarded buffer there.
        view: Any = copy.copy(self)
        view.replay_buffer = _RewardedBuffer(self.replay_buffer, view._reward_source)
        super(_GuardedSAC, view)._train(gradient_steps, batch_size)
        self._n_updates = view._n_updates


#: What is built in place of SB3's two classes.
GUARDED = {PPO: _GuardedPPO, SAC: _GuardedSAC}


class RewardCallback(BaseCallback):
    """Gives a source's rewards to a user's subclass of SB3's PPO or SAC, which runs SB3's own loop."""

    model: Any

    def _on_rollout_start(self) -> None:
        self._ends: list[tuple[np.ndarray, list[bool]]] = []
        self._finals = [index_obs(self.model._last_obs, slice(0))]
        buffer = getattr(self.model, "replay_buffer", None)
        if buffer is not None and not isinstance(buffer, _RewardedBuffer):
            self.model.n_steps = getattr(self.model, "n_steps", 1)  # the oldest SB3 has no such attribute
            self.model.replay_buffer = _RewardedBuffer(buffer, self.model._reward_source)

    def _on_step(self) -> bool:
        require_finite("observation", self.locals["new_obs"])
        dones, infos = self.locals["dones"], self.locals["infos"]
        self._ends.append((dones, [info.get("TimeLimit.truncated", False) for info in infos]))
        for index in np.flatnonzero(dones):
            final = infos[index].get("terminal_observation", index_obs(self.locals["new_obs"], index))
            self._finals.append(map_obs(lambda part: np.array([part]), final))
        return True

    def _on_rollout_end(self) -> None:
        if not isinstance(self.model, PPO):
            return
        buffer, last = self.model.rollout_buffer, self.locals["new_obs"]
        dones, truncated = map(np.array, zip(*self._ends, strict=True))
        # The buffer gives a Discrete observation an axis that an env does not.
        obs = map_obs(lambda steps, one: steps.reshape(-1, *one.shape).astype(one.dtype), buffer.observations, last)
        actions = buffer.actions.reshape(*dones.shape, *(self.model.action_space.shape or ()))
        finals = concatenate_obs(self._finals)
        rollout = Rollout(obs, actions, buffer.rewards, buffer.episode_starts, dones, dones & truncated, finals, last)
        rollout.rewards = self.model._reward_source.rollout_rewards(rollout)  # type: ignore[attr-defined]
        fill_buffer(buffer, self.model.policy, rollout)
