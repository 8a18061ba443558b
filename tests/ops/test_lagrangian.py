import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sb3_trust.ops.lagrangian import lagrangian_advantages, pid_step


def test_the_controller_adds_its_three_terms_and_its_integral_never_goes_negative():
    errors, last, integrals = np.array([0.5, 0.5, -1.0]), np.array([0.1, 0.9, -1.0]), np.array([1.0, 1.0, 0.05])
    multipliers, integrals = pid_step(errors, integrals, kp=2.0, ki=0.1, kd=3.0, last_errors=last)
    assert integrals == pytest.approx([1.05, 1.05, 0])
    assert multipliers == pytest.approx([1 + 1.05 + 1.2, 1 + 1.05, -2])


def test_the_mixed_advantage_on_numbers_worked_by_hand():
    reward, costs = np.array([2.0, -2.0]), np.array([[30.0, 10.0], [7.0, 7.0]])
    assert lagrangian_advantages(reward, costs, np.array([3.0, 1.0])) == pytest.approx([-0.8, 0.8])
    assert lagrangian_advantages(reward, costs, np.zeros(2)) == pytest.approx(reward)


@given(st.integers(0, 1000), st.floats(1e-6, 1e6))
def test_the_mixed_advantage_does_not_depend_on_the_unit_of_cost(seed, unit):
    rng = np.random.default_rng(seed)
    reward, costs, multipliers = rng.normal(size=9), rng.normal(size=(2, 9)), rng.random(2)
    assert np.allclose(*(lagrangian_advantages(reward, costs * scale, multipliers) for scale in (1, unit)))
