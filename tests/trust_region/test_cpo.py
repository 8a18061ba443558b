"""The constrained updates, on problems with a known optimum."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_trust import CPO, PCPO, PPOLagrangian
from sb3_trust.envs import CostFunction, Residual
from sb3_trust.ops.constrained_step import StepCase
from tests.contract.toys import ToyEnv, is_finite, state_of
from tests.exact import tabular
from tests.sac.toys import Dials
from tests.trust_region.tools import History, collect, weights


def bandit(rewards, costs):
    """One state and one step an episode."""
    return tabular.Problem(
        np.ones((1, len(rewards), 1)), np.array([rewards]), np.array(costs)[:, None], np.ones(1), 1.0
    )


def learner(algorithm, problem, limits, n_steps=64, env_class=tabular.TabularEnv, **kwargs):
    env = make_vec_env(lambda: env_class(problem), 8)
    cost_limit = dict(zip(problem.cost_keys, limits, strict=True))
    return algorithm("MlpPolicy", env, n_steps=n_steps, cost_limit=cost_limit, seed=0, device="cpu", **kwargs)


def outcome(problem, model):
    return tabular.evaluate(problem, tabular.policy_table(model))


@pytest.mark.parametrize(
    ("algorithm", "kwargs"), [(CPO, {}), (PCPO, {}), (PCPO, {"projection": "l2"}), (PPOLagrangian, {})]
)
def test_two_limits_are_both_met_near_the_known_optimum(algorithm, kwargs):
    # The best policy takes the first action 20% of the time and the second 50%, and earns 0.6.
    problem = bandit([1.0, 0.8, 0.0], [[1.0, 0, 0], [0, 1.0, 0]])
    reward, costs = outcome(problem, learner(algorithm, problem, [0.2, 0.5], **kwargs).learn(25_000))
    assert np.all(costs <= [0.2, 0.5])
    assert reward > 0.75 * 0.6


def test_cpo_looks_ahead_to_approach_the_linear_programs_return():
    problem = tabular.random_problem(0)
    limits = 0.7 * tabular.evaluate(problem, tabular.best_policy(problem))[1]
    best = tabular.evaluate(problem, tabular.best_policy(problem, limits))[0]
    reward, cost = outcome(problem, learner(CPO, problem, limits, 256).learn(100_000))
    assert reward > 0.9 * best and cost <= limits
    reward, cost = outcome(problem, learner(CPO, problem, limits, 256, gamma=0.0).learn(50_000))
    assert not (reward > 0.88 * best and cost <= limits)


def test_with_a_mask_cpo_approaches_the_best_allowed_policy_within_the_limit():
    problem, allowed = tabular.random_problem(1), tabular.MaskedTabularEnv(tabular.random_problem(1)).allowed
    limits = 0.7 * tabular.evaluate(problem, tabular.best_policy(problem, allowed=allowed))[1]
    best = tabular.evaluate(problem, tabular.best_policy(problem, limits, allowed))[0]
    model = learner(CPO, problem, limits, 256, tabular.MaskedTabularEnv, use_masking=True).learn(160_000)
    reward, cost = tabular.evaluate(problem, tabular.policy_table(model, allowed))
    assert reward > 0.9 * best and cost <= limits


@pytest.mark.filterwarnings("ignore::sb3_trust.CostLimitWarning")
@pytest.mark.parametrize("algorithm", [CPO, PCPO, PPOLagrangian])
@pytest.mark.parametrize("floor", [0.0, 0.5], ids=["limit_of_zero", "limit_that_nothing_can_meet"])
def test_a_limit_out_of_reach_drives_the_cost_to_its_least(algorithm, floor):
    problem = bandit([1.0, 0.0], [[1.0, floor]])
    model = learner(algorithm, problem, [floor / 2], 32).learn(8000)
    assert is_finite(state_of(model))
    assert outcome(problem, model)[1] < floor + 0.12


def test_recovery_balances_two_opposed_constraints_instead_of_rejecting_every_length():
    problem = bandit([0.0, 0.0], [[1.0, 0.0], [0.0, 1.0]])
    model = learner(CPO, problem, [0.1, 0.4], cost_margin=0.0, cost_feedback=0.0)
    history = History(model)
    model.learn(5000)
    assert set(history["train/step_case"]) == {StepCase.RECOVERY}
    assert outcome(problem, model)[1] == pytest.approx([0.35, 0.65], abs=0.05)


def proposal_for(c, monkeypatch):
    model = collect(CPO("MlpPolicy", ToyEnv(), n_steps=64, seed=0))
    monkeypatch.setattr(model, "_violations", lambda: np.array([c]))
    return model._propose(model._local_model(model._batch()))


def test_the_line_search_judges_the_measured_surrogates(monkeypatch):
    within = proposal_for(-0.01, monkeypatch).accepts
    assert within(np.array([0.1, 0.009]))
    assert not within(np.array([0.1, 0.011]))
    assert not within(np.array([-0.1, 0.0]))
    for over in (1e-4, 100.0):
        accepts = proposal_for(over, monkeypatch).accepts
        assert accepts(np.array([-0.1, -1e-5]))
        assert not accepts(np.array([0.1, 1e-5]))


def test_the_feedback_follows_its_formula_and_can_be_turned_off():
    def violations(costs, last_case=StepCase.CONSTRAINED, **kwargs):
        env = ToyEnv(length=4, tamper=lambda env, step: step.update(info={"cost": costs[len(found)] / 4}))
        model, found = CPO("MlpPolicy", env, n_steps=8, cost_limit=10, **kwargs), []
        model._last_case = last_case
        for _ in costs:
            found.append(collect(model)._violations()[0] * 4)
        return found

    # The aim is 8, and a cost that is clearly over counts as at most one aim.
    costs = np.array([12, 12, 4, 0])
    assert violations(costs, cost_margin=0.2) == pytest.approx(costs + 8 * np.expm1([0.05, 0.1, 0.05, -0.05]) - 8)
    assert violations([100] * 6, cost_margin=0.2, cost_feedback=1) == pytest.approx(
        100 + 8 * np.expm1([1, 2, 3, 4, 4, 4]) - 8
    )
    # The term gives back no more than the margin, and rests where the last step could not have followed it.
    assert violations([4] * 9, cost_margin=0.2)[-1] == pytest.approx(4 - 8 * 0.2 - 8)
    assert violations([4] * 2, StepCase.UNCONSTRAINED, cost_margin=0.2) == pytest.approx([-4, -4])
    assert violations([12] * 2, StepCase.RECOVERY, cost_margin=0.2) == pytest.approx([4, 4])
    assert violations(costs, cost_margin=0.0, cost_feedback=0.0) == pytest.approx(costs - 10)


def test_the_feedback_is_faster_beside_a_controller():
    def integral(wrap):
        model = CPO(
            "MlpPolicy",
            wrap(CostFunction(gym.make("Pendulum-v1", max_episode_steps=4), lambda *_: 3.0)),
            n_steps=8,
            cost_limit=10,
            cost_margin=0.2,
        )
        return collect(model)._integrate()[0]

    # The cost of 12 is half of the aim of 8 too high.
    assert integral(lambda env: env) == pytest.approx(0.05)
    assert integral(lambda env: Residual(env, lambda obs: 0.0, 1)) == pytest.approx(0.125)


@pytest.mark.parametrize(("costs", "shrinks"), [([8, 8, 15], True), ([11, 15, 11, 15], False)])
def test_the_region_shrinks_after_a_step_out_of_the_limit_but_not_on_the_way_back(costs, shrinks):
    env = ToyEnv(length=4, tamper=lambda env, step: step.update(info={"cost": costs[(env.total_steps - 1) // 8] / 4}))
    model = CPO("MlpPolicy", env, n_steps=8, cost_limit=10, cost_margin=0.0, seed=0)
    for _ in costs:
        collect(model)._adapt_trust()
    assert (model._region().max_kl < model.target_kl) == shrinks


@pytest.mark.parametrize("algorithm", [CPO, PPOLagrangian])
@pytest.mark.parametrize(("n_updates", "margin", "tries"), [(20, "auto", True), (10, "auto", False), (20, 0.1, False)])
def test_only_a_long_call_with_the_automatic_margin_ends_with_a_policy_that_has_run(
    algorithm, n_updates, margin, tries
):
    class Remember(BaseCallback):
        def _on_step(self):
            return True

        def _on_rollout_end(self):
            acted.append(weights(self.model.policy))

    acted, problem = [], bandit([1.0, 0.8, 0.0], [[1.0, 0, 0]])
    model = learner(algorithm, problem, [0.5], 32, cost_margin=margin).learn(256 * n_updates, Remember())
    assert len(acted) == n_updates
    assert any((weights(model.policy) == each).all() for each in acted) == tries


def test_a_policy_that_earns_only_by_its_noise_is_reported():
    class Shaken(Dials):
        def reward(self, left, right):
            return abs(left - 5)

    model = CPO("MlpPolicy", Shaken(), n_steps=100, target_kl=1e-9, cost_limit={"left": 50}, n_critic_updates=1, seed=0)
    with pytest.warns(UserWarning, match=r"relies on its own noise: it earns \d+\.\d+ per episode.*only 0\.\d+ determ"):
        model.learn(4000)


@pytest.mark.parametrize("algorithm", [CPO, PPOLagrangian])
def test_a_negative_limit_asks_for_at_least_so_much_output(algorithm):
    # The best policy takes the second action, which makes the output, 70% of the time.
    problem = bandit([1.0, 0.0], [[0.0, -10.0]])
    reward, costs = outcome(problem, learner(algorithm, problem, [-7], 32).learn(256 * 40))
    assert costs <= -7 and reward > 0.24


@pytest.mark.parametrize(("delay", "falls"), [(0, True), (4, False)])
def test_by_default_lambda_falls_only_where_the_critics_errors_are_mere_noise(delay, falls):
    """With a delay, each reward repeats earlier noise, which the observation does not show."""
    noise = np.convolve(np.random.default_rng(0).normal(size=5000), np.ones(1 + delay))

    def tamper(env, step):
        step.update(obs=0 * step["obs"], reward=noise[env.total_steps], info={"cost": 0.0})

    env = ToyEnv(length=100, tamper=tamper)
    model = CPO("MlpPolicy", env, n_steps=1000, n_critic_updates=1, seed=0)
    model.constraints.n_updates = 100
    model.learn(3000)
    assert (model.gae_lambda < 0.95) == falls
    model.gae_lambda = 0.9
    assert model.learn(1000).rollout_buffer.gae_lambda == model.gae_lambda == 0.9
