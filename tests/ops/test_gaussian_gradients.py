import numpy as np
import pytest
from scipy.stats import norm

from sb3_trust.ops import gaussian_gradients as gaussian


@pytest.mark.parametrize("c", [0.5, 1, 10])
def test_policy_gradient_is_unbiased(c):
    # With Q(a) = −(a − 2)², the objective is −(mean − 2)² − std².
    mean, std, behaviour_mean, behaviour_std = 0.5, 0.8, -1.0, 0.7
    grid, spacing = np.linspace(-8, 8, 40001, retstep=True)
    statistics = np.tile([mean, np.log(std)], (len(grid), 1))
    behaviour = np.tile([behaviour_mean, np.log(behaviour_std)], (len(grid), 1))
    actions, advantages, none = grid[:, None], 1.3 - (grid - 2) ** 2, np.zeros(len(grid))

    first = gaussian.policy_gradient(statistics, behaviour, actions, advantages, actions, none, c)
    second = gaussian.policy_gradient(statistics, behaviour, actions, none, actions, advantages, c)
    truncated = spacing * norm.pdf(grid, behaviour_mean, behaviour_std) @ first
    correction = spacing * norm.pdf(grid, mean, std) @ second
    assert np.abs(correction).max() > 0.1
    np.testing.assert_allclose(truncated + correction, [-2 * (mean - 2), -2 * std**2], atol=1e-6)


def test_entropy_is_scipys():
    statistics = np.array([[3.0, -1.0, 0.2, -0.7]])
    np.testing.assert_allclose(gaussian.entropy(statistics), norm(scale=np.exp([0.2, -0.7])).entropy().sum())


def test_ratio_of_far_apart_policies_is_finite_and_positive():
    statistics, behaviour = np.array([[0.0, -10.0]]), np.array([[5.0, -10.0]])
    ratios = gaussian.importance_ratio(statistics, behaviour, np.array([[0.0], [5.0]]))
    assert np.isfinite([ratios, 1 / ratios]).all() and ratios[0] > 1e100 > 1e-100 > ratios[1]
