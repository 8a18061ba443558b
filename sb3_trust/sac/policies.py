"""The policies of SAC and SACLagrangian."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.sac import policies as sb3
from torch import nn

from sb3_trust.core.hyperparameters import FLAG, POSITIVE_INT
from sb3_trust.core.masks import as_masks
from sb3_trust.ops.observations import Obs, count_obs
from sb3_trust.sac.networks import CategoricalActor, GaussianActor, StackedCritic

__all__ = ["CnnPolicy", "MlpPolicy", "MultiInputPolicy", "SACPolicy"]


class SACPolicy(sb3.SACPolicy):
    """SB3's policy for SAC, with small networks and stacked critics. For Box actions, its actor has SB3's weights.

    :param observation_space: Observation space
    :param action_space: Action space
    :param lr_schedule: Learning rate schedule
    :param net_arch: The hidden layers' widths, or ``dict(pi=..., qf=...)``. By default two layers of 64.
    :param layer_norm: Whether the critics normalise each hidden layer, which keeps their values of unseen actions sane
    :param n_costs: The number of cost critics. The algorithm sets it.
    :param kwargs: The other arguments of SB3's ``SACPolicy``
    """

    _default_extractor: type[BaseFeaturesExtractor] = FlattenExtractor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: Any,
        lr_schedule: Schedule,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        *,
        layer_norm: bool = True,
        n_costs: int = 0,
        **kwargs: Any,
    ) -> None:
        FLAG.check("layer_norm", layer_norm)
        POSITIVE_INT.check("n_critics", kwargs.get("n_critics", 2))
        self.layer_norm, self.n_costs = layer_norm, n_costs
        kwargs.setdefault("features_extractor_class", self._default_extractor)
        super().__init__(
            observation_space, action_space, lr_schedule, [64, 64] if net_arch is None else net_arch, **kwargs
        )
        self._squash_output = isinstance(action_space, spaces.Box)

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> Any:
        if isinstance(self.action_space, spaces.Box):
            return GaussianActor(**self._update_features_extractor(self.actor_kwargs, features_extractor))
        if self.actor_kwargs["use_sde"]:
            raise ValueError("use_sde needs Box actions")
        return CategoricalActor(**self._update_features_extractor(self.net_args, features_extractor))

    def make_critic(self, features_extractor: BaseFeaturesExtractor | None = None) -> Any:
        arguments = self._update_features_extractor(self.critic_kwargs, features_extractor)
        return StackedCritic(**arguments, n_costs=self.n_costs, layer_norm=self.layer_norm)

    def set_training_mode(self, mode: bool) -> None:
        """As in SB3. It is called twice for each update, and torch's own walk through the modules is slow."""
        parts: list[nn.Module] = [self.actor, self.critic]
        for part in parts:
            if type(part).train is nn.Module.train:
                vars(part)["training"] = mode
                parts.extend(child for child in part._modules.values() if child is not None)
            else:
                part.train(mode)
        self.training = mode

    def logits(self, obs: Obs) -> th.Tensor:
        """The (batch, n_actions) logits of Discrete actions, from tensors of observations."""
        return self.actor.logits(obs)  # type: ignore[operator]

    def predict(
        self,
        observation: Obs,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """SB3's ``predict``. It never returns an action that is false in ``action_masks``."""
        if action_masks is None:
            return super().predict(observation, state, episode_start, deterministic)
        self.set_training_mode(False)
        obs, is_batch = self.obs_to_tensor(observation)
        masks = th.tensor(as_masks(action_masks, count_obs(obs), self.action_space), device=self.device)
        with th.no_grad():
            actions = self.actor(obs, deterministic, masks).cpu().numpy()
        return (actions if is_batch else actions.squeeze(axis=0)), state

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = ("layer_norm", "n_costs", "share_features_extractor", "normalize_images")
        return super()._get_constructor_parameters() | {name: getattr(self, name) for name in names}


MlpPolicy = SACPolicy


class CnnPolicy(SACPolicy):
    """``SACPolicy`` with SB3's ``NatureCNN``, for images."""

    _default_extractor = NatureCNN


class MultiInputPolicy(SACPolicy):
    """``SACPolicy`` with SB3's ``CombinedExtractor``, for Dict observations."""

    _default_extractor = CombinedExtractor
