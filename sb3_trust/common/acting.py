"""Sample the actions of an ``ActorCriticPolicy``: in NumPy for a stock MLP, through torch otherwise."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common import distributions as sb3
from stable_baselines3.common.policies import ActorCriticCnnPolicy, ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor

from sb3_trust.common.mlp import Layer, NumpyMlp, feature_encoder, has_hooks, only_flattens, stock_layers
from sb3_trust.common.observations import Obs, count_obs, obs_to_torch

#: Maps the envs' observations to sampled actions, not yet clipped to the action space.
Actor = Callable[[Obs], np.ndarray]

_STOCK_POLICIES = (ActorCriticPolicy, ActorCriticCnnPolicy, MultiInputActorCriticPolicy)
_STOCK_DISTRIBUTIONS = (
    sb3.DiagGaussianDistribution,
    sb3.StateDependentNoiseDistribution,
    sb3.CategoricalDistribution,
    sb3.MultiCategoricalDistribution,
    sb3.BernoulliDistribution,
)


def is_stock_policy(policy: ActorCriticPolicy, types: tuple[type, ...] = _STOCK_POLICIES) -> bool:
    """Whether the policy is exactly one of ``types``, and feeds flat observations to a stock ``MlpExtractor``."""
    return (
        type(policy) in types
        and type(policy.mlp_extractor) is MlpExtractor
        and type(policy.action_dist) in _STOCK_DISTRIBUTIONS
        and only_flattens(policy.pi_features_extractor)
        and only_flattens(policy.vf_features_extractor)
        and not has_hooks(policy)
    )


def actor_layers(policy: ActorCriticPolicy) -> list[Layer] | None:
    """The layers from features to the distribution's means or logits, if the policy is a stock MLP on the CPU."""
    return stock_layers([*policy.mlp_extractor.policy_net, policy.action_net]) if is_stock_policy(policy) else None


def make_actor(policy: ActorCriticPolicy, fast_path: bool = True, sde_sample_freq: int = -1) -> Actor:
    """An actor for one rollout: it fixes the standard deviation, and gSDE's noise starts anew."""
    layers = actor_layers(policy) if fast_path else None
    return TorchActor(policy, sde_sample_freq) if layers is None else NumpyActor(policy, layers, sde_sample_freq)


def sample_categorical(logits: np.ndarray) -> np.ndarray:
    """One index a row, with probabilities softmax(logits), by the Gumbel-max trick. A logit may be -inf."""
    return (logits + np.random.gumbel(size=logits.shape)).argmax(axis=-1)


def sample_gaussian(mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    return mean + std * np.random.standard_normal(mean.shape).astype(np.float32)


def noise_is_due(step: int, sde_sample_freq: int) -> bool:
    """Whether gSDE draws new exploration matrices at this step of a rollout."""
    return step == 0 or (sde_sample_freq > 0 and step % sde_sample_freq == 0)


class TorchActor:
    """Acts through the policy's own ``forward``, whatever that computes."""

    def __init__(self, policy: ActorCriticPolicy, sde_sample_freq: int = -1) -> None:
        self._policy = policy
        self._device = policy.device
        self._sde_sample_freq = sde_sample_freq
        self._step = 0
        #: What callbacks find in ``locals`` beside the step itself.
        self.locals: dict[str, Any] = {}

    def __call__(self, obs: Obs) -> np.ndarray:
        with th.no_grad():
            if self._policy.use_sde and noise_is_due(self._step, self._sde_sample_freq):
                self._policy.reset_noise(count_obs(obs))
            obs_tensor = obs_to_torch(obs, self._device)
            actions, values, log_probs = self._policy(obs_tensor)
        self._step += 1
        self.locals = {"obs_tensor": obs_tensor, "values": values, "log_probs": log_probs}
        return actions.cpu().numpy()


class NumpyActor:
    """Draws from the same distribution as a stock policy, without calling torch."""

    def __init__(self, policy: ActorCriticPolicy, layers: list[Layer], sde_sample_freq: int = -1) -> None:
        self._encode = feature_encoder(policy.observation_space, policy.normalize_images)
        self._body, self._head = NumpyMlp(layers[:-1]), NumpyMlp(layers[-1:])
        self._shape = (-1, *(policy.action_space.shape or ()))
        self._sde_sample_freq = sde_sample_freq
        self._step, self._block = 0, 2
        self._noise: list[np.ndarray] = []
        distribution = policy.action_dist
        if isinstance(distribution, sb3.StateDependentNoiseDistribution):
            with th.no_grad():
                policy.reset_noise()  # keeps the noise that `predict` uses at the present scale
                self._std = distribution.get_std(policy.log_std).numpy()
            self._squashes = distribution.bijector is not None
            self._sample = self._state_dependent
        elif isinstance(distribution, sb3.DiagGaussianDistribution):
            self._std = np.exp(policy.log_std.detach().numpy())
            self._sample = self._gaussian
        elif isinstance(distribution, sb3.MultiCategoricalDistribution):
            ends = np.cumsum(distribution.action_dims)
            self._parts = [slice(end - size, end) for end, size in zip(ends, distribution.action_dims, strict=True)]
            self._sample = self._multi_categorical
        elif isinstance(distribution, sb3.BernoulliDistribution):
            self._sample = self._bernoulli
        else:
            self._sample = self._categorical

    def __call__(self, obs: Obs) -> np.ndarray:
        return self._sample(self._body(self._encode(obs)))

    def _gaussian(self, latent: np.ndarray) -> np.ndarray:
        means = self._head(latent)
        if not self._noise or self._noise[-1].shape != means.shape:
            # One draw for many steps costs little more than one for a step. Blocks grow, to suit short rollouts too.
            self._block = min(4 * self._block, 256)
            self._noise = list(sample_gaussian(np.zeros((self._block, *means.shape), np.float32), self._std))
        means += self._noise.pop()
        return means.reshape(self._shape)

    def _state_dependent(self, latent: np.ndarray) -> np.ndarray:
        if noise_is_due(self._step, self._sde_sample_freq):
            self._matrices = sample_gaussian(np.zeros((len(latent), *self._std.shape), np.float32), self._std)
        self._step += 1
        actions = self._head(latent) + (latent[:, None] @ self._matrices)[:, 0]
        return (np.tanh(actions) if self._squashes else actions).reshape(self._shape)

    def _categorical(self, latent: np.ndarray) -> np.ndarray:
        return sample_categorical(self._head(latent))

    def _multi_categorical(self, latent: np.ndarray) -> np.ndarray:
        logits = self._head(latent)
        return np.stack([sample_categorical(logits[:, part]) for part in self._parts], axis=1)

    def _bernoulli(self, latent: np.ndarray) -> np.ndarray:
        logits = self._head(latent)
        return (logits > np.random.logistic(size=logits.shape)).astype(np.float32)
