"""Sample an actor's actions while it collects steps: in NumPy for a stock MLP, through torch otherwise."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN, Actor

from sb3_trust.core.acting import masked_logits, sample_categorical
from sb3_trust.fast import Layer, NumpyMlp, Watch, feature_encoder, is_stock, only_flattens, stock_layers
from sb3_trust.ops.observations import Obs, obs_to_torch
from sb3_trust.sac.networks import CategoricalActor, GaussianActor


class Sampler:
    """Maps the envs' observations to actions as the replay buffer holds them: flat and in [−1, 1], or Discrete.

    Both routes draw the same noise, so they differ only by rounding.
    """

    def __init__(self, actor: Any, fast_path: bool) -> None:
        self.actor, self.fast_path, self._watch = actor, fast_path, Watch(actor)
        self._is_discrete = isinstance(actor, CategoricalActor)
        is_gaussian = type(getattr(actor, "action_dist", None)) is SquashedDiagGaussianDistribution
        self._knows_noise = self._is_discrete or (type(actor) in (Actor, GaussianActor) and is_gaussian)
        self._body: NumpyMlp | None = None
        if not (fast_path and self._knows_noise and only_flattens(actor.features_extractor)):
            return
        patched = {"get_action_dist_params", "logits"} & set(vars(actor))
        if is_stock(actor, Actor, GaussianActor, CategoricalActor) and not patched:
            heads = [actor.action_net] if self._is_discrete else [actor.mu, actor.log_std]
            if (layers := stock_layers([*actor.latent_pi, heads[0]])) and stock_layers(heads):
                self._encode = feature_encoder(actor.observation_space, actor.normalize_images)
                self._body, self._heads = NumpyMlp(layers[:-1]), [NumpyMlp([Layer(head)]) for head in heads]

    @staticmethod
    def at_random(space: Any, n_envs: int, masks: np.ndarray | None) -> np.ndarray:
        if isinstance(space, spaces.Discrete):
            return sample_categorical(masked_logits(np.zeros((n_envs, space.n)), masks))
        return np.random.uniform(-1, 1, (n_envs, *space.shape)).astype(np.float32)

    def serves(self, actor: Any, fast_path: bool) -> bool:
        """Whether it is still right, after whatever a callback has done."""
        return actor is self.actor and fast_path == self.fast_path and not self._watch.changed()

    def __call__(
        self, obs: Obs, masks: np.ndarray | None = None, deterministic: np.ndarray | None = None
    ) -> np.ndarray:
        """:param deterministic: (n_envs,): where to take the Box action without its noise"""
        outputs = self._outputs(obs)
        if self._is_discrete:
            return sample_categorical(masked_logits(outputs[0], masks))
        if self._knows_noise:
            mean, log_std = outputs
            noise = np.exp(log_std) * np.random.standard_normal(mean.shape)
            return np.tanh(
                mean + (noise if deterministic is None else noise * ~deterministic[:, None]), dtype=np.float32
            )
        if deterministic is not None and deterministic.any():
            with th.no_grad():
                means = self.actor(obs_to_torch(obs, self.actor.device), deterministic=True)
            outputs[0][deterministic] = means.numpy(force=True)[deterministic]
        return outputs[0]

    def _outputs(self, obs: Obs) -> list[np.ndarray]:
        """The logits, or the means and log standard deviations, or else the actions that a custom actor samples."""
        if self._body is not None:
            latent = self._body(self._encode(obs))
            outputs = [head(latent) for head in self._heads]
            if not self._is_discrete:
                outputs[1] = np.minimum(np.maximum(outputs[1], LOG_STD_MIN), LOG_STD_MAX)
            return outputs
        with th.no_grad():
            obs = obs_to_torch(obs, self.actor.device)
            if self._is_discrete:
                tensors = [self.actor.logits(obs)]
            elif self._knows_noise and not (self.actor._forward_hooks or self.actor._forward_pre_hooks):
                tensors = self.actor.get_action_dist_params(obs)[:2]
            else:
                self._knows_noise, tensors = False, [self.actor(obs)]
        return [tensor.float().cpu().numpy() for tensor in tensors]
