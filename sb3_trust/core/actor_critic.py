"""What the algorithms need of SB3's ``ActorCriticPolicy``: its units, and its distributions under action masks."""

import copy
import inspect
import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import distributions as sb3
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import nn

from sb3_trust.core.masks import as_masks, choice_sizes
from sb3_trust.fast import unchanged
from sb3_trust.ops.observations import Obs, count_obs
from sb3_trust.units.scaling import Scaled, box_scales

#: The logit of a forbidden action. Its probability is exactly 0, and yet its products with 0 stay finite.
_FORBIDDEN = -1e30


@th.no_grad()
def start_without_units(policy: ActorCriticPolicy, policy_kwargs: dict[str, Any], noise: float = 1.0) -> None:
    """Start a new policy at the centre of its Box, with noise in proportion to the Box, and its values at 0.

    :param noise: the standard deviation, in half-widths of the Box
    """
    if _is_linear(policy.value_net):
        policy.value_net.weight.zero_()
        policy.value_net.bias.zero_()
    if not _has_raw_actions(policy):
        return
    head: Any = policy.action_net
    center, half = (th.as_tensor(part.astype(np.float32)).to(head.bias) for part in box_scales(policy.action_space))  # type: ignore[arg-type]
    head.weight *= half[:, None]
    head.bias.mul_(half).add_(center)
    if "log_std_init" not in policy_kwargs:
        # gSDE can share one column of standard deviations between all actions.
        policy.log_std.add_(half.log() if policy.log_std.shape[-1] == len(half) else half.log().mean())
        policy.log_std.add_(math.log(noise))
        if policy.use_sde:
            policy.reset_noise()


def actor_critic_layers(policy: ActorCriticPolicy, auto_scale: bool, value_unit: float | None = None) -> list[Scaled]:
    """The first and last layers of the actor and then of the critic, as far as they can be told.

    :param value_unit: the typical size of a value
    """
    head: Any = policy.action_net
    half = box_scales(policy.action_space)[1] if auto_scale and _has_raw_actions(policy) else np.ones(1)  # type: ignore[arg-type]
    action_unit = None if (half == 1).all() else th.as_tensor(half.astype(np.float32)).to(head.bias)
    body: Any = policy.mlp_extractor
    if type(body) is not MlpExtractor or not unchanged(ActorCriticPolicy, "extract_features")(policy):
        actor = critic = None
    else:
        actor, critic = body.policy_net, body.value_net
    if not unchanged(ActorCriticPolicy, "predict_values")(policy):
        value_unit = None
    return [
        *chain_layers(policy.pi_features_extractor, actor, head, action_unit),
        *chain_layers(policy.vf_features_extractor, critic, policy.value_net, value_unit),
    ]


def chain_layers(extractor: nn.Module, body: Any, head: Any, unit: th.Tensor | float | None) -> list[Scaled]:
    """The ends of the network ``head(body(extractor(obs)))``. ``body`` is a list or ``Sequential``, if it is known."""
    hidden = list(body) if type(body) in (nn.Sequential, list) else [None]
    first = [Scaled(each.weight, each.bias, extractor) for each in hidden[:1] if _is_linear(each)]  # type: ignore[union-attr]
    return first + ([Scaled(head.weight, head.bias, None if hidden else extractor, unit)] if _is_linear(head) else [])


def _is_linear(module: Any) -> bool:
    return type(module) is nn.Linear and all(module._parameters.get(name) is not None for name in ("weight", "bias"))


def _has_raw_actions(policy: ActorCriticPolicy) -> bool:
    gaussian = isinstance(policy.action_space, spaces.Box) and hasattr(policy, "log_std")
    return gaussian and not policy.squash_output and _is_linear(policy.action_net)


def masked(distribution: sb3.Distribution, masks: th.Tensor | None) -> sb3.Distribution:
    """A categorical distribution without the actions that are false in the (batch, n_logits) masks."""
    if masks is None:
        return distribution
    parts: Any = distribution.distribution
    logits = th.cat([part.logits for part in parts], dim=1) if isinstance(parts, list) else parts.logits
    return distribution.proba_distribution(logits.masked_fill(~masks, _FORBIDDEN))


def evaluate_actions(
    policy: ActorCriticPolicy, obs: Obs, actions: th.Tensor, masks: th.Tensor | None
) -> tuple[th.Tensor, th.Tensor, th.Tensor | None]:
    """The values, log-probabilities and entropies of the policy's method of this name, under masks."""
    if masks is None:
        return policy.evaluate_actions(obs, actions)
    distribution = masked(policy.get_distribution(obs), masks)
    return policy.predict_values(obs), distribution.log_prob(actions), distribution.entropy()


def predict_within(
    policy: ActorCriticPolicy, observation: Obs, state: Any, episode_start: Any, deterministic: bool, action_masks: Any
) -> tuple[np.ndarray, Any]:
    """The policy's ``predict``, among the actions that the masks allow."""
    policy.set_training_mode(False)
    obs, is_batch = policy.obs_to_tensor(observation)
    masks = as_masks(action_masks, count_obs(obs), policy.action_space)
    with th.no_grad():
        distribution = masked(policy.get_distribution(obs), th.as_tensor(masks, device=policy.device))
        actions = distribution.get_actions(deterministic).cpu().numpy()
    if not unchanged(ActorCriticPolicy, "predict")(policy):
        # A user's own method keeps its say wherever it chooses an allowed action.
        takes_masks = "action_masks" in inspect.signature(policy.predict).parameters
        extra = {"action_masks": action_masks} if takes_masks else {}
        own, state = policy.predict(observation, state, episode_start, deterministic, **extra)
        own, starts = np.reshape(own, (len(masks), -1)), np.cumsum([0, *choice_sizes(policy.action_space)[:-1]])
        is_allowed = np.take_along_axis(masks, own + starts, axis=1).all(axis=1)
        actions[is_allowed] = own.reshape(actions.shape)[is_allowed]
    return (actions if is_batch else actions.squeeze(axis=0)), state


def without_graph(value: Any) -> Any:
    """A copy of a distribution without its graph. SB3 hands out one such object, which the next call overwrites."""
    if isinstance(value, th.Tensor):
        return value.detach().clone()
    if isinstance(value, list):
        return [without_graph(item) for item in value]
    if isinstance(value, sb3.Distribution | th.distributions.Distribution):
        value = copy.copy(value)
        vars(value).update({name: without_graph(part) for name, part in vars(value).items()})
    return value
