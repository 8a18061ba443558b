"""Fit value functions to returns by minibatch regression."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel
from torch import nn

from sb3_trust._guards import require_finite
from sb3_trust.core.on_policy import predict_in_chunks
from sb3_trust.fast import feature_encoder, is_stock, stock_layers, unchanged
from sb3_trust.fast.least_squares import Network, StackedFit
from sb3_trust.ops.coordinates import Frame
from sb3_trust.ops.observations import Obs, index_obs, obs_to_torch
from sb3_trust.units.descent import Descent
from sb3_trust.units.values import next_sizes

#: Maps (n_values, batch) predictions and returns, each in its own unit, to (n_values,) losses.
ValueLoss = Callable[[th.Tensor, th.Tensor], th.Tensor]

#: How much of a unit each update replaces.
_UNIT_RATE = 0.3
#: A typical return in the network's unit: well above the jitter that Adam leaves in an output, yet within easy reach.
_TYPICAL = 4.0


def next_units(units: Sequence[float], returns: np.ndarray) -> list[float]:
    """Move the units towards the size of these (n_values, n_samples) returns. A unit is 0 until a return is not.

    The networks themselves stay in the return's own unit, so a policy's ``predict_values`` means what it does in SB3.
    """
    return next_sizes(units, returns / _TYPICAL, np.where(np.array(units) > 0, _UNIT_RATE, 1.0))


def squared_error(values: th.Tensor, returns: th.Tensor) -> th.Tensor:
    return (values - returns).square().mean(dim=1)


@dataclass(frozen=True)
class Critic:
    """One or more value functions that share an optimizer."""

    #: Maps observations to (batch, n_values).
    predict: Callable[[Any], th.Tensor]
    #: The only parameters that the fit may move.
    parameters: list[nn.Parameter]
    optimizer: th.optim.Optimizer
    #: Each value function's last layer, where it is known and trained; otherwise ``None``.
    heads: Sequence[nn.Linear | None]
    #: Each value function's modules, where they take flattened observations; otherwise ``None``.
    networks: list[list[nn.Module]] | None
    #: A first part that the fit does not move, and so runs only once. ``predict`` then takes its output.
    encode: Callable[[Obs], th.Tensor] | None = None


def reward_critic(policy: ActorCriticPolicy, actor_parameters: Sequence[nn.Parameter]) -> Critic:
    """The policy's own critic. What it shares with the actor stays put, or the policy would leave the trust region."""
    shared = set(map(id, actor_parameters))
    parameters = [p for p in policy.parameters() if p.requires_grad and id(p) not in shared]
    networks = [[*policy.mlp_extractor.value_net, policy.value_net]] if is_stock(policy) else None
    head = policy.value_net
    predicts_by_head = unchanged(ActorCriticPolicy, "predict_values")(policy)
    is_plain = type(head) is nn.Linear and head.bias is not None and not head._forward_hooks
    scalable = predicts_by_head and is_plain and set(map(id, head.parameters())) <= set(map(id, parameters))
    critic = Critic(policy.predict_values, parameters, policy.optimizer, [head if scalable else None], networks)
    extractor = set(map(id, policy.vf_features_extractor.parameters()))
    if not (predicts_by_head and extractor and extractor <= shared):
        return critic
    return replace(
        critic,
        encode=lambda obs: BaseModel.extract_features(policy, obs, policy.vf_features_extractor),
        predict=lambda features: head(policy.mlp_extractor.forward_critic(features)),
    )


def fit_critics(
    policy: ActorCriticPolicy,
    critics: Sequence[Critic],
    obs: Obs,
    targets: np.ndarray,
    units: Sequence[float],
    n_epochs: int,
    batch_size: int,
    fast_path: bool,
    frames: Sequence[Frame] = (),
    loss: ValueLoss = squared_error,
) -> np.ndarray:
    """Train all value functions on the same minibatches, and return each one's mean loss along the way.

    :param targets: (n_values, n_samples), in the critics' order
    :param units: each value function's, from ``next_units``
    :param frames: those of ``auto_scale``, for the layers that read observations
    """
    n_samples = targets.shape[1]
    orders = [th.as_tensor(np.random.permutation(n_samples)) for _ in range(n_epochs)]
    goals = th.as_tensor(targets.astype(np.float32), device=policy.device)
    # In their own unit, where the networks predict, larger targets would soon overflow.
    require_finite("value loss", goals.square())
    heads = [head for critic in critics for head in critic.heads]
    units = [unit if head is not None and unit > 1e-20 else 1.0 for head, unit in zip(heads, units, strict=True)]
    frames = _with_units(frames, heads, units)
    stack = _stack(critics, frames) if fast_path and loss is squared_error else None
    if stack is None:
        descents = [Descent(each.optimizer, frames, fast_path, only=each.parameters) for each in critics]
        batches = [rows for order in orders for rows in order.split(batch_size)]
        totals = _fit_with_autograd(critics, descents, loss, obs, goals, units, batches)
    else:
        features = th.as_tensor(feature_encoder(policy.observation_space, policy.normalize_images)(obs))
        totals = stack.fit(features, goals, orders, batch_size)
        require_finite("value loss", totals)
    return totals.cpu().numpy() * np.square(units) / max(n_samples * n_epochs, 1)


def _with_units(frames: Sequence[Frame], heads: Sequence[nn.Linear | None], units: Sequence[float]) -> list[Frame]:
    merged = {id(frame.weight): frame for frame in frames}
    for head, unit in zip(heads, units, strict=True):
        if head is not None:
            frame = merged.get(id(head.weight)) or Frame(head.weight, head.bias, 1.0, None, None)
            merged[id(head.weight)] = frame._replace(gain=frame.gain * (unit / (frame.unit or 1.0)), unit=unit)
    return list(merged.values())


def _stack(critics: Sequence[Critic], frames: Sequence[Frame]) -> StackedFit | None:
    networks: list[Network] = []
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
    return StackedFit(networks, frames) if StackedFit.can_stack(networks) else None


def _fit_with_autograd(
    critics: Sequence[Critic],
    descents: Sequence[Descent],
    loss: ValueLoss,
    obs: Obs,
    goals: th.Tensor,
    units: Sequence[float],
    batches: list[th.Tensor],
) -> th.Tensor:
    totals, divisors = th.zeros_like(goals[:, 0]), goals.new_tensor(units)[:, None]
    inputs = [obs if each.encode is None else predict_in_chunks(each.encode, obs, goals.device) for each in critics]
    for rows in batches:
        parts = [obs_to_torch(index_obs(each, rows.numpy()), goals.device) for each in inputs]
        values = th.cat([c.predict(part).reshape(len(rows), -1) for c, part in zip(critics, parts, strict=True)], dim=1)
        losses = loss(values.T / divisors, goals[:, rows] / divisors)
        require_finite("value loss", losses)
        for descent in descents:
            descent.backward(losses.sum(), retain_graph=descent is not descents[-1])
        for descent in descents:
            descent.step("value loss")
        totals += losses.detach() * len(rows)
    return totals
