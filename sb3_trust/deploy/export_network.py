"""The part of an exported file that does what ``predict`` does."""

from collections.abc import Sequence
from typing import Any

import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable import distributions as maskable
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common import distributions as sb3
from stable_baselines3.common.policies import BasePolicy
from torch import nn

from sb3_trust.core.masks import choice_sizes
from sb3_trust.deploy.model_policy import ModelPolicy
from sb3_trust.ops.observations import Obs

_GAUSSIANS = (sb3.DiagGaussianDistribution, sb3.SquashedDiagGaussianDistribution, sb3.StateDependentNoiseDistribution)
_CATEGORICALS = (
    *(sb3.CategoricalDistribution, sb3.MultiCategoricalDistribution),
    *(maskable.MaskableCategoricalDistribution, maskable.MaskableMultiCategoricalDistribution),
)


class Network(nn.Module):
    """Returns the action, the parameters of its distribution if it samples, and a recurrent policy's next state."""

    def __init__(self, policy: ModelPolicy) -> None:
        super().__init__()
        self.policy: Any = policy.network
        self.deterministic = policy.deterministic
        actor = policy.source if hasattr(policy.source, "_predict_logits") else policy.network
        is_box = isinstance(policy.action_space, spaces.Box)
        # Our policies for Discrete actions that are not SB3's actor-critics give their logits themselves.
        self._own_logits = None if is_box else getattr(actor, "_predict_logits", getattr(actor, "logits", None))
        self._parameter_names = ["mean", "std"] if is_box else ["probabilities"]
        lstm = self.policy.lstm_actor if isinstance(self.policy, RecurrentActorCriticPolicy) else None
        #: The hidden state of each layer, and then the cell state of each.
        self.state_size = 0 if lstm is None else 2 * lstm.num_layers * lstm.hidden_size

    @property
    def output_names(self) -> list[str]:
        return ["action", *([] if self.deterministic else self._parameter_names)]

    def forward(self, obs: Obs, masks: th.Tensor | None, state: th.Tensor | None) -> tuple[Any, ...]:
        space, distribution = self.policy.action_space, None
        if state is not None:
            distribution, state = self._recur(obs, state)
        parameters: Sequence[th.Tensor] = ()
        if self.deterministic and masks is None and self._own_logits is None:
            action = self.policy._predict(obs, deterministic=True) if distribution is None else distribution.mode()
        elif isinstance(space, spaces.Box):
            gaussian = self._known(distribution or self._distribution(obs), _GAUSSIANS).distribution
            sample = gaussian.loc + gaussian.scale * th.randn_like(gaussian.loc)
            action = sample.tanh() if self.policy.squash_output else sample
            parameters = [part.reshape(-1, *space.shape) for part in (gaussian.loc, gaussian.scale)]
        elif isinstance(space, spaces.MultiBinary):
            chances = self._known(distribution or self._distribution(obs), (sb3.BernoulliDistribution,))
            parameters = [chances.distribution.probs]
            action = (th.rand_like(parameters[0]) < parameters[0]).float()
        else:
            action, *parameters = self._choose(self._logits(obs, distribution), masks)
        action = action.reshape(-1, *space.shape)
        return self._into_box(action) if isinstance(space, spaces.Box) else action, *parameters, state

    def _recur(self, obs: Obs, state: th.Tensor) -> tuple[Any, th.Tensor]:
        """One step of the actor's LSTM. sb3-contrib's own step branches on a tensor, which no export can follow."""
        policy, lstm = self.policy, self.policy.lstm_actor
        latent = BasePolicy.extract_features(policy, obs, policy.pi_features_extractor)
        parts = list(state.split(lstm.hidden_size, dim=1))
        for layer, weights in enumerate(lstm.all_weights):
            cell = lstm.num_layers + layer
            parts[layer], parts[cell] = th.lstm_cell(latent, (parts[layer], parts[cell]), *weights)
            latent = parts[layer]
        return policy._get_action_dist_from_latent(policy.mlp_extractor.forward_actor(latent)), th.cat(parts, dim=1)

    def _distribution(self, obs: Obs) -> Any:
        policy = self.policy
        if hasattr(policy, "get_distribution"):
            return policy.get_distribution(obs)
        if hasattr(getattr(policy, "actor", None), "get_action_dist_params"):
            mean, log_std, options = policy.actor.get_action_dist_params(obs)
            return policy.actor.action_dist.proba_distribution(mean, log_std, **options)
        return None

    def _known(self, distribution: Any, kinds: tuple[type, ...]) -> Any:
        if type(distribution) not in kinds:
            raise ValueError(
                f"{type(self.policy).__name__} does not act by one of SB3's action distributions, "
                "so it can be exported only with deterministic=True and without masks"
            )
        return distribution

    def _logits(self, obs: Obs, distribution: Any) -> th.Tensor:
        if self._own_logits is not None:
            return self._own_logits(obs)
        distribution = self._known(distribution or self._distribution(obs), _CATEGORICALS)
        parts = getattr(distribution, "distributions", None) or distribution.distribution
        return th.cat([part.logits for part in parts], dim=1) if isinstance(parts, list) else parts.logits

    def _choose(self, logits: th.Tensor, masks: th.Tensor | None) -> tuple[th.Tensor, ...]:
        if masks is not None:
            logits = logits.masked_fill(~masks, -th.inf)
        sizes = choice_sizes(self.policy.action_space)
        scores = logits
        if not self.deterministic:
            # The Gumbel-max trick. The clamp keeps the noise finite, so that it cannot undo a mask.
            scores = logits - (-th.rand_like(logits).clamp(1e-20, 1 - 1e-7).log()).log()
        action = th.stack([part.argmax(dim=1) for part in scores.split(sizes, dim=1)], dim=1)
        if self.deterministic:
            return (action,)
        return action, th.cat([part.softmax(dim=1) for part in logits.split(sizes, dim=1)], dim=1)

    def _into_box(self, action: th.Tensor) -> th.Tensor:
        low, high = action.new_tensor(self.policy.action_space.low), action.new_tensor(self.policy.action_space.high)
        if self.policy.squash_output:
            action = low + 0.5 * (action + 1) * (high - low)
        return th.minimum(th.maximum(action, low), high)
