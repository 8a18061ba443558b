"""The policies of DiscreteSAC and SoftQ, and what they share with DistralSoftQ's."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_trust.core.acting import sample_categorical
from sb3_trust.core.hyperparameters import FLAG, POSITIVE_INT
from sb3_trust.core.masks import as_masks
from sb3_trust.ops.observations import Obs, count_obs
from sb3_trust.ops.soft_values import log_policy, valid_only
from sb3_trust.soft_q.networks import NumpyNetwork, StackedNetwork

__all__ = ["CnnPolicy", "MlpPolicy", "MultiInputPolicy", "SoftQPolicy"]

ArrayFunction = Callable[[np.ndarray], np.ndarray]
Prediction = tuple[np.ndarray, tuple[np.ndarray, ...] | None]


class ActsOnLogits:
    """SB3's ``predict``, within action masks, for a whole policy or for a view of one."""

    @property
    def _reader(self) -> Any:
        """The policy that turns observations into tensors."""
        return self

    def _predict_logits(self, obs: Obs) -> th.Tensor:
        """The logits with which ``predict`` acts."""
        return self._reader.logits(obs)

    def predict(
        self,
        observation: Obs,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> Prediction:
        """SB3's ``predict``. It never returns an action that is false in ``action_masks``."""
        log_probs = self._log_probs(observation, action_masks)
        return np.asarray(log_probs.argmax(-1) if deterministic else sample_categorical(log_probs)), state

    def action_probabilities(self, observation: Obs, action_masks: np.ndarray | None = None) -> np.ndarray:
        """The probabilities from which ``predict`` samples: (n_actions,), or (batch, n_actions) for a batch."""
        return np.exp(self._log_probs(observation, action_masks))

    def _log_probs(self, observation: Obs, action_masks: np.ndarray | None) -> np.ndarray:
        if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
            raise ValueError("Got the tuple (obs, info) that a Gymnasium env's reset() returns: pass obs alone")
        self._reader.set_training_mode(False)
        obs, is_batch = self._reader.obs_to_tensor(observation)
        masks = None
        if action_masks is not None:
            masks = th.tensor(as_masks(action_masks, count_obs(obs), self._reader.action_space))
        with th.no_grad():
            values = self._predict_logits(obs).cpu()
        if not np.isfinite(valid_only(values, masks).numpy()).all():
            raise ValueError("The policy's logits are not finite: the observation holds a NaN or an infinity")
        log_probs = log_policy(values, masks).numpy()
        return log_probs if is_batch else log_probs[0]


class BaseSoftPolicy(ActsOnLogits, BasePolicy):
    """Stacked critics, their targets, and perhaps a network that gives logits. Subclasses say what acts."""

    action_space: spaces.Discrete
    critic: StackedNetwork
    critic_target: StackedNetwork

    _default_extractor: type[BaseFeaturesExtractor] = FlattenExtractor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        lr_schedule: Schedule,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: type[th.optim.Optimizer] = th.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        dueling: bool = True,
    ) -> None:
        super().__init__(
            observation_space,
            action_space,
            features_extractor_class or self._default_extractor,
            features_extractor_kwargs,
            normalize_images=normalize_images,
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
        )
        if net_arch is None:
            net_arch = [] if self.features_extractor_class is NatureCNN else [64, 64]
        self.net_arch = net_arch if isinstance(net_arch, dict) else {"pi": net_arch, "qf": net_arch}
        if set(self.net_arch) != {"pi", "qf"}:
            raise ValueError(
                f"net_arch must be a list of widths, or a dict with the keys 'pi' and 'qf', not {net_arch}"
            )
        for width in (*self.net_arch["pi"], *self.net_arch["qf"]):
            POSITIVE_INT.check("Each width in net_arch", width)
        FLAG.check("dueling", dueling)
        self.activation_fn = activation_fn
        self.dueling = dueling
        self.n_actions = int(action_space.n)

    def _build_critics(self, n_members: int, n_extractors: int, layer_norm: bool = False) -> None:
        extractors = [self.make_features_extractor() for _ in range(n_extractors)]
        self.critic = StackedNetwork(
            extractors, n_members, self.net_arch["qf"], self.n_actions, self.activation_fn, self.dueling, layer_norm
        )
        self.critic_target = deepcopy(self.critic).requires_grad_(False)

    def _uniform_network(self) -> StackedNetwork:
        """A network of logits that are all 0 at first."""
        network = StackedNetwork(
            [self.make_features_extractor()], 1, self.net_arch["pi"], self.n_actions, self.activation_fn
        )
        network.zero_outputs()
        return network

    def _build_optimizer(self, lr_schedule: Schedule) -> None:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        self.optimizer = self.optimizer_class(trained, lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]
        self.train(False)

    def set_training_mode(self, mode: bool) -> None:
        # SB3 calls this for every rollout, and visiting each module takes longer than a step.
        if mode != self.training:
            self.train(mode)
            for network in self.trained_networks():
                for follower in self.followers_of(network):
                    follower.train(False)

    def trained_networks(self) -> list[StackedNetwork]:
        """The networks that have a loss. The first one acts."""
        raise NotImplementedError

    def followers_of(self, network: StackedNetwork) -> list[StackedNetwork]:
        """The networks that only follow this one's weights."""
        return [self.critic_target] if network is self.critic else []

    def _preprocess(self, obs: Obs) -> Obs:
        """Tensors of observations as the networks read them."""
        return preprocess_obs(obs, self.observation_space, self.normalize_images)

    def _rollout_logits(self, obs: Obs) -> th.Tensor:
        """(n_envs, n_actions) logits with which training acts, from the envs' observations as tensors."""
        return self.logits(obs)

    def _rollout_logits_in_numpy(self) -> ArrayFunction:
        """The same from flat features, for stock networks."""
        raise NotImplementedError

    def logits(self, obs: Obs) -> th.Tensor:
        """(batch, n_actions) logits of the policy that is being trained, from tensors of observations."""
        raise NotImplementedError

    def forward(self, obs: Obs, deterministic: bool = False) -> th.Tensor:
        return self._predict(obs, deterministic)

    def _predict(self, observation: Obs, deterministic: bool = False) -> th.Tensor:
        logits = self._predict_logits(observation)
        return logits.argmax(-1) if deterministic else th.multinomial(logits.softmax(-1), 1)[:, 0]

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = ("net_arch", "activation_fn", "features_extractor_class", "features_extractor_kwargs")
        names += ("optimizer_class", "optimizer_kwargs", "dueling")  # type: ignore[assignment]
        own = {name: getattr(self, name) for name in names}
        return super()._get_constructor_parameters() | own | {"lr_schedule": self._dummy_schedule}


