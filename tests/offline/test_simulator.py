"""The fitted plant, against plants whose laws are known."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

from sb3_trust import OfflineCPO
from sb3_trust.envs import InventoryEnv
from sb3_trust.offline.dynamics import Range, interval_log_prob
from sb3_trust.offline.ensemble import Resamples
from sb3_trust.offline.outcomes import _PRIOR, Curve, _poisson_regression
from sb3_trust.offline.plant import EVERYONE, Plant
from sb3_trust.offline.simulator import Episodes


def fitted(episodes, env=None, **kwargs):
    """The world of a model whose plant is fitted, without the clone."""
    model = OfflineCPO("MlpPolicy", env, episodes, **{"cost_limit": 1, "seed": 0, **kwargs})
    model._learnt.plant = Plant.fit(model._logs, np.random.default_rng(0))
    return model._world


def logs_of(step, start, n_episodes=30, length=20):
    """Random actions in [0, 1]. ``step(obs, acts, rng)`` gives the next observation, the cost and whether it failed."""
    rng, episodes = np.random.default_rng(0), []
    for _ in range(n_episodes):
        obs, acts, costs, failed = [start], [], [], False
        while len(acts) < length and not failed:
            acts.append(rng.random())
            following, cost, failed = step(obs[-1], acts, rng)
            obs.append(following)
            costs.append(cost)
        episodes.append({"obs": obs, "acts": acts, "rews": acts, "costs": costs, "truncated": not failed})
    return episodes


@given(st.floats(-3, 3), st.floats(0.01, 2), st.floats(0.01, 2), st.integers(0, 99))
def test_the_mixtures_interval_has_scipys_probability(value, below, above, seed):
    logits, means, log_widths = parts = np.random.default_rng(seed).uniform(-1, 1, (3, 3))
    ends = stats.logistic(means, np.exp(log_widths)).cdf([[value - below], [value + above]])
    found = interval_log_prob(th.tensor(parts.ravel()), *th.tensor([[value], [below], [above]], dtype=th.float64))
    assert found.exp().item() == pytest.approx(np.average(ends[1] - ends[0], weights=np.exp(logits)))


def test_the_rare_events_regression_finds_the_optimum_that_a_general_solver_does():
    rng = np.random.default_rng(0)
    design = np.column_stack([rng.normal(size=(2000, 2)), np.ones(2000)])
    counts = rng.poisson(np.exp(design @ [1.5, 0, -5]))

    def loss(weights):
        rates = np.logaddexp(design @ weights, 0)
        return np.sum(rates - counts * np.log(rates)) + _PRIOR * weights[:2] @ weights[:2] / 2

    best = optimize.minimize(loss, np.zeros(3), method="Nelder-Mead").x
    assert _poisson_regression(design, counts[:, None])[:, 0] == pytest.approx(best, abs=0.03)


def test_a_wall_clips_but_the_mere_end_of_the_logs_does_not():
    values = np.random.default_rng(0).normal(size=1000).clip(0)
    assert Range.of(values, np.array([-np.inf, np.inf])).snap(np.array([-5.0, 50])).tolist() == [0, 50]


def test_each_member_holds_out_whole_episodes_that_it_never_trains_on():
    resamples = Resamples.draw(8, np.full(5, 10), np.ones(5, bool), np.random.default_rng(0))
    for trained, held_out in zip(resamples.training_rows(500) // 10, resamples.held_out_rows(500) // 10, strict=True):
        assert set(trained).isdisjoint(held_out) and {*trained, *held_out} == set(range(5))


def test_the_simulated_inventory_has_the_true_queue_weekday_and_chance_of_running_out():
    env, rng, episodes = InventoryEnv(), np.random.default_rng(0), []
    for seed in range(25):
        obs, acts, steps = [env.reset(seed=seed)[0]], [], []
        for _ in range(100):
            acts.append((env.rule(obs[-1]) + rng.normal(-3, 6)).clip(0, 60))
            steps.append(env.step(acts[-1]))
            obs.append(steps[-1][0])
        episodes.append(
            {"obs": obs, "acts": acts, "rews": [s[1] for s in steps], "costs": [s[4]["cost"] for s in steps]}
        )
    running = Episodes(fitted(episodes, env), EVERYONE, 500, rng)
    assert running.plant.curves == [None, None]  # the next stock fixes the cost, but is too noisy to simulate it by
    running._obs[:] = [4, 18, 22, 3]
    signals = running.step(np.full((4000, 1), 40.0)).signals
    stock, *others = running.observe().T
    demand = stats.poisson(20)
    assert np.allclose(others, [[22], [40], [4]], atol=1e-2) and stock.min() == 0
    assert stock.mean() == pytest.approx(demand.expect(lambda units: np.maximum(22 - units, 0)), abs=0.5)
    assert signals[:, 0].mean() == pytest.approx(-0.1 * stock.mean(), abs=0.06)
    assert signals[:, 1].mean() == pytest.approx(demand.sf(22), abs=0.07)


@pytest.mark.parametrize("delay", [0, 2])
def test_the_past_is_an_input_only_where_state_is_hidden(delay):
    def step(obs, acts, rng):
        return 0.8 * obs + ([0.5] * delay + acts)[-1 - delay] + 0.01 * rng.normal(), 0.0, False

    plant = fitted(logs_of(step, 2.0)).plant
    assert plant.inputs.remembers == bool(delay) and plant.replay.error < 0.15 * plant.replay.persistence_error


def test_a_failure_alone_is_no_sign_of_hidden_state():
    def step(obs, acts, rng):
        failed = rng.random() < 1e-4 * np.exp(obs)
        return (obs + rng.random()) * (acts[-1] < 0.9), float(failed), failed

    assert not fitted(logs_of(step, 0.0, n_episodes=60, length=40)).plant.inputs.remembers


@pytest.mark.parametrize(("offset", "hold", "horizon"), [(0, 1, None), (0, 1, 10), (0.3, 1, None), (0.5, 25, None)])
def test_a_pi_controller_shows_what_actions_do_only_under_a_random_offset(offset, hold, horizon):
    rng, episodes = np.random.default_rng(0), []
    for load in rng.normal(size=40):
        obs, acts, integral = [0.0], [], 0.0
        for added in offset * rng.normal(size=50 // hold).repeat(hold):
            integral -= 0.1 * obs[-1]
            acts.append(np.clip(integral - 0.5 * obs[-1] + added, -2, 2))
            obs.append(obs[-1] + acts[-1] - load + 0.2 * rng.normal())
        episodes.append({"obs": obs, "acts": acts, "rews": acts, "costs": np.zeros(50)})
    assert fitted(episodes, horizon=horizon).plant.varies.tolist() == [offset > 0]


def test_a_cost_that_one_column_fixes_keeps_its_edge_and_goes_on_rising_beyond_the_logs():
    steps = np.random.default_rng(0).normal(size=(5000, 3))
    probes = np.outer([-9, 0.99, 1.01, 2, 9], [0, 1, 0])
    hinge, step = (Curve.find(steps, costs) for costs in [(steps[:, 1] - 1).clip(0), 1.0 * (steps[:, 1] > 1)])
    assert hinge(probes) == pytest.approx([0, 0, 0.01, 1, 8], abs=1e-3) and step(probes).tolist() == [0, 0, 1, 1, 1]
    for costs in steps[:, :2].sum(axis=1), 1.0 * (np.arange(5000) == 8), np.zeros(5000):
        assert Curve.find(steps.round(), costs) is None


def test_a_failure_ends_episodes_at_its_true_rate_and_steps_beyond_the_logs_are_unknown():
    def step(obs, acts, rng):
        return rng.normal(), float(failed := rng.random() < 0.2 * acts[-1] ** 2), failed

    env = InventoryEnv()
    env.observation_space, env.action_space = spaces.Box(-9, 9, (1,)), spaces.Box(0, 5, (1,))
    world = fitted(logs_of(step, 0.0, n_episodes=200), env)
    for action, chance, unknown in [(0.2, 0.008, 0), (0.9, 0.162, 0), (1.05, None, 1)]:
        result = Episodes(world, EVERYONE, 500, np.random.default_rng(0)).step(np.full((4000, 1), action))
        assert result.signals[:, -1].mean() == unknown
        if chance:
            assert [result.terminated.mean(), result.signals[:, 1].mean()] == pytest.approx([chance] * 2, 0.25, 0.01)
