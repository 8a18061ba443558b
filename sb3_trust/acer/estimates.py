"""What the networks make of a batch of runs, for each kind of action. The losses are written in these terms."""

import math
from dataclasses import dataclass

import numpy as np
import torch as th
from gymnasium import spaces
from torch import Tensor

from sb3_trust.acer.buffers import Runs
from sb3_trust.acer.policies import ACERPolicy, actor_outputs, split_features
from sb3_trust.ops.retrace import retrace
from sb3_trust.units.scaling import box_scales

#: Actions drawn from the policy to estimate the mean advantage, as in the paper.
N_DRAWS = 5
#: Added to each probability, so that its logarithm, and the square of its inverse, stay finite in float32.
TINY = 1e-12
#: The weight, in units of the reward, of the squared distance by which a Gaussian's mean lies beyond its bounds.
OVERSHOOT_COEF = 0.05


@dataclass
class Estimate:
    """Tensors with one row a step. Those up to ``q_values`` carry gradients.

    The *alternatives* are the actions over which the bias correction takes its mean: all of them if they are
    discrete, and otherwise some that were drawn from the policy.
    """

    #: What the trust region acts on: the probabilities, or the means followed by the log standard deviations of
    #: actions that are scaled to [-1, 1].
    statistics: Tensor
    #: log π, up to a constant, of the action taken and (n_alternatives, n_rows) of the alternatives
    log_probs: Tensor
    alternative_log_probs: Tensor
    entropies: Tensor
    #: How far each Gaussian mean lies beyond its bounds. It is ``None`` for discrete actions.
    overshoots: Tensor | None
    #: V, and Q of the action taken
    values: Tensor
    q_values: Tensor
    #: The critic's target, Qret.
    returns: Tensor
    #: The return by which the policy judges the action taken: Qret, or Qopc for continuous actions.
    policy_returns: Tensor
    #: ρ = π / μ of the action taken, and of the alternatives
    ratios: Tensor
    alternative_ratios: Tensor
    #: Q − V of each alternative, times its weight in a mean under the policy.
    weighted_advantages: Tensor


def _returns(runs: Runs, q_values: Tensor, values: Tensor, traces: Tensor, gamma: float) -> Tensor:
    """The returns for (n_rows,) traces, or for several kinds of them side by side: (n_rows, n_kinds)."""
    n_steps, n_runs = runs.rewards.shape
    rewards, next_rows, discounts, ends = (
        th.as_tensor(part[..., None], device=values.device)
        for part in (runs.rewards, runs.next_rows, np.float32(gamma) * ~runs.terminals, runs.ends)
    )
    by_step = traces.view(n_steps, n_runs, -1)
    q_values = q_values.detach().view(n_steps, n_runs, 1).expand_as(by_step)
    return retrace(rewards, q_values, values.detach().take(next_rows), by_step, discounts, ends).view_as(traces)


class DiscreteEstimator:
    """The paper's algorithm 2."""

    def __call__(self, policy: ACERPolicy, runs: Runs, gamma: float, decay: float) -> Estimate:
        """:param decay: Retrace's λ"""
        actor_features, critic_features = split_features(policy, runs.observations)
        latent, n_rows = policy.mlp_extractor.forward_critic(critic_features), len(runs.actions)
        logits, values = actor_outputs(policy, actor_features[:n_rows]), policy.value_net(latent).squeeze(1)
        return self.estimate(runs, logits, values, policy.advantage_net(latent[:n_rows]), gamma, decay)

    def estimate(
        self, runs: Runs, logits: Tensor, all_values: Tensor, advantages: Tensor, gamma: float, decay: float
    ) -> Estimate:
        """:param all_values: V of all the runs' observations, where the other tensors cover only the steps"""
        taken, behaviour = (
            th.as_tensor(part, device=logits.device) for part in (runs.actions[:, None], runs.behaviour)
        )
        probs = self._probabilities(runs, logits)
        log_probs, weights = (probs + TINY).log(), probs.detach()
        ratios = (weights + TINY) / (behaviour.softmax(1) + TINY)

        # Centring A under the policy makes V = Σ π Q hold exactly.
        advantages = advantages - (weights * advantages).sum(1, keepdim=True)
        values = all_values[: len(taken)]
        q_values, taken_ratios = values + advantages.gather(1, taken).squeeze(1), ratios.gather(1, taken).squeeze(1)
        returns = _returns(runs, q_values, all_values, decay * taken_ratios.clamp(max=1), gamma)
        return Estimate(
            statistics=probs,
            log_probs=log_probs.gather(1, taken).squeeze(1),
            alternative_log_probs=log_probs.T,
            entropies=-(probs * log_probs).sum(1),
            overshoots=None,
            values=values,
            q_values=q_values,
            returns=returns,
            policy_returns=returns,
            ratios=taken_ratios,
            alternative_ratios=ratios.T,
            weighted_advantages=(weights * advantages.detach()).T,
        )

    def divergence_gradient(self, runs: Runs, average_logits: Tensor, probs: Tensor) -> Tensor:
        """The paper's k: the gradient of KL(average ‖ policy) with respect to the probabilities."""
        return -self._probabilities(runs, average_logits) / (probs + TINY)

    @staticmethod
    def _probabilities(runs: Runs, logits: Tensor) -> Tensor:
        forbidden = runs.behaviour == -np.inf
        if forbidden.any():
            logits = logits.masked_fill(th.as_tensor(forbidden, device=logits.device), -th.inf)
        return logits.softmax(1)