class SoftQPolicy(BaseSoftPolicy):
    """Acts by softmax(Q / temperature), with Q the critics' minimum, or by an actor.

    ``predict`` uses ``average``, a running average of the weights that act in training.

    :param observation_space: Observation space
    :param action_space: Action space
    :param lr_schedule: Learning rate schedule
    :param n_critics: Number of critics. They share one features extractor; the actor has its own.
    :param use_actor: Whether a separate network gives the action probabilities. The algorithm sets it.
    :param layer_norm: Whether the critics normalise each hidden layer
    :param kwargs: ``net_arch`` (a list of widths, or ``dict(pi=..., qf=...)``), ``activation_fn``,
        ``features_extractor_class``, ``features_extractor_kwargs``, ``normalize_images``, ``optimizer_class`` and
        ``optimizer_kwargs`` as in SB3's SAC, and ``dueling``: whether a critic gives a state value and advantages
    """

    temperature: th.Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        lr_schedule: Schedule,
        n_critics: int = 2,
        use_actor: bool = False,
        *,
        layer_norm: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)
        POSITIVE_INT.check("n_critics", n_critics)
        FLAG.check("layer_norm", layer_norm)
        self._build_critics(n_critics, n_extractors=1, layer_norm=layer_norm)
        self.actor = self._uniform_network() if use_actor else None
        self.average = deepcopy(self._acting_network).requires_grad_(False)
        self.register_buffer("temperature", th.ones(()))
        self._build_optimizer(lr_schedule)

    @property
    def _acting_network(self) -> StackedNetwork:
        return self.critic if self.actor is None else self.actor

    def trained_networks(self) -> list[StackedNetwork]:
        return [self.critic] if self.actor is None else [self.actor, self.critic]

    def followers_of(self, network: StackedNetwork) -> list[StackedNetwork]:
        return super().followers_of(network) + ([self.average] if network is self._acting_network else [])

    def q_values(self, obs: Obs) -> th.Tensor:
        """(batch, n_actions) minimum over the critics, from tensors of observations."""
        return self.critic(self._preprocess(obs)).amin(0)

    def logits(self, obs: Obs) -> th.Tensor:
        return self._logits_of(self._acting_network, obs)

    def _predict_logits(self, obs: Obs) -> th.Tensor:
        return self._logits_of(self.average, obs)

    def _logits_of(self, network: StackedNetwork, obs: Obs) -> th.Tensor:
        outputs = network(self._preprocess(obs))
        return outputs.amin(0) / self.temperature if self.actor is None else outputs[0]

    def _rollout_logits_in_numpy(self) -> ArrayFunction:
        network = NumpyNetwork(self._acting_network)
        if self.actor is not None:
            return lambda features: network(features)[0]
        return lambda features: network(features).min(0) / self.temperature.item()

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = {"n_critics": self.critic.n_members, "use_actor": self.actor is not None}
        return super()._get_constructor_parameters() | own | {"layer_norm": self.critic.layer_norm}


MlpPolicy = SoftQPolicy


class CnnPolicy(SoftQPolicy):
    """``SoftQPolicy`` with SB3's ``NatureCNN``, for images."""

    _default_extractor = NatureCNN


class MultiInputPolicy(SoftQPolicy):
    """``SoftQPolicy`` with SB3's ``CombinedExtractor``, for Dict observations."""

    _default_extractor = CombinedExtractor
