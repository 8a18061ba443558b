"""Fit value functions to returns by minibatch regression."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_trust.common.acting import is_stock_policy
from sb3_trust.common.guards import require_finite
from sb3_trust.common.mlp import Layer, feature_encoder, has_hooks, stock_layers
from sb3_trust.common.observations import Obs, index_obs, obs_to_torch
from sb3_trust.trust_region.stacked_fit import StackedFit
from sb3_trust.trust_region.value_units import in_units


@dataclass(frozen=True)
class Critic:
    """One or more value functions that share an optimizer."""

    #: Maps observations to (batch, n_values).
    predict: Callable[[Obs], th.Tensor]
    #: The only parameters that the fit may move.
    parameters: list[nn.Parameter]
    optimizer: th.optim.Optimizer
    #: Each value function's last layer, where it is known and trained; otherwise ``None``.
    heads: Sequence[nn.Linear | None]
    #: Each value function's modules, where they take flattened observations; otherwise ``None``.
    networks: list[list[nn.Module]] | None


def reward_critic(policy: ActorCriticPolicy, actor_parameters: Sequence[nn.Parameter]) -> Critic:
    """The policy's own critic. What it shares with the actor stays put, or the policy would leave the trust region."""
    shared = set(map(id, actor_parameters))
    parameters = [p for p in policy.parameters() if p.requires_grad and id(p) not in shared]
    networks = [[*policy.mlp_extractor.value_net, policy.value_net]] if is_stock_policy(policy) else None
    head = policy.value_net
    predicts_by_head = getattr(policy.predict_values, "__func__", None) is ActorCriticPolicy.predict_values
    is_plain = type(head) is nn.Linear and not has_hooks(head)
    scalable = predicts_by_head and is_plain and set(map(id, head.parameters())) <= set(map(id, parameters))
    return Critic(policy.predict_values, parameters, policy.optimizer, [head if scalable else None], networks)


def fit_critics(
    policy: ActorCriticPolicy,
    critics: Sequence[Critic],
    obs: Obs,
    targets: np.ndarray,
    units: Sequence[float],
    n_epochs: int,
    batch_size: int,
    fast_path: bool,
) -> np.ndarray:
    """Train all value functions on the same minibatches, and return each one's mean squared error along the way.

    :param targets: (n_values, n_samples), in the critics' order
    :param units: each value function's, from ``next_units``
    """
    n_samples = targets.shape[1]
    orders = [th.as_tensor(np.random.permutation(n_samples)) for _ in range(n_epochs)]
    # In their own unit, where the networks predict, larger targets would soon overflow.
    require_finite("value loss", th.as_tensor(targets, dtype=th.float32).square())
    with in_units([head for critic in critics for head in critic.heads], units) as divisors:
        goals = th.as_tensor(targets / divisors[:, None], dtype=th.float32, device=policy.device)
        stack = _stack(critics) if fast_path else None
        if stack is None:
            batches = [rows for order in orders for rows in order.split(batch_size)]
            errors = _fit_with_autograd(critics, obs, goals, batches)
        else:
            features = th.as_tensor(feature_encoder(policy.observation_space, policy.normalize_images)(obs))
            errors = stack.fit(features, goals, orders, batch_size)
    return errors.cpu().numpy() * divisors**2 / max(n_samples * n_epochs, 1)


def _stack(critics: Sequence[Critic]) -> StackedFit | None:
    networks: list[tuple[list[Layer], th.optim.Optimizer]] = []
    for critic in critics:
        if critic.networks is None:
            return None
        for modules in critic.networks:
            layers = stock_layers(modules)
            if layers is None:
                return None
            networks.append((layers, critic.optimizer))
    moved = {id(p) for layers, _ in networks for layer in layers for p in layer.linear.parameters()}
    if moved != {id(p) for critic in critics for p in critic.parameters}:
        return None
    return StackedFit(networks) if StackedFit.can_stack(networks) else None


def _fit_with_autograd(critics: Sequence[Critic], obs: Obs, goals: th.Tensor, batches: list[th.Tensor]) -> th.Tensor:
    parameters = [parameter for critic in critics for parameter in critic.parameters]
    squared_errors = th.zeros(len(goals), device=goals.device)
    for rows in batches if parameters else ():
        observations = obs_to_torch(index_obs(obs, rows.numpy()), goals.device)
        values = th.cat([critic.predict(observations).reshape(len(rows), -1) for critic in critics], dim=1)
        losses = (values.T - goals[:, rows]).square().mean(dim=1)
        require_finite("value loss", losses)
        for critic in critics:
            critic.optimizer.zero_grad(set_to_none=True)
        losses.sum().backward(inputs=parameters)
        for critic in critics:
            critic.optimizer.step()
        squared_errors += losses.detach() * len(rows)
    return squared_errors
