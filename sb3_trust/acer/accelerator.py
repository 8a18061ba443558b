"""The gradient of ``ACERTrust``'s own two losses, derived by hand for stock networks.

With ACER's small batches autograd takes most of the training time. The losses in ``acer.py`` are the definition, and
the tests hold this file to them. It is not used once a subclass overrides either.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch as th

from sb3_trust._guards import require_finite
from sb3_trust.acer.buffers import Runs
from sb3_trust.acer.estimates import N_DRAWS, OVERSHOOT_COEF, TINY, GaussianEstimator
from sb3_trust.acer.networks import Networks
from sb3_trust.ops.halfspace import project_onto_halfspace
from sb3_trust.ops.retrace import retrace


class Settings(Protocol):
    """The hyperparameters that the gradient depends on."""

    gamma: float
    retrace_lambda: float
    q_coef: float
    correction_term: float
    trust_region: Any
    delta: float


class Accelerator(NamedTuple):
    settings: Settings
    networks: Networks
    average: Networks
    estimator: object
    #: Of rewards and of values
    units: tuple[float, float]
    entropy_coef: Callable[[np.ndarray], float]

    def backward(self, runs: Runs) -> tuple[np.ndarray, float]:
        """Set the weights' ``grad``. Returns the figures to log, and the share on which the trust region acted."""
        features = self.networks.encode(runs.observations)
        steps, latent = features[: len(runs.actions)], self.networks.critic_body(features)
        outputs = self.networks.actor_outputs(steps), self.average.actor_outputs(steps)
        values = self.networks.value_head(latent)[:, 0]
        with np.errstate(all="ignore"):  # ratios may overflow before they are capped, and the results are checked
            if self.networks.log_std is None:
                return self._discrete(runs, *outputs, values, latent)
            return self._gaussian(runs, *outputs, values, steps)

    def _discrete(
        self, runs: Runs, logits: np.ndarray, average: np.ndarray, values: np.ndarray, latent: np.ndarray
    ) -> tuple[np.ndarray, float]:
        nets, n_rows = self.networks, len(logits)
        taken, stacked = (np.arange(n_rows), runs.actions), np.array([logits, average, runs.behaviour])
        stacked[:, runs.behaviour == -np.inf] = -np.inf
        stacked = np.exp(stacked - stacked.max(2, keepdims=True))
        probs, average, behaviour = stacked / stacked.sum(2, keepdims=True)
        floored = probs + TINY
        log_probs, ratios = np.log(floored), floored / (behaviour + TINY)
        advantages = nets.advantage(latent[:n_rows])
        advantages = advantages - (probs * advantages).sum(1, keepdims=True)
        q_values = values[:n_rows] + advantages[taken]
        returns = self._returns(runs, q_values, values, np.minimum(1, ratios[taken]))
        errors, ent_coef = self._critic_gradient(q_values, returns)

        g = self._correction(ratios) * advantages * probs - ent_coef * (probs + floored * log_probs)
        g[taken] += self._truncated(ratios[taken], returns - q_values, advantages[taken])
        gradient, share = self._projected(g / floored, -average / floored)
        gradient *= probs
        nets.actor.backward(gradient - probs * gradient.sum(1, keepdims=True))
        at_advantages = -errors[:, None] * probs
        at_advantages[taken] += errors
        at_latent = nets.value_head.backward(errors[:, None], to_input=True)
        nets.critic_body.backward(at_latent + nets.advantage.backward(at_advantages, to_input=True))
        return np.array([returns, q_values, ratios[taken], -(probs * log_probs).sum(1)]), share

    def _gaussian(
        self, runs: Runs, outputs: np.ndarray, average: np.ndarray, values: np.ndarray, features: np.ndarray
    ) -> tuple[np.ndarray, float]:
        nets, estimator, (n_rows, d) = self.networks, self.estimator, runs.actions.shape
        assert isinstance(estimator, GaussianEstimator) and nets.log_std is not None
        shift, gain, bounds = estimator.scales
        scaled = (shift + gain * np.array([outputs, average, runs.behaviour])).reshape(3, n_rows, 2, d)
        (mean, average_mean, old_mean), (log_std, average_log_std, old_log_std) = scaled.transpose(2, 0, 1, 3)
        std, z = np.exp(log_std), th.randn(1 + N_DRAWS, n_rows, d).numpy()
        z[0] = (shift[:d] + gain[:d] * runs.actions - mean) / std
        actions = mean + std * z
        old_z = (actions - old_mean) / np.exp(old_log_std)
        ratios = np.exp((0.5 * (old_z * old_z - z * z) + (old_log_std - log_std)).sum(2))
        inputs = np.concatenate([features[None].repeat(len(z), axis=0), _clip(actions, bounds)], axis=2)
        advantages = nets.advantage(inputs.reshape(len(z) * n_rows, -1)).reshape(-1, n_rows)
        advantages = advantages - advantages[1:].sum(0) / N_DRAWS
        q_values, capped = values[:n_rows] + advantages[0], np.minimum(1, ratios[0])
        returns = self._returns(runs, q_values, values, capped ** (1 / d))
        uncut_returns = self._returns(runs, q_values, values, np.ones_like(capped))
        errors, ent_coef = self._critic_gradient(q_values, returns)

        weights = self._correction(ratios) * advantages / (N_DRAWS - 1)
        weights[0] = self._truncated(ratios[0], uncut_returns - q_values, advantages[0])
        pull = 2 * OVERSHOOT_COEF * self.units[0] * (mean - _clip(mean, bounds))
        weighted = weights[..., None] * z
        g = [weighted.sum(0) / std - pull, (weighted * z).sum(0) - weights.sum(0)[:, None] + ent_coef]
        gap = (mean - average_mean) / std
        k = [gap / std, -np.expm1(2 * (average_log_std - log_std)) - gap * gap]
        gradient, share = self._projected(np.concatenate(g, axis=1), np.concatenate(k, axis=1))
        nets.actor.backward(gradient[:, :d] * gain[:d])
        nets.log_std.grad = th.from_numpy(gradient[:, d:].sum(0))
        nets.advantage.backward(np.concatenate([errors, *[errors / -N_DRAWS] * N_DRAWS])[:, None])
        nets.critic_body.backward(nets.value_head.backward(((1 + capped) * errors)[:, None], to_input=True))
        return np.array([returns, q_values, ratios[0], log_std.sum(1) + estimator.entropy_offset]), share

    def _returns(self, runs: Runs, q_values: np.ndarray, values: np.ndarray, traces: np.ndarray) -> np.ndarray:
        shape, discounts = runs.rewards.shape, np.float32(self.settings.gamma) * ~runs.terminals
        traces = float(self.settings.retrace_lambda) * traces.reshape(shape)
        return retrace(
            runs.rewards, q_values.reshape(shape), values[runs.next_rows], traces, discounts, runs.ends
        ).ravel()

    def _critic_gradient(self, q_values: np.ndarray, returns: np.ndarray) -> tuple[np.ndarray, float]:
        """The loss's gradient at Q, and the weight of the entropy bonus, which depends on the same errors."""
        errors, (reward_unit, value_unit) = q_values - returns, self.units
        require_finite("critic's loss", errors * errors)
        scale = self.settings.q_coef / (reward_unit * value_unit * len(errors))
        return float(scale) * errors, float(self.entropy_coef(errors))

    def _truncated(self, ratios: np.ndarray, errors: np.ndarray, advantages: np.ndarray) -> np.ndarray:
        weights = np.minimum(ratios, float(self.settings.correction_term))
        return weights * (advantages + errors - weights.dot(errors) / (weights.sum() + TINY))

    def _correction(self, ratios: np.ndarray) -> np.ndarray:
        return np.maximum(0, 1 - float(self.settings.correction_term) / ratios)

    def _projected(self, g: np.ndarray, k: np.ndarray) -> tuple[np.ndarray, float]:
        """The mean loss's gradient at the statistics, given each sample's objective's in the reward's units."""
        g, share = g / self.units[0], 0.0
        if self.settings.trust_region is not None:
            g, active = project_onto_halfspace(g, k, self.settings.delta)
            share = np.count_nonzero(active) / len(g)
        return (g / -len(g)).astype(np.float32, copy=False), share


def _clip(actions: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(actions, bounds[0]), bounds[1])
