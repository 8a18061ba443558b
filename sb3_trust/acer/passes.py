"""The forward and backward pass of an update: by hand in NumPy for a stock MLP, by autograd otherwise.

ACER must see the gradient at the networks' outputs, to project it. So the mathematics between the two passes works on
small NumPy arrays, and is the same for both routes.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution

from sb3_trust.acer.policies import ACERCnnPolicy, ACERMultiInputPolicy, ACERPolicy
from sb3_trust.common.acting import Actor, NumpyActor, TorchActor, is_stock_policy
from sb3_trust.common.backprop import BackpropMlp, flat_gradient
from sb3_trust.common.mlp import Layer, NumpyMlp, feature_encoder, stock_layers
from sb3_trust.common.observations import Obs, obs_to_torch


class Outputs(NamedTuple):
    """One row an observation. Statistics are logits, or means followed by log standard deviations."""

    statistics: np.ndarray
    values: np.ndarray


class Passes(ABC):
    """Runs a policy and its average, and leaves gradients in one flat vector that the weights' ``grad`` are views of.

    A gradient passed to a backward method may cover only the first rows of its output; the others get none.
    """

    def __init__(self, policy: ACERPolicy, average_policy: ACERPolicy) -> None:
        self.policy, self.average_policy = policy, average_policy
        self._discrete = isinstance(policy.action_space, spaces.Discrete)
        self._weights: list[th.Tensor] = list(policy.parameters())
        self._average_weights: list[th.Tensor] = list(average_policy.parameters())
        self._buffers = list(zip(average_policy.buffers(), policy.buffers(), strict=True))
        self._addresses = self._present_addresses()
        self.gradient, self._grads = flat_gradient([weight for weight in self._weights if weight.requires_grad])

    def _present_addresses(self) -> list[tuple[int, bool]]:
        return [(weight.data_ptr(), weight.requires_grad) for weight in (*self._weights, *self._average_weights)]

    def is_stale(self) -> bool:
        """Whether a weight was moved or frozen since this was built, as by a callback's ``load_from_vector``."""
        return self._addresses != self._present_addresses()

    def attach_gradient(self) -> None:
        """Make the weights' ``grad`` the views of `gradient`, which ``zero_grad`` would have undone."""
        for weight in self._weights:
            weight.grad = self._grads.get(weight)

    def update_average(self, alpha: float) -> None:
        """θ_avg ← α θ_avg + (1 − α) θ. Buffers, such as batch norm's statistics, are copied."""
        with th.no_grad():
            th._foreach_lerp_(self._average_weights, self._weights, 1 - alpha)
            for average, buffer in self._buffers:
                average.copy_(buffer)

    def set_training_mode(self, mode: bool) -> None:
        self.policy.set_training_mode(mode)

    @abstractmethod
    def actor(self) -> Actor:
        """An actor for one rollout."""

    @abstractmethod
    def statistics(self, obs: Obs, average: bool = False) -> np.ndarray:
        """The statistics of the policy, or of its average, with no gradient."""

    @abstractmethod
    def forward(self, obs: Obs) -> Outputs:
        """Run the actor and V, and remember what the other methods need."""

    @abstractmethod
    def discrete_advantages(self) -> np.ndarray:
        """A of every action: (n_observations, n_actions)."""

    @abstractmethod
    def continuous_advantages(self, actions: np.ndarray) -> np.ndarray:
        """A of (n_draws, n_rows, d) float32 actions, in the first ``n_rows`` observations: (n_draws * n_rows, 1)."""

    @abstractmethod
    def backward(self, statistics: np.ndarray, critic: tuple[np.ndarray, np.ndarray] | None = None) -> th.Tensor:
        """Overwrite and return `gradient`, given float32 gradients at the statistics, and at V and A."""


class TorchPasses(Passes):
    def actor(self) -> Actor:
        return TorchActor(self.policy)

    def _statistics(self, distribution: Distribution) -> th.Tensor:
        # SB3 keeps its last distribution, whose graph would stop the policy from being copied.
        pi: Any = distribution.distribution
        distribution.distribution = None  # type: ignore[assignment]
        return pi.logits if self._discrete else th.cat([pi.mean, pi.stddev.log()], dim=1)

    def statistics(self, obs: Obs, average: bool = False) -> np.ndarray:
        policy = self.average_policy if average else self.policy
        with th.no_grad():
            return _to_numpy(self._statistics(policy.get_distribution(obs_to_torch(obs, self.gradient.device))))

    def forward(self, obs: Obs) -> Outputs:
        policy = self.policy
        features = policy.extract_features(obs_to_torch(obs, self.gradient.device))
        actor_features, self._critic_features = features if isinstance(features, tuple) else (features, features)
        actor_latent = policy.mlp_extractor.forward_actor(actor_features)
        self._latent = policy.mlp_extractor.forward_critic(self._critic_features)
        self._statistics_out = self._statistics(policy._get_action_dist_from_latent(actor_latent))
        self._values_out = policy.value_net(self._latent)[:, 0]
        return Outputs(_to_numpy(self._statistics_out), _to_numpy(self._values_out))

    def discrete_advantages(self) -> np.ndarray:
        self._advantages_out = self.policy.advantage_net(self._latent)
        return _to_numpy(self._advantages_out)

    def continuous_advantages(self, actions: np.ndarray) -> np.ndarray:
        n_draws, n_rows, _ = actions.shape
        features = self._critic_features[:n_rows].expand(n_draws, -1, -1)
        inputs = th.cat([features, th.as_tensor(actions, device=features.device)], dim=2)
        self._advantages_out = self.policy.advantage_net(inputs.flatten(0, 1))
        return _to_numpy(self._advantages_out)

    def backward(self, statistics: np.ndarray, critic: tuple[np.ndarray, np.ndarray] | None = None) -> th.Tensor:
        outputs = (self._statistics_out, self._values_out, self._advantages_out)
        pairs = [pair for pair in zip(outputs, (statistics, *(critic or ())), strict=False) if pair[0].requires_grad]
        self.gradient.zero_()
        th.autograd.backward(
            [output[: len(gradient)] for output, gradient in pairs],
            [th.as_tensor(gradient, device=output.device) for output, gradient in pairs],
            retain_graph=True,
        )
        return self.gradient


