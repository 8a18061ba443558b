"""The actors and the critics of SAC. The functions here take SB3's own networks as well."""

from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from stable_baselines3.common.policies import BaseModel, BasePolicy
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, create_mlp
from stable_baselines3.sac.policies import Actor
from torch import nn

from sb3_trust.fast import StackedMlp
from sb3_trust.ops.observations import Obs
from sb3_trust.ops.squashed_gaussian import squashed_sample
from sb3_trust.units.scaling import Scaled, is_free

#: The logit of a forbidden action. Unlike −inf, it gives a finite product with a probability of 0.
_FORBIDDEN = -1e9


class GaussianActor(Actor):
    """SB3's actor, with the same weights. It samples without building a distribution, which takes most of the time."""

    def action_log_prob(self, obs: Obs) -> tuple[th.Tensor, th.Tensor]:
        if type(self.action_dist) is not SquashedDiagGaussianDistribution:
            return super().action_log_prob(obs)
        mean, log_std, _ = self.get_action_dist_params(obs)
        return squashed_sample(mean, log_std, th.randn_like(mean))


class CategoricalActor(BasePolicy):
    """The actor for Discrete actions."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        net_arch: list[int],
        features_extractor: BaseFeaturesExtractor,
        features_dim: int,
        activation_fn: type[nn.Module] = nn.ReLU,
        normalize_images: bool = True,
    ) -> None:
        super().__init__(
            observation_space, action_space, features_extractor=features_extractor, normalize_images=normalize_images
        )
        self.latent_pi = nn.Sequential(*create_mlp(features_dim, -1, net_arch, activation_fn))
        self.action_net = nn.Linear([features_dim, *net_arch][-1], int(action_space.n))

    def logits(self, obs: Obs, masks: th.Tensor | None = None) -> th.Tensor:
        logits = self.action_net(self.latent_pi(self.extract_features(obs, self.features_extractor)))
        return logits if masks is None else logits.masked_fill(~masks, _FORBIDDEN)

    def forward(self, obs: Obs, deterministic: bool = False, masks: th.Tensor | None = None) -> th.Tensor:
        logits = self.logits(obs, masks)
        return logits.argmax(dim=1) if deterministic else th.multinomial(logits.softmax(dim=1), 1)[:, 0]

    def _predict(self, observation: Obs, deterministic: bool = False) -> th.Tensor:
        return self(observation, deterministic)


class StackedCritic(BaseModel):
    """The reward critics, followed by one critic for each cost, as one stack on one features extractor."""

    features_extractor: BaseFeaturesExtractor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        net_arch: list[int],
        features_extractor: BaseFeaturesExtractor,
        features_dim: int,
        activation_fn: type[nn.Module] = nn.ReLU,
        normalize_images: bool = True,
        n_critics: int = 2,
        share_features_extractor: bool = False,
        n_costs: int = 0,
        layer_norm: bool = True,
    ) -> None:
        super().__init__(
            observation_space, action_space, features_extractor=features_extractor, normalize_images=normalize_images
        )
        self.n_critics, self.share_features_extractor = n_critics, share_features_extractor
        if isinstance(action_space, spaces.Discrete):
            sizes = [features_dim, *net_arch, int(action_space.n)]
        else:
            sizes = [features_dim + get_action_dim(action_space), *net_arch, 1]
        self.stack = StackedMlp(n_critics + n_costs, sizes, activation_fn, layer_norm)

    def _features(self, obs: Obs) -> th.Tensor:
        features = self.extract_features(obs, self.features_extractor)
        # As in SB3, only the actor's loss trains a shared extractor.
        return features.detach() if self.share_features_extractor else features

    def table(self, obs: Obs) -> th.Tensor:
        """The (n_members, batch, n_actions) values of all Discrete actions."""
        return self.stack(self._features(obs))

    def values(self, obs: Obs, actions: th.Tensor) -> th.Tensor:
        """The (n_members, batch) values of these actions."""
        if isinstance(self.action_space, spaces.Discrete):
            table = self.table(obs)
            return table.gather(2, actions.long().view(1, -1, 1).expand(len(table), -1, -1)).squeeze(2)
        return self.stack(th.cat([self._features(obs), actions], dim=1)).squeeze(2)

    def forward(self, obs: Obs, actions: th.Tensor) -> tuple[th.Tensor, ...]:
        """Each reward critic's (batch, 1) values, as SB3's critic gives them."""
        return self.values(obs, actions)[: self.n_critics, :, None].unbind()


class Choice(NamedTuple):
    """What an actor does in a batch of states. Gradients flow through both fields."""

    #: Sampled Box actions in [−1, 1], or the probabilities of all Discrete actions
    actions: th.Tensor
    #: (batch,): the log-probability of the sample, or its expectation over the Discrete actions
    log_prob: th.Tensor


def choose(actor: Any, obs: Obs, masks: th.Tensor | None = None) -> Choice:
    if not isinstance(actor, CategoricalActor):
        return Choice(*actor.action_log_prob(obs))
    log_probs = actor.logits(obs, masks).log_softmax(dim=1)
    probs = log_probs.exp()
    return Choice(probs, (probs * log_probs).sum(dim=1))


def action_values(critic: Any, obs: Obs, actions: th.Tensor) -> th.Tensor:
    """Each critic's (n_members, batch) values of actions as a replay buffer holds them."""
    return critic.values(obs, actions) if isinstance(critic, StackedCritic) else th.cat(critic(obs, actions), dim=1).T


