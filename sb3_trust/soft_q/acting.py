"""The logits with which the soft Q-learners collect steps: from NumPy for stock MLPs, and from torch otherwise."""

from typing import Any

import numpy as np
import torch as th

from sb3_trust.fast import Watch, feature_encoder
from sb3_trust.ops.observations import Obs, obs_to_torch
from sb3_trust.soft_q.policies import BaseSoftPolicy


class RolloutLogits:
    """Maps the envs' observations to (n_envs, n_actions) logits.

    :param is_ours: whether the policy's class is one of ours, since a subclass can compute anything
    """

    def __init__(self, policy: BaseSoftPolicy, fast_path: bool, is_ours: bool) -> None:
        self._policy, self._setting = policy, _setting(policy, fast_path)
        self._device = policy.device
        self._watches = [Watch(network) for network in policy.trained_networks()]
        is_patched = any(callable(getattr(type(policy), name, None)) for name in vars(policy))
        #: Whether the networks are plain MLPs, which compute the same in torch's training and evaluation modes.
        self.is_stock = is_ours and not is_patched and all(each.is_stock() for each in policy.trained_networks())
        self.in_numpy = policy._rollout_logits_in_numpy() if fast_path and self.is_stock else None
        #: An algorithm's accelerator for the same networks, which goes when this does
        self.accelerator: Any = None
        self._encode = feature_encoder(policy.observation_space, policy.normalize_images)

    def serves(self, policy: BaseSoftPolicy, fast_path: bool) -> bool:
        """Whether it is still right, after whatever a callback has done."""
        return _setting(policy, fast_path) == self._setting and not any(map(Watch.changed, self._watches))

    def __call__(self, obs: Obs) -> np.ndarray:
        if self.in_numpy is not None:
            return self.in_numpy(self._encode(obs))
        with th.no_grad():
            return self._policy._rollout_logits(obs_to_torch(obs, self._device)).cpu().numpy()


def _setting(policy: BaseSoftPolicy, fast_path: bool) -> tuple[object, ...]:
    return policy, fast_path, len(vars(policy)), *policy._modules.values()
