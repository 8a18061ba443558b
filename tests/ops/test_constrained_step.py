import numpy as np
import pytest
import torch as th
from hypothesis import given
from hypothesis import strategies as st

from sb3_trust.ops.conjugate_gradient import conjugate_gradient
from sb3_trust.ops.constrained_step import StepCase, constrained_step, natural_step, projected_step
from sb3_trust.ops.subspace import whitened_basis
from tests.exact import convex

DELTA, N = 0.01, 8
RADIUS = np.sqrt(2 * DELTA)


def whiten(g, b, fisher):
    solved = conjugate_gradient(lambda v: v @ th.as_tensor(fisher), th.as_tensor(np.vstack([g, b])), 50, 1e-12)
    return whitened_basis(*(part.numpy() for part in solved))


def solve(g, b, c, fisher):
    """The whole route that CPO takes: conjugate gradients, the whitened span, and the step within it."""
    basis = whiten(g, b, fisher)
    step = constrained_step(basis @ g, b @ basis.T, np.asarray(c, float), RADIUS)
    return step.vector @ basis, step.case


def problem(seed, m):
    rng = np.random.default_rng(seed)
    return rng.normal(size=N), rng.normal(size=(m, N)), rng.normal(scale=0.4, size=m), convex.random_curvature(rng, N)


def assert_matches_solver(g, b, c, fisher, unique=True):
    x, case = solve(g, b, c, fisher)
    assert x @ fisher @ x / 2 <= DELTA * (1 + 1e-6)
    least = convex.least_worst_violation(b, c, fisher, DELTA)
    assert (case is StepCase.RECOVERY) == (least > 1e-7)
    if case is StepCase.RECOVERY:
        assert ((c + b @ x) / convex.violation_scales(b, fisher)).max() == pytest.approx(least, abs=1e-6)
        return case
    best = convex.best_step(g, b, c, fisher, DELTA)
    assert np.all(c + b @ x <= 1e-7)
    assert g @ x == pytest.approx(g @ best, abs=1e-6)
    assert not unique or np.allclose(x, best, atol=1e-4)
    return case


@pytest.mark.parametrize("m", [1, 2, 3, 6])
def test_the_step_matches_a_general_solver_in_every_case(m):
    cases = {assert_matches_solver(*problem(seed, m)) for seed in range(60)}
    assert cases >= {StepCase.CONSTRAINED, StepCase.RECOVERY}
    assert m > 2 or StepCase.UNCONSTRAINED in cases


def test_one_constraint_recovers_by_the_closed_form():
    g, b, _, fisher = problem(0, 1)
    direction = np.linalg.solve(fisher, b[0])
    x, case = solve(g, b, [100.0], fisher)
    assert case is StepCase.RECOVERY
    assert np.allclose(x, -np.sqrt(2 * DELTA / (b[0] @ direction)) * direction)


@pytest.mark.parametrize("c", [-1.0, 0.0, 1.0])
def test_a_cost_with_no_gradient_leaves_trpos_step(c):
    g, b, _, fisher = problem(0, 1)
    direction = np.linalg.solve(fisher, g)
    x, case = solve(g, 0 * b, [c], fisher)
    assert case is StepCase.UNCONSTRAINED
    assert np.allclose(x, np.sqrt(2 * DELTA / (g @ direction)) * direction)


def test_with_no_reward_gradient_the_step_is_the_shortest_that_meets_the_limit():
    g, b, _, fisher = problem(1, 1)
    assert not solve(0 * g, b, [-0.1], fisher)[0].any()
    assert not solve(0 * g, 0 * b, [0.1], fisher)[0].any()
    c = np.array([0.1])
    assert np.allclose(solve(0 * g, b, c, fisher)[0], convex.nearest_feasible(0 * g, b, c, fisher), atol=1e-6)


@pytest.mark.parametrize("c", [-10.0, -0.1, 0.0, 0.1, 10.0])
@pytest.mark.parametrize("factor", [2.0, -2.0])
def test_a_cost_gradient_parallel_to_the_rewards(factor, c):
    g, _, _, fisher = problem(2, 1)
    assert_matches_solver(g, factor * g[None], np.array([c]), fisher, unique=False)


@pytest.mark.parametrize("c", [-0.05, 0.0, 0.1, 10.0])
def test_two_identical_constraints_act_as_one(c):
    g, b, _, fisher = problem(3, 1)
    b = b + g
    twice = np.vstack([b, b])
    assert_matches_solver(g, twice, np.array([c, c]), fisher)
    assert np.allclose(solve(g, twice, [c, c], fisher)[0], solve(g, b, [c], fisher)[0], atol=1e-7)


@pytest.mark.parametrize("c", [[0.0, 0.0], [0.3, 0.1], [50.0, 50.0], [0.1, -0.2]])
def test_opposed_constraints_and_limits_that_nothing_can_meet(c):
    g, b, _, fisher = problem(4, 1)
    assert_matches_solver(g, np.vstack([b, -b]), np.array(c), fisher)


@given(st.integers(0, 10_000), st.integers(1, 3), st.floats(-8, 8), st.floats(-8, 8))
def test_the_step_does_not_depend_on_the_units_of_reward_and_cost(seed, m, reward_exponent, cost_exponent):
    g, b, c, fisher = problem(seed, m)
    units = 10 ** (cost_exponent * np.linspace(1, -1, m))
    scaled, _ = solve(g * 10**reward_exponent, b * units[:, None], c * units, fisher)
    assert np.allclose(scaled, solve(g, b, c, fisher)[0], atol=1e-6)


@given(st.integers(0, 10_000), st.integers(1, 3))
def test_pcpos_projections_match_a_general_solver(seed, m):
    g, b, c, fisher = problem(seed, m)
    basis = whiten(g, b, fisher)
    free = natural_step(basis @ g, RADIUS)
    in_kl = projected_step(free, b @ basis.T, c).vector @ basis
    assert np.allclose(in_kl, convex.nearest_feasible(free @ basis, b, c, fisher), atol=1e-5)
    in_l2 = projected_step(free @ basis, b, c).vector
    assert np.allclose(in_l2, convex.nearest_feasible(free @ basis, b, c, np.eye(N)), atol=1e-5)


def test_a_projection_skips_a_flat_constraint_and_reports_contradictory_ones():
    point, b = np.array([1.0, 2.0]), np.array([[1.0, 0.0], [-1.0, 0.0]])
    assert projected_step(point, 0 * b, np.ones(2)).vector.tolist() == [1, 2]
    assert projected_step(point, b, np.ones(2)) is None


@given(st.integers(0, 10_000), st.integers(1, 4))
def test_cut_short_solves_still_give_a_step_of_exactly_the_right_size(seed, steps):
    g, b, _, fisher = problem(seed, 2)
    targets, matrix = th.as_tensor(np.vstack([g, b, 0 * g])), th.as_tensor(fisher)
    solutions, products = conjugate_gradient(lambda v: v @ matrix, targets, steps)
    assert th.allclose(products, solutions @ matrix)
    assert th.allclose(solutions[:1], conjugate_gradient(lambda v: v @ matrix, targets[:1], steps)[0])
    basis = whitened_basis(solutions.numpy(), products.numpy())
    assert np.allclose(basis @ fisher @ basis.T, np.eye(3), atol=1e-8)