def choice_values(critic: Any, obs: Obs, actions: th.Tensor) -> th.Tensor:
    """The same for the ``actions`` of a ``Choice``."""
    if isinstance(critic.action_space, spaces.Discrete):
        return (critic.table(obs) * actions).sum(dim=2)
    return action_values(critic, obs, actions)


def _linears(module: nn.Module) -> list[nn.Linear]:
    """This runs for each update, and torch's own walk through the modules is slow."""
    if isinstance(module, nn.Linear):
        return [module]
    return [layer for child in module._modules.values() if child is not None for layer in _linears(child)]


@th.no_grad()
def fix_output(head: Any, value: np.ndarray) -> None:
    """Make an actor's head give this value in every state. Under gSDE, ``log_std`` is a parameter and no layer."""
    if isinstance(head, nn.Module):
        layer = _linears(head)[-1]
        layer.weight.zero_()
        head = layer.bias
    head.copy_(th.as_tensor(value))


def actor_layers(actor: Any) -> list[Scaled]:
    """The actor's layers that read observations, for ``auto_scale``. Its actions have no units."""
    heads = [getattr(actor, name, None) for name in ("mu", "log_std", "action_net")]
    body = _linears(actor.latent_pi) if hasattr(actor, "latent_pi") else []
    first = body[:1] or [layer for head in heads if isinstance(head, nn.Module) for layer in _linears(head)]
    return [Scaled(layer.weight, layer.bias, actor.features_extractor) for layer in first]


def critic_layers(critic: Any, target: Any, units: th.Tensor) -> list[Scaled]:
    """The critics' first and last layers, for ``auto_scale``.

    :param units: (n_members,) the size of each critic's values
    """
    layers = []
    for chain, follower, unit in zip(_chains(critic), _chains(target), _chain_units(critic, units), strict=False):
        is_linear = len(chain) == 1
        layers.append(Scaled(*chain[0], critic.features_extractor, unit if is_linear else None, None, follower[:1]))
        if not is_linear:
            layers.append(Scaled(*chain[-1], unit=unit, followers=follower[-1:]))
    return layers


@th.no_grad()
def start_values_at(level: float, critic: Any, target: Any) -> bool:
    """Make reward critics that still give 0 everywhere give ``level``, and return whether they were such."""
    outputs = [chain[-1] for each in (critic, target) for chain in _chains(each)]
    if not outputs or any(tensor.any() for layer in outputs for tensor in layer) or not is_free(outputs[0][1]):
        return False
    for _, bias in outputs:
        bias[: critic.n_critics] = level
    return True


def _chains(critic: Any) -> list[list[tuple[Any, Any]]]:
    if isinstance(critic, StackedCritic):
        return [critic.stack.layers]
    networks = getattr(critic, "q_networks", [])
    return [[(layer.weight, layer.bias) for layer in _linears(network)] for network in networks]


def _chain_units(critic: Any, units: th.Tensor) -> list[th.Tensor]:
    return [units.view(-1, 1, 1)] if isinstance(critic, StackedCritic) else list(units.view(-1, 1))
