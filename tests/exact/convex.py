"""The trust-region subproblems, handed to a general solver in the original coordinates."""

import numpy as np
from scipy.optimize import minimize

OPTIONS = {"ftol": 1e-13, "maxiter": 500}


def random_curvature(rng, n):
    root = rng.normal(size=(n, n))
    return root @ root.T / n + 0.1 * np.eye(n)


def best_step(g, b, c, fisher, delta):
    """Maximise gᵀx subject to c + b x ≤ 0 and ½ xᵀF x ≤ δ."""
    constraints = [
        {"type": "ineq", "fun": lambda x: -(c + b @ x), "jac": lambda x: -b},
        {"type": "ineq", "fun": lambda x: delta - x @ fisher @ x / 2, "jac": lambda x: -fisher @ x},
    ]
    return minimize(lambda x: -g @ x, 0 * g, jac=lambda x: -g, constraints=constraints, options=OPTIONS).x


def least_worst_violation(b, c, fisher, delta):
    """The minimum over the region of max (cⱼ + bⱼᵀx) / √(bⱼᵀF⁻¹bⱼ). It is above 0 if no step is feasible."""
    scales = violation_scales(b, fisher)
    constraints = [
        {"type": "ineq", "fun": lambda z: z[-1] - (c + b @ z[:-1]) / scales},
        {"type": "ineq", "fun": lambda z: delta - z[:-1] @ fisher @ z[:-1] / 2},
    ]
    start = np.append(np.zeros(b.shape[1]), (c / scales).max())
    return minimize(lambda z: z[-1], start, constraints=constraints, options=OPTIONS).fun


def violation_scales(b, fisher):
    return np.sqrt(np.diag(b @ np.linalg.solve(fisher, b.T)))


def nearest_feasible(point, b, c, metric):
    """Minimise (x − point)ᵀ L (x − point) subject to c + b x ≤ 0."""
    return minimize(
        lambda x: (x - point) @ metric @ (x - point) / 2,
        point,
        jac=lambda x: metric @ (x - point),
        constraints=[{"type": "ineq", "fun": lambda x: -(c + b @ x), "jac": lambda x: -b}],
        options=OPTIONS,
    ).x