class GaussianEstimator:
    """The paper's algorithm 3, with its stochastic duelling critic. It works on actions that are scaled to [-1, 1]."""

    def __init__(self, space: spaces.Box, device: th.device) -> None:
        center, half = box_scales(space)
        shift, gain = np.concatenate([-center / half, -np.log(half)]), np.concatenate([1 / half, np.ones_like(half)])
        bounds = (np.array([space.low.ravel(), space.high.ravel()]) - center) / half
        #: The shift and the gain that scale the actor's outputs, and the scaled bounds.
        self.scales = [part.astype(np.float32) for part in (shift, gain, bounds)]
        self._shift, self._gain, (self._low, self._high) = (th.tensor(part, device=device) for part in self.scales)
        self.entropy_offset = float(np.log(half * math.sqrt(2 * math.pi * math.e)).sum())

    def __call__(self, policy: ACERPolicy, runs: Runs, gamma: float, decay: float) -> Estimate:
        """:param decay: Retrace's λ"""
        actor_features, critic_features = split_features(policy, runs.observations)
        n_rows, d = runs.actions.shape
        statistics = self._scaled(actor_outputs(policy, actor_features[:n_rows]))
        all_values = policy.value_net(policy.mlp_extractor.forward_critic(critic_features)).squeeze(1)
        taken, behaviour = (th.as_tensor(part, device=statistics.device) for part in (runs.actions, runs.behaviour))

        # The action taken and those drawn from the policy lie along a leading axis, so that one pass scores them all.
        mean, log_std = statistics.chunk(2, dim=1)
        std, center = log_std.exp(), mean.detach()
        actions = center.addcmul(std.detach(), th.randn(1 + N_DRAWS, n_rows, d, device=mean.device))
        actions[0] = self._shift[:d].addcmul(taken, self._gain[:d])
        log_probs = _log_density(actions - mean, std, log_std)
        old_mean, old_log_std = self._scaled(behaviour).chunk(2, dim=1)
        ratios = (log_probs.detach() - _log_density(actions - old_mean, old_log_std.exp(), old_log_std)).exp_()

        # The critic sees actions as the env does, since an action's value cannot change beyond a bound.
        inputs = critic_features[:n_rows].expand(len(actions), -1, -1), actions.clamp(self._low, self._high)
        advantages = policy.advantage_net(th.cat(inputs, dim=2).flatten(0, 1)).view(-1, n_rows)
        advantages = advantages - advantages[1:].mean(0)
        values = all_values[:n_rows]
        q_values, taken_ratios = values + advantages[0], ratios[0]
        # Qret has the traces λ min(1, ρ^(1/d)), and Qopc has λ.
        traces = decay * taken_ratios.clamp(max=1).unsqueeze(1) ** ratios.new_tensor([1 / d, 0])
        returns, uncut_returns = _returns(runs, q_values, all_values, traces, gamma).unbind(1)
        return Estimate(
            statistics=statistics,
            log_probs=log_probs[0],
            alternative_log_probs=log_probs[1:],
            entropies=log_std.sum(1) + self.entropy_offset,
            overshoots=mean - center.clamp(self._low, self._high),
            values=values,
            q_values=q_values,
            returns=returns,
            policy_returns=uncut_returns,
            ratios=taken_ratios,
            alternative_ratios=ratios[1:],
            # Each draw is part of the mean that it is compared with. As in a sample variance, n − 1 removes that bias.
            weighted_advantages=advantages.detach()[1:] / (N_DRAWS - 1),
        )

    def divergence_gradient(self, runs: Runs, average_outputs: Tensor, statistics: Tensor) -> Tensor:
        """The paper's k: the gradient of KL(average ‖ policy) with respect to the statistics."""
        gap, log_ratio = (statistics - self._scaled(average_outputs)).chunk(2, dim=1)
        at_mean = gap * (-2 * statistics[:, gap.shape[1] :]).exp_()
        return th.cat([at_mean, -(-2 * log_ratio).expm1_().addcmul_(gap, at_mean)], dim=1)

    def _scaled(self, outputs: Tensor) -> Tensor:
        return self._shift.addcmul(outputs, self._gain)


def _log_density(deviations: Tensor, std: Tensor, log_std: Tensor) -> Tensor:
    """A Gaussian's log density, without its constant term."""
    z = deviations / std
    return -log_std.addcmul(z, z, value=0.5).sum(-1)
