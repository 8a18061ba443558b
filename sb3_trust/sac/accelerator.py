"""The gradients of ``SAC``'s own two losses, derived by hand for stock networks and Box actions.

With small networks, autograd and torch's calls take half of an update's time. The losses in ``update.py`` are the
definition. This draws the same noise as they do, so the two routes differ only by rounding.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN
from torch import nn

from sb3_trust.core.replay import ReplayBatch
from sb3_trust.fast import Network, StackedMlp, Watch, feature_encoder, is_stock, only_flattens, stock_layers
from sb3_trust.ops.observations import Obs, map_obs
from sb3_trust.ops.squashed_gaussian import EPSILON
from sb3_trust.sac.networks import GaussianActor, StackedCritic

_KNOWN = (GaussianActor, StackedCritic, StackedMlp, nn.ParameterList)
_REPEATED_METHODS = {"action_log_prob", "get_action_dist_params", "values", "_features"}


class ActorObjective(NamedTuple):
    """The actor's loss is the batch's mean of ``entropy`` · log π + Σ ``critics`` · Q, plus the cloning term."""

    entropy: float
    #: A weight for each critic. If ``takes_minimum``, the lowest reward critic has the weight of them all.
    critics: list[float]
    takes_minimum: bool
    cloning: float


class _Sample(NamedTuple):
    actions: np.ndarray
    log_prob: np.ndarray
    #: std · noise, which is the slope of the unsquashed action in log std
    offsets: np.ndarray
    #: Where log std is within its bounds
    is_free: np.ndarray


class Accelerator:
    """Holds NumPy views of the live weights. The caller takes the optimizers' steps."""

    @classmethod
    def of(cls, actor: Any, critic: Any, target: Any) -> "Accelerator | None":
        """``None`` unless all three networks are stock."""
        if not (type(actor) is GaussianActor and type(critic) is type(target) is StackedCritic):
            return None
        for network in (actor, critic, target):
            is_patched = not _REPEATED_METHODS.isdisjoint(vars(network))
            if is_patched or not (is_stock(network, *_KNOWN) and only_flattens(network.features_extractor)):
                return None
        if (
            type(actor.action_dist) is not SquashedDiagGaussianDistribution
            or type(actor.latent_pi) is not nn.Sequential
        ):
            return None
        chains = [stock_layers(chain) for chain in (actor.latent_pi, [actor.mu], [actor.log_std])]
        activations = {type(each) for network in (critic, target) for each in network.stack.activations}
        if not (all(chains) and activations <= {nn.ReLU, nn.Tanh}):
            return None
        return cls(actor, critic, target, chains)

    def __init__(self, actor: GaussianActor, critic: StackedCritic, target: StackedCritic, chains: list[Any]) -> None:
        self._modules = (actor, critic, target)
        self._watches = [Watch(module) for module in self._modules]
        self._body, self._mean, self._log_std = map(Network, chains)
        self._critic, self._target = Network(critic.stack), Network(target.stack)
        self._n_critics = critic.n_critics
        self._encode = feature_encoder(actor.observation_space, actor.normalize_images)

    def serves(self, *modules: Any) -> bool:
        """Whether it is still right for this actor, critic and target, after whatever a callback has done."""
        return modules == self._modules and not any(watch.changed() for watch in self._watches)

    def next_values(self, obs: Obs) -> tuple[th.Tensor, th.Tensor]:
        """The target critics' (n_members, batch) values of the actor's actions, and the actions' log-probabilities."""
        features = self._features(obs)
        latent = self._body.mlp(features)
        sample = _sample(self._mean.mlp(latent), self._log_std.mlp(latent))
        values = self._target.mlp(np.concatenate([features, sample.actions], axis=1))
        return th.from_numpy(values[..., 0]), th.from_numpy(sample.log_prob)

    def critic_backward(self, batch: ReplayBatch, targets: th.Tensor, units: Sequence[float]) -> float:
        """Set the critics' ``grad``, and return their loss."""
        inputs = np.concatenate([self._features(batch.observations), batch.actions.numpy()], axis=1, dtype=np.float32)
        weights = np.reciprocal(units).astype(np.float32)[:, None]
        errors = np.subtract(self._critic(inputs)[..., 0], targets.numpy(), dtype=np.float32) * weights
        self._critic.backward((errors * (weights / len(inputs)))[..., None])
        return float(np.vdot(errors, errors)) / (2 * len(inputs))

    def actor_backward(self, batch: ReplayBatch, objective: ActorObjective) -> tuple[float, th.Tensor]:
        """Set the actor's ``grad``, and return its loss and the log-probabilities of the actions that it drew."""
        features = self._features(batch.observations)
        latent, size = self._body(features), len(features)
        mean = self._mean(latent)
        sample = _sample(mean, self._log_std(latent))
        actions = sample.actions
        values = self._critic(np.concatenate([features, actions], axis=1))

        entropy = objective.entropy / size
        weights = np.array(objective.critics, np.float32)[:, None, None].repeat(size, axis=1) / size
        if objective.takes_minimum:
            rewards = values[: self._n_critics]
            is_lowest = rewards == rewards.min(axis=0)
            weights[: self._n_critics] *= is_lowest * (self._n_critics / is_lowest.sum(axis=0))
        loss = entropy * float(sample.log_prob.sum()) + float(np.vdot(weights, values))

        at_actions = self._critic.input_gradient(weights)[..., features.shape[1] :]
        slopes = 1 - actions * actions
        at_mean = (at_actions.sum(axis=0) + 2 * entropy * actions / (slopes + EPSILON)) * slopes
        at_log_std = (at_mean * sample.offsets - entropy) * sample.is_free
        if objective.cloning:
            n_shown = batch.n_demonstrated
            cloned = np.tanh(mean[-n_shown:])
            errors = cloned - batch.actions.numpy()[-n_shown:]
            loss += objective.cloning * float(np.vdot(errors, errors)) / n_shown
            at_mean[-n_shown:] += (2 * objective.cloning / n_shown) * errors * (1 - cloned * cloned)
        at_latent = self._mean.backward(at_mean, True) + self._log_std.backward(at_log_std, True)
        self._body.backward(at_latent)
        return loss, th.from_numpy(sample.log_prob)

    def _features(self, obs: Obs) -> np.ndarray:
        return self._encode(map_obs(th.Tensor.numpy, obs))


def _sample(mean: np.ndarray, raw_log_std: np.ndarray) -> _Sample:
    """What ``squashed_sample`` computes, after SB3's bounds on log std."""
    log_std = np.minimum(np.maximum(raw_log_std, LOG_STD_MIN), LOG_STD_MAX)
    noise = th.randn(mean.shape, device="cpu").numpy()
    offsets = np.exp(log_std) * noise
    actions = np.tanh(mean + offsets)
    terms = 0.5 * (noise * noise + math.log(2 * math.pi)) + log_std + np.log(1 + EPSILON - actions * actions)
    return _Sample(actions, -terms.sum(axis=1), offsets, log_std == raw_log_std)