class StockLayers(NamedTuple):
    actor: list[Layer]
    critic_body: list[Layer]
    value_head: list[Layer]
    advantage: list[Layer]


class NumpyPasses(Passes):
    def __init__(self, policy: ACERPolicy, average_policy: ACERPolicy, layers: StockLayers, average: StockLayers):
        super().__init__(policy, average_policy)
        self._encode = feature_encoder(policy.observation_space, policy.normalize_images)
        self._actor_layers = layers.actor
        self._actor, self._body, self._value, self._advantage = (BackpropMlp.of(part, self._grads) for part in layers)
        self._plain_actors = NumpyMlp(layers.actor), NumpyMlp(average.actor)
        if not self._discrete:
            self._log_stds = policy.log_std.detach().numpy(), average_policy.log_std.detach().numpy()
            self._log_std_grad = self._grads[policy.log_std].numpy()

    def set_training_mode(self, mode: bool) -> None:
        """Stock layers behave alike in both modes."""

    def actor(self) -> Actor:
        return NumpyActor(self.policy, self._actor_layers)

    def _statistics(self, output: np.ndarray, average: bool = False) -> np.ndarray:
        if self._discrete:
            return output
        return np.concatenate([output, self._log_stds[average][None].repeat(len(output), axis=0)], axis=1)

    def statistics(self, obs: Obs, average: bool = False) -> np.ndarray:
        return self._statistics(self._plain_actors[average](self._encode(obs)), average)

    def forward(self, obs: Obs) -> Outputs:
        self._features = self._encode(obs)
        self._latent = self._body(self._features)
        return Outputs(self._statistics(self._actor(self._features)), self._value(self._latent)[:, 0])

    def discrete_advantages(self) -> np.ndarray:
        return self._advantage(self._latent)

    def continuous_advantages(self, actions: np.ndarray) -> np.ndarray:
        n_draws, n_rows, _ = actions.shape
        inputs = np.concatenate([self._features[None, :n_rows].repeat(n_draws, axis=0), actions], axis=2)
        return self._advantage(inputs.reshape(n_draws * n_rows, -1))

    def backward(self, statistics: np.ndarray, critic: tuple[np.ndarray, np.ndarray] | None = None) -> th.Tensor:
        if self._discrete:
            self._actor.backward(statistics)
        else:
            d = len(self._log_std_grad)
            self._actor.backward(statistics[:, :d])
            statistics[:, d:].sum(axis=0, out=self._log_std_grad)
        if critic is None:
            for network in (self._body, self._value, self._advantage):
                network.zero_gradient()
            return self.gradient
        values, advantages = critic
        latent = self._value.backward(values[:, None], to_input=True)
        if self._discrete:
            latent += self._advantage.backward(advantages, to_input=True)
        else:
            self._advantage.backward(advantages)
        self._body.backward(latent)
        return self.gradient


def make_passes(policy: ACERPolicy, average_policy: ACERPolicy, fast_path: bool) -> Passes:
    layers, average = (_stock_layers(policy), _stock_layers(average_policy)) if fast_path else (None, None)
    if layers is None or average is None or not all(weight.requires_grad for weight in policy.parameters()):
        return TorchPasses(policy, average_policy)
    return NumpyPasses(policy, average_policy, layers, average)


def _stock_layers(policy: ACERPolicy) -> StockLayers | None:
    if not is_stock_policy(policy, (ACERPolicy, ACERCnnPolicy, ACERMultiInputPolicy)):
        return None
    extractor = policy.mlp_extractor
    chains = [*extractor.policy_net, policy.action_net], extractor.value_net, [policy.value_net], policy.advantage_net
    parts = [layers for chain in chains if (layers := stock_layers(chain)) is not None]
    return StockLayers(*parts) if len(parts) == len(chains) else None


def _to_numpy(tensor: th.Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()
