"""The network f that scores a step: g(s, a) or g(s), and perhaps the shaping γ h(s′) − h(s)."""

from collections.abc import Sequence

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, preprocess_obs
from stable_baselines3.common.torch_layers import create_mlp
from torch import nn

from sb3_trust.imitation.adversarial.steps import Steps
from sb3_trust.ops.observations import Obs, map_obs

#: Floats: the observation's parts and the action; with shaping, then the next observation's parts and 1 − terminal
Inputs = list[th.Tensor]

_MAX_DEVIATIONS = 10.0


class RunningScale(nn.Module):
    """Standardises a Box by all that it has been shown, so that the gradient penalty means the same in any unit."""

    count: th.Tensor
    mean: th.Tensor
    variance: th.Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("count", th.zeros(()))
        self.register_buffer("mean", th.zeros(shape))
        self.register_buffer("variance", th.ones(shape))

    def update(self, batch: th.Tensor) -> None:
        """Every batch has the same weight."""
        self.count += 1
        share, shift = 1 / self.count, batch.mean(0) - self.mean
        self.variance.lerp_(batch.var(0, unbiased=False) + (1 - share) * shift**2, share)
        self.mean += share * shift

    def forward(self, batch: th.Tensor) -> th.Tensor:
        return ((batch - self.mean) * (self.variance + 1e-12).rsqrt()).clamp(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)


class Discriminator(nn.Module):
    """g and h share one features extractor, of the policy's kind but with its own weights.

    :param action_input: ``"input"`` feeds the action to g, ``"head"`` lets it select an output, ``"none"`` ignores it
    :param shaping: whether there is an h
    """

    def __init__(self, policy: BasePolicy, net_arch: Sequence[int], action_input: str, shaping: bool) -> None:
        super().__init__()
        space = policy.observation_space
        self._keys = list(space.spaces) if isinstance(space, spaces.Dict) else None
        self._spaces = list(space.spaces.values()) if isinstance(space, spaces.Dict) else [space]
        self._action_space, self._normalize_images = policy.action_space, policy.normalize_images
        self._action_input = action_input
        # Images keep their own scale: a pixel that never changed has no deviation to divide by.
        self.scales = nn.ModuleList(
            RunningScale(part.shape) if isinstance(part, spaces.Box) and len(part.shape) < 3 else nn.Identity()
            for part in self._spaces
        )
        self.features_extractor = policy.make_features_extractor()
        n_features, n_actions = self.features_extractor.features_dim, get_flattened_obs_dim(self._action_space)
        n_inputs = n_features + (n_actions if action_input == "input" else 0)
        self.reward_net = _mlp(n_inputs, n_actions if action_input == "head" else 1, net_arch)
        self.potential_net = _mlp(n_features, 1, net_arch) if shaping else None

    def update_scales(self, steps: Steps) -> None:
        for scale, part in zip(self.scales, self._preprocess(steps.observations), strict=True):
            if isinstance(scale, RunningScale):
                scale.update(part)

    def inputs(self, steps: Steps) -> Inputs:
        """The steps as points between which the gradient penalty can interpolate."""
        inputs = [*self._encode(steps.observations), self._encode_actions(steps.actions)]
        if self.potential_net is None or steps.next_observations is None:
            return inputs

        def unless_terminal(following: th.Tensor, present: th.Tensor) -> th.Tensor:
            return th.where(steps.terminated.view(-1, *[1] * (present.ndim - 1)), present, following)

        following = self._encode(map_obs(unless_terminal, steps.next_observations, steps.observations))
        return [*inputs, *following, (~steps.terminated).float()]

    def forward(self, inputs: Inputs, gamma: float) -> th.Tensor:
        """(batch,) values of f, or of g alone for steps that came without next observations. h is 0 once terminal."""
        n_parts = len(self._spaces)
        features, actions = self._features(inputs[:n_parts]), inputs[n_parts]
        scores = self.reward_net(th.cat([features, actions], dim=1) if self._action_input == "input" else features)
        scores = (scores * actions).sum(1) if self._action_input == "head" else scores[:, 0]
        if self.potential_net is None or len(inputs) == n_parts + 1:
            return scores
        following = self._features(inputs[n_parts + 1 : -1])
        potentials, next_potentials = self.potential_net(th.cat([features, following])).view(2, -1)
        return scores + gamma * inputs[-1].detach() * next_potentials - potentials

    def _features(self, parts: Inputs) -> th.Tensor:
        return self.features_extractor(parts[0] if self._keys is None else dict(zip(self._keys, parts, strict=True)))

    def _preprocess(self, obs: Obs) -> Inputs:
        parts = [obs] if self._keys is None else [obs[key] for key in self._keys]
        return [
            preprocess_obs(part.reshape(len(part), *space.shape), space, self._normalize_images)  # type: ignore[misc]
            for part, space in zip(parts, self._spaces, strict=True)
        ]

    def _encode(self, obs: Obs) -> Inputs:
        return [scale(part) for scale, part in zip(self.scales, self._preprocess(obs), strict=True)]

    def _encode_actions(self, actions: th.Tensor) -> th.Tensor:
        if isinstance(self._action_space, spaces.Discrete | spaces.MultiDiscrete):
            actions = preprocess_obs(actions, self._action_space)  # type: ignore[assignment]
        return actions.reshape(len(actions), -1).float()


def _mlp(n_inputs: int, n_outputs: int, net_arch: Sequence[int]) -> nn.Sequential:
    return nn.Sequential(*create_mlp(n_inputs, n_outputs, list(net_arch), nn.ReLU))
