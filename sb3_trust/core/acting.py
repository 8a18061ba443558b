"""Sample the actions of an ``ActorCriticPolicy``: in NumPy for a stock MLP, through torch otherwise."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common import distributions as sb3
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_trust.core.actor_critic import masked
from sb3_trust.fast import Layer, NumpyMlp, Watch, feature_encoder
from sb3_trust.fast.stock import actor_layers
from sb3_trust.ops.observations import Obs, count_obs, obs_to_torch


class Actor:
    """Maps the envs' observations, and any masks, to sampled actions that are not yet clipped to the action space.

    Make one for each rollout, since gSDE's noise starts anew with it.
    """

    def __init__(
        self, policy: ActorCriticPolicy, fast_path: bool = True, sde_sample_freq: int = -1, deterministic: bool = False
    ) -> None:
        self._policy, self._fast_path, self._options = policy, fast_path, (sde_sample_freq, deterministic)
        self._choose_route()

    def _choose_route(self) -> None:
        layers = actor_layers(self._policy) if self._fast_path else None
        self.route = (
            TorchActor(self._policy, *self._options)
            if layers is None
            else NumpyActor(self._policy, layers, *self._options)
        )

    def __call__(self, obs: Obs, masks: np.ndarray | None = None) -> np.ndarray:
        return self.route(obs, masks)

    def refresh(self) -> None:
        """Take note of whatever a user's code has done to the policy."""
        if isinstance(self.route, NumpyActor) and self.route.watch.changed():
            self._choose_route()

    @property
    def locals(self) -> dict[str, Any]:
        """What callbacks find in ``locals`` beside the step itself."""
        return self.route.locals


def sample_categorical(logits: np.ndarray) -> np.ndarray:
    """One index a row, with probabilities softmax(logits), by the Gumbel-max trick. A logit may be -inf."""
    return (logits + np.random.gumbel(size=logits.shape)).argmax(axis=-1)


def masked_logits(logits: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
    """The floor lets an allowed action win even where its logit has overflowed."""
    return logits if masks is None else np.where(masks, np.fmax(logits, np.finfo(np.float32).min), -np.inf)


def sample_gaussian(mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    return mean + std * np.random.standard_normal(mean.shape).astype(np.float32)


def noise_is_due(step: int, sde_sample_freq: int) -> bool:
    """Whether gSDE draws new exploration matrices at this step of a rollout."""
    return step == 0 or (sde_sample_freq > 0 and step % sde_sample_freq == 0)


class TorchActor:
    """Acts through the policy's own methods, whatever they compute."""

    def __init__(self, policy: ActorCriticPolicy, sde_sample_freq: int = -1, deterministic: bool = False) -> None:
        self._policy, self._sde_sample_freq, self._deterministic = policy, sde_sample_freq, deterministic
        self._device = policy.device
        self._step = 0
        self.locals: dict[str, Any] = {}

    @th.no_grad()
    def __call__(self, obs: Obs, masks: np.ndarray | None = None) -> np.ndarray:
        policy = self._policy
        if policy.use_sde and noise_is_due(self._step, self._sde_sample_freq):
            policy.reset_noise(count_obs(obs))
        obs_tensor = obs_to_torch(obs, self._device)
        if masks is None:
            actions, values, log_probs = (
                policy(obs_tensor, deterministic=True) if self._deterministic else policy(obs_tensor)
            )
        else:
            distribution = masked(policy.get_distribution(obs_tensor), th.as_tensor(masks, device=self._device))
            actions = distribution.get_actions(self._deterministic)
            values, log_probs = policy.predict_values(obs_tensor), distribution.log_prob(actions)
        self._step += 1
        self.locals = {"obs_tensor": obs_tensor, "values": values, "log_probs": log_probs}
        return actions.cpu().numpy()


class NumpyActor:
    """Draws from the same distribution as a stock policy, without calling torch."""

    def __init__(
        self, policy: ActorCriticPolicy, layers: list[Layer], sde_sample_freq: int = -1, deterministic: bool = False
    ) -> None:
        self._encode = feature_encoder(policy.observation_space, policy.normalize_images)
        self._body, self._head = NumpyMlp(layers[:-1]), NumpyMlp(layers[-1:])
        self._shape = (-1, *(policy.action_space.shape or ()))
        self._sde_sample_freq, self._deterministic = sde_sample_freq, deterministic
        self._step, self._block = 0, 2
        self._noise: list[np.ndarray] = []
        self.locals: dict[str, Any] = {}
        self._sample: Callable[[np.ndarray, np.ndarray | None], np.ndarray]
        distribution = policy.action_dist
        if isinstance(distribution, sb3.StateDependentNoiseDistribution):
            with th.no_grad():
                policy.reset_noise()  # keeps the noise that `predict` uses at the present scale
                self._std = distribution.get_std(policy.log_std).numpy() * (not deterministic)
            self._squashes = distribution.bijector is not None
            self._sample = self._state_dependent
        elif isinstance(distribution, sb3.DiagGaussianDistribution):
            self._log_std = policy.log_std.detach().numpy()[None]
            self._sample = self._gaussian
        elif isinstance(distribution, sb3.MultiCategoricalDistribution):
            ends = np.cumsum(distribution.action_dims)
            self._parts = [slice(end - size, end) for end, size in zip(ends, distribution.action_dims, strict=True)]
            self._sample = self._multi_categorical
        elif isinstance(distribution, sb3.BernoulliDistribution):
            self._sample = self._bernoulli
        else:
            self._sample = self._categorical
        self.watch = Watch(policy)

    def __call__(self, obs: Obs, masks: np.ndarray | None = None) -> np.ndarray:
        return self._sample(self._body(self._encode(obs)), masks)

    def _gaussian(self, latent: np.ndarray, _: object) -> np.ndarray:
        means = self._head(latent)
        if not self._deterministic:
            if not self._noise or self._noise[-1].shape != means.shape:
                # One draw for many steps costs little more than one for a step. Blocks grow, to suit short rollouts.
                self._block = min(4 * self._block, 256)
                self._noise = list(np.random.standard_normal((self._block, *means.shape)).astype(np.float32))
            means += self._noise.pop() * np.exp(self._log_std)
        return means.reshape(self._shape)

    def _state_dependent(self, latent: np.ndarray, _: object) -> np.ndarray:
        if noise_is_due(self._step, self._sde_sample_freq):
            self._matrices = sample_gaussian(np.zeros((len(latent), *self._std.shape), np.float32), self._std)
        self._step += 1
        actions = self._head(latent) + (latent[:, None] @ self._matrices)[:, 0]
        return (np.tanh(actions) if self._squashes else actions).reshape(self._shape)

    def _choose(self, logits: np.ndarray) -> np.ndarray:
        return logits.argmax(axis=-1) if self._deterministic else sample_categorical(logits)

    def _categorical(self, latent: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        return self._choose(masked_logits(self._head(latent), masks))

    def _multi_categorical(self, latent: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        logits = masked_logits(self._head(latent), masks)
        return np.stack([self._choose(logits[:, part]) for part in self._parts], axis=1)

    def _bernoulli(self, latent: np.ndarray, _: object) -> np.ndarray:
        logits = self._head(latent)
        return (logits > (0 if self._deterministic else np.random.logistic(size=logits.shape))).astype(np.float32)
