"""ACER against the exact solutions of tabular problems."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch as th

from sb3_trust.acer import ACERTrust
from sb3_trust.acer.buffers import Runs
from sb3_trust.acer.estimates import DiscreteEstimator
from tests.exact import tabular

GAMMA = 0.9


def every_run(problem, behaviour, n_steps):
    """Each run that can follow each first state and action, and its probability. The problem must never stop."""
    n_states, n_actions = behaviour.shape
    paths = np.array(list(itertools.product(*[range(n_states), range(n_actions)] * n_steps, range(n_states)))).T
    states, actions = paths[::2], paths[1::2]
    moves = problem.transitions[states[:-1], actions, states[1:]]
    probabilities = moves.prod(axis=0) * behaviour[states[1:-1], actions[1:]].prod(axis=0)
    never = np.zeros(actions.shape, bool)
    runs = Runs(
        observations=states.ravel(),
        next_rows=np.arange(states.size).reshape(states.shape)[1:],
        actions=actions.ravel(),
        behaviour=np.log(behaviour)[states[:-1].ravel()],
        rewards=problem.rewards[states[:-1], actions],
        terminals=never,
        ends=never,
    )
    return runs, probabilities


def estimate_from_tables(runs, policy, q):
    states, steps = runs.observations, runs.observations[: len(runs.actions)]
    logits = th.tensor(np.log(policy)[steps], requires_grad=True)
    values = th.tensor((policy * q).sum(axis=1)[states])
    return DiscreteEstimator().estimate(runs, logits, values, th.tensor(q[steps]), GAMMA, decay=0.8), logits


@pytest.fixture
def off_policy():
    problem = tabular.random_problem(0, n_states=3, n_actions=2, stop=0)
    policy = np.array([[0.9, 0.1], [0.3, 0.7], [0.2, 0.8]])
    behaviour = np.array([[0.05, 0.95], [0.8, 0.2], [0.95, 0.05]])
    return problem, policy, behaviour


def test_retrace_converges_to_the_policys_q_under_another_behaviour(off_policy):
    problem, policy, behaviour = off_policy
    runs, probabilities = every_run(problem, behaviour, n_steps=3)
    q = np.zeros((3, 2))
    for _ in range(200):
        first_returns = estimate_from_tables(runs, policy, q)[0].returns[: len(probabilities)].numpy()
        q = (probabilities * first_returns).reshape(3, 2, -1).sum(axis=2)
    np.testing.assert_allclose(q, tabular.action_values(problem, policy, GAMMA), atol=1e-5)
    assert np.abs(q - tabular.action_values(problem, behaviour, GAMMA)).max() > 0.1


@pytest.mark.parametrize("c", [0.5, 1, 10])
def test_policy_gradient_from_another_behaviours_runs_is_unbiased(off_policy, c):
    problem, policy, behaviour = off_policy
    runs, probabilities = every_run(problem, behaviour, n_steps=3)
    q = tabular.action_values(problem, policy, GAMMA)
    estimate, logits = estimate_from_tables(runs, policy, q)
    # An exact critic's mean error is 0, but that of these unweighted runs is not.
    estimate.q_values = estimate.policy_returns
    ACERTrust._policy_loss(SimpleNamespace(correction_term=c, _entropy_coef=lambda _: 0), estimate).backward()
    first_gradients = -len(logits) * logits.grad[: len(probabilities)].numpy()
    by_action = (probabilities[:, None] * first_gradients).reshape(3, 2, -1, 2).sum(axis=2)
    exact = policy * (q - (policy * q).sum(axis=1, keepdims=True))
    assert (policy / behaviour).max() > c
    np.testing.assert_allclose(np.einsum("sa,sab->sb", behaviour, by_action), exact, atol=1e-7)


def test_critic_learns_the_policys_q_from_another_policys_replay():
    problem = tabular.random_problem(1, n_states=4, n_actions=2, stop=0.1)
    env = tabular.TabularEnv(problem)
    settings = {
        "gamma": GAMMA,
        "buffer_size": 8000,
        "n_steps": 10,
        "batch_size": 400,
        "policy_kwargs": {"net_arch": []},
    }
    model = ACERTrust("MlpPolicy", env, learning_rate=0, replay_ratio=0, seed=0, device="cpu", **settings)
    best = tabular.best_policy(problem)
    logits = model.policy.action_net.weight.detach()
    logits.copy_(th.tensor(-best.T))
    behaviour = tabular.policy_table(model.learn(8000))

    logits.copy_(th.tensor(2 * best.T))
    critic = [*model.policy.value_net.parameters(), *model.policy.advantage_net.parameters()]
    model.policy.optimizer = th.optim.Adam(critic)
    model.lr_schedule, model.replay_ratio = lambda progress: 0.001 + 0.1 * progress, 60
    policy = tabular.policy_table(model.learn(100))

    with th.no_grad():
        advantages, values = model.policy.advantage_net(th.eye(4)).numpy(), model.policy.value_net(th.eye(4)).numpy()
    q = values + advantages - (policy * advantages).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(q, tabular.action_values(problem, policy, GAMMA), atol=0.15)
    assert np.abs(q - tabular.action_values(problem, behaviour, GAMMA)).min() > 0.5


def test_defaults_come_near_the_optimum_of_a_random_problem():
    # Short episodes make returns less noisy, and so the test quick. The benchmarks solve larger problems.
    problem = tabular.random_problem(0, n_states=6, n_actions=3, stop=0.2)
    optimum = tabular.evaluate(problem, tabular.best_policy(problem))[0]
    model = ACERTrust("MlpPolicy", tabular.TabularEnv(problem), seed=0, device="cpu")
    assert tabular.evaluate(problem, tabular.policy_table(model))[0] < 0.85 * optimum
    assert tabular.evaluate(problem, tabular.policy_table(model.learn(10_000)))[0] > 0.95 * optimum
