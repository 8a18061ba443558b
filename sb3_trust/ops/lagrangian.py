"""Lagrange multipliers for costs, and the advantage that they weigh."""

import numpy as np
import torch as th

#: An integral term acts through exp(·), and stops here unless told otherwise. At e⁴, or 55 times the reward's weight,
#: more pressure changes nothing, and would only take longer to undo.
MAX_INTEGRAL = 4.0


def pid_step(
    errors: np.ndarray,
    integrals: np.ndarray,
    kp: float,
    ki: float,
    kd: float = 0.0,
    last_errors: np.ndarray | float = 0.0,
    bounds: tuple[np.ndarray | float, float] = (0.0, MAX_INTEGRAL),
) -> tuple[np.ndarray, np.ndarray]:
    """I ← clip(I + kᵢ e) and u = kₚ e + I + k_d (e − e_last)₊, after Stooke et al. (2020).

    :param errors: (n_costs,): each cost's excess, without a unit
    :return: the outputs u, and the new integrals I
    """
    integrals = np.clip(integrals + ki * errors, *bounds)
    return kp * errors + integrals + kd * np.maximum(errors - last_errors, 0.0), integrals


def lagrangian_advantages(reward: np.ndarray, costs: np.ndarray, multipliers: np.ndarray) -> np.ndarray:
    """(A_reward − Σ λⱼ A_costⱼ) / (1 + Σ λⱼ), each cost's advantages first centred and given the reward's spread.

    So λ = 1 weighs a cost as much as the reward whatever their units, and λ = 0 leaves the reward's advantages alone.

    :param reward: (n_samples,)
    :param costs: (n_costs, n_samples)
    :param multipliers: (n_costs,)
    """
    centred = costs - costs.mean(axis=1, keepdims=True, dtype=np.float64)
    spreads = centred.std(axis=1, keepdims=True)
    matched = centred / np.where(spreads > 0, spreads, 1.0) * (reward.std(dtype=np.float64) or 1.0)
    return (reward - multipliers @ matched) / (1 + multipliers.sum())


def clipped_surrogate(ratios: th.Tensor, advantages: th.Tensor, clip_range: float) -> th.Tensor:
    """PPO's objective for each sample: min(ρ A, clip(ρ, 1 − ε, 1 + ε) A)."""
    return th.minimum(ratios * advantages, ratios.clamp(1 - clip_range, 1 + clip_range) * advantages)
