"""From a batch of runs to the gradients at the networks' outputs, for each kind of action."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from sb3_trust.acer.buffers import Runs
from sb3_trust.acer.passes import Passes
from sb3_trust.ops import categorical_gradients as categorical
from sb3_trust.ops import gaussian_gradients as gaussian
from sb3_trust.ops.retrace import retrace

#: Actions drawn from the policy to estimate the mean advantage, as in the paper.
N_DUELLING_ACTIONS = 5


@dataclass
class Estimate:
    """Arrays with one row a step. The statistics are probabilities, or means and log standard deviations."""

    #: The gradient of the policy's objective, entropy bonus included, with respect to the statistics.
    objective_gradient: np.ndarray
    #: Given the average policy's outputs, the gradient of KL(average ‖ policy) with respect to the statistics.
    kl_gradient: Callable[[np.ndarray], np.ndarray]
    #: Turns a gradient with respect to the statistics into one at the actor's outputs.
    to_outputs: Callable[[np.ndarray], np.ndarray]
    #: The gradients of the critic's loss at the outputs of V and of A.
    value_gradient: np.ndarray
    advantage_gradient: np.ndarray
    #: Qret, and Q of the action taken.
    returns: np.ndarray
    q_values: np.ndarray
    #: π / μ of the action taken.
    ratios: np.ndarray
    entropies: np.ndarray


def _returns(runs: Runs, q_values: np.ndarray, values: np.ndarray, traces: np.ndarray, gamma: float) -> np.ndarray:
    shape = runs.rewards.shape
    discounts = gamma * ~runs.terminals
    return retrace(
        runs.rewards, q_values.reshape(shape), values[runs.next_rows], traces.reshape(shape), discounts, runs.ends
    ).ravel()


def discrete_estimate(passes: Passes, runs: Runs, gamma: float, c: float, ent_coef: float) -> Estimate:
    """The paper's algorithm 2. The critic's loss is ½ (Qret − Q)²."""
    n_rows = len(runs.actions)
    taken = np.arange(n_rows), runs.actions
    logits, values = passes.forward(runs.observations)
    log_probs, behaviour = categorical.log_softmax(logits[:n_rows]), categorical.log_softmax(runs.behaviour)
    probs = np.exp(log_probs)
    ratios = np.exp(log_probs[taken] - behaviour[taken])

    # Centring A under the policy makes V = Σ π Q hold exactly.
    advantages = passes.discrete_advantages()[:n_rows]
    advantages = advantages - np.einsum("ij,ij->i", probs, advantages)[:, None]
    q_values = values[:n_rows] + advantages[taken]
    returns = _returns(runs, q_values, values, np.minimum(1, ratios), gamma)

    errors = q_values - returns
    advantage_gradient = -errors[:, None] * probs
    advantage_gradient[taken] += errors
    gradient = categorical.policy_gradient(log_probs, behaviour, runs.actions, returns - values[:n_rows], advantages, c)
    return Estimate(
        objective_gradient=gradient + ent_coef * categorical.entropy_gradient(log_probs),
        kl_gradient=lambda average: categorical.kl_gradient(categorical.log_softmax(average), log_probs),
        to_outputs=lambda at_probs: categorical.through_softmax(at_probs, probs),
        value_gradient=errors,
        advantage_gradient=advantage_gradient,
        returns=returns,
        q_values=q_values,
        ratios=ratios,
        entropies=-np.einsum("ij,ij->i", probs, log_probs),
    )


def continuous_estimate(passes: Passes, runs: Runs, gamma: float, c: float, ent_coef: float) -> Estimate:
    """The paper's algorithm 3. The critic's loss is ½ (Qret − Q)² + ½ (min(1, ρ) (Qret − Q) + V − V)².

    In each term the target, which is everything before the last minus sign, is constant.
    """
    n_rows, d = runs.actions.shape
    statistics, values = passes.forward(runs.observations)
    statistics, own_values = statistics[:n_rows].astype(np.float64), values[:n_rows]
    mean, log_std = gaussian.split(statistics)
    ratios = gaussian.importance_ratio(statistics, runs.behaviour, runs.actions)

    # One pass values the action taken, those that centre A, and a fresh one for the bias correction.
    drawn = mean + np.exp(log_std) * np.random.standard_normal((N_DUELLING_ACTIONS + 1, n_rows, d))
    actions = _as_the_env_sees(np.concatenate([runs.actions[None], drawn]), passes.policy.action_space)
    advantages = passes.continuous_advantages(actions).reshape(-1, n_rows)
    advantages = advantages - advantages[1:-1].sum(axis=0, dtype=np.float64) / N_DUELLING_ACTIONS
    q_values = own_values + advantages[0]
    returns = _returns(runs, q_values, values, np.minimum(1, ratios) ** (1 / d), gamma)
    uncut_returns = _returns(runs, q_values, values, np.ones(n_rows), gamma)

    errors = q_values - returns
    gradient = gaussian.policy_gradient(
        statistics, runs.behaviour, runs.actions, uncut_returns - own_values, drawn[-1], advantages[-1], c
    )
    return Estimate(
        objective_gradient=gradient + ent_coef * gaussian.entropy_gradient(statistics),
        kl_gradient=lambda average: gaussian.kl_gradient(average, statistics),
        to_outputs=lambda at_statistics: at_statistics,
        value_gradient=(1 + np.minimum(1, ratios)) * errors,
        advantage_gradient=np.concatenate([errors, *[-errors / N_DUELLING_ACTIONS] * N_DUELLING_ACTIONS])[:, None],
        returns=returns,
        q_values=q_values,
        ratios=ratios,
        entropies=gaussian.entropy(statistics),
    )


def _as_the_env_sees(actions: np.ndarray, space: spaces.Space) -> np.ndarray:
    """Flat actions, clipped to their bounds and scaled to [-1, 1]. Beyond a bound an action's value cannot change."""
    assert isinstance(space, spaces.Box)
    low, high = space.low.ravel(), space.high.ravel()
    centred = np.minimum(np.maximum(actions, low), high) - (high + low) / 2
    return (centred / np.where(high > low, (high - low) / 2, 1)).astype(np.float32)
