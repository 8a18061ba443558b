"""The torch module that an export traces: from raw observations to the actions that the env takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import distributions as sb3
from torch import nn

from sb3_trust.core.masks import choice_sizes
from sb3_trust.ops.observations import Obs
from sb3_trust.units.inputs import WHOLE, PolicyInputs, by_key

_GAUSSIANS = (sb3.DiagGaussianDistribution, sb3.SquashedDiagGaussianDistribution, sb3.StateDependentNoiseDistribution)


class DeployedPolicy(nn.Module):
    """Takes one tensor for each part of the observation, and then the masks if it ``takes_masks``.

    It returns the action. A stochastic one samples it, and also returns the parameters of its distribution.

    :param actor: a policy, or one of Distral's task policies
    """

    def __init__(self, actor: Any, inputs: PolicyInputs, deterministic: bool, takes_masks: bool) -> None:
        super().__init__()
        self.policy = getattr(actor, "policy", actor)
        self.inputs, self.deterministic, self.takes_masks = inputs, deterministic, takes_masks
        self.keys = list(by_key(self.policy.observation_space))
        is_box = isinstance(self.policy.action_space, spaces.Box)
        # Our policies for Discrete actions that are not SB3's actor-critics give their logits themselves.
        self._own_logits = None if is_box else getattr(actor, "_predict_logits", getattr(actor, "logits", None))
        self.output_names = ["action", *([] if deterministic else ["mean", "std"] if is_box else ["probabilities"])]

    def forward(self, *tensors: th.Tensor) -> tuple[th.Tensor, ...]:
        parts = {key: self._prepare(key, tensor) for key, tensor in zip(self.keys, tensors, strict=False)}
        obs = parts if isinstance(self.policy.observation_space, spaces.Dict) else parts[WHOLE]
        space = self.policy.action_space
        parameters: Sequence[th.Tensor] = ()
        if self.deterministic and not self.takes_masks and self._own_logits is None:
            action = self.policy._predict(obs, deterministic=True)
        elif isinstance(space, spaces.Box):
            action, *parameters = self._sample_gaussian(obs)
        elif isinstance(space, spaces.MultiBinary):
            probabilities = self._distribution(obs, (sb3.BernoulliDistribution,)).distribution.probs
            action, parameters = (th.rand_like(probabilities) < probabilities).float(), [probabilities]
        else:
            action, *parameters = self._choose(obs, tensors[-1] if self.takes_masks else None)
        action = action.reshape(-1, *space.shape)
        return self._into_box(action) if isinstance(space, spaces.Box) else action, *parameters

    def _prepare(self, key: str, part: th.Tensor) -> th.Tensor:
        if key in self.inputs.channels_last:
            part = part.permute(0, 3, 1, 2)
        if key not in self.inputs.statistics:
            return part
        mean, std = self.inputs.statistics[key]
        part = part if part.dtype == th.float64 else part.float()
        # VecNormalize works in float64, which not every runtime has. Two float32 terms keep a large mean as exact.
        rounded = mean.astype(np.float32)
        scaled = (part - _constant(rounded, part) - _constant(mean - rounded, part)) / _constant(std, part)
        return scaled.float().clamp(-self.inputs.clip, self.inputs.clip)

    def _distribution(self, obs: Obs, known: tuple[type, ...]) -> Any:
        policy = self.policy
        if hasattr(policy, "get_distribution"):
            distribution = policy.get_distribution(obs)
        elif hasattr(getattr(policy, "actor", None), "get_action_dist_params"):
            mean, log_std, options = policy.actor.get_action_dist_params(obs)
            distribution = policy.actor.action_dist.proba_distribution(mean, log_std, **options)
        else:
            distribution = None
        if type(distribution) not in known:
            raise ValueError(
                f"{type(policy).__name__} does not act by one of SB3's action distributions, "
                "so it can be exported only with deterministic=True and without masks"
            )
        return distribution

    def _sample_gaussian(self, obs: Obs) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        distribution = self._distribution(obs, _GAUSSIANS)
        mean, std = distribution.distribution.loc, distribution.distribution.scale
        sample = mean + std * th.randn_like(mean)
        shape = (-1, *self.policy.action_space.shape)
        return sample.tanh() if self.policy.squash_output else sample, mean.reshape(shape), std.reshape(shape)

    def _choose(self, obs: Obs, masks: th.Tensor | None) -> tuple[th.Tensor, ...]:
        if self._own_logits is not None:
            logits = self._own_logits(obs)
        else:
            parts = self._distribution(
                obs, (sb3.CategoricalDistribution, sb3.MultiCategoricalDistribution)
            ).distribution
            logits = th.cat([part.logits for part in parts], dim=1) if isinstance(parts, list) else parts.logits
        if masks is not None:
            logits = logits.masked_fill(~masks, -th.inf)
        sizes = choice_sizes(self.policy.action_space)
        scores = logits
        if not self.deterministic:
            # The Gumbel-max trick. The clamp keeps the noise finite, so that it cannot undo a mask.
            scores = logits - (-th.rand_like(logits).clamp(1e-20, 1 - 1e-7).log()).log()
        action = th.stack([part.argmax(dim=1) for part in scores.split(sizes, dim=1)], dim=1)
        if self.deterministic:
            return (action,)
        return action, th.cat([part.softmax(dim=1) for part in logits.split(sizes, dim=1)], dim=1)

    def _into_box(self, action: th.Tensor) -> th.Tensor:
        low, high = _constant(self.policy.action_space.low, action), _constant(self.policy.action_space.high, action)
        if self.policy.squash_output:
            action = low + 0.5 * (action + 1) * (high - low)
        return th.minimum(th.maximum(action, low), high)


def _constant(array: np.ndarray, like: th.Tensor) -> th.Tensor:
    return th.tensor(np.asarray(array), dtype=like.dtype, device=like.device)
