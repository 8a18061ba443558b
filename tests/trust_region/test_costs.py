"""The cost API, which CPO, PCPO and PPOLagrangian share."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from sb3_trust import CPO, PCPO, TRPO, PPOLagrangian
from sb3_trust.common.evaluation import evaluate_constrained
from tests.contract.toys import EachStep, ToyEnv, stop_after
from tests.trust_region.tools import History, collect, weights

each_algorithm = pytest.mark.parametrize("algorithm", [CPO, PCPO, PPOLagrangian])


def reporting(info_of, **kwargs):
    return ToyEnv(tamper=lambda env, step: step.update(info=info_of(env, step)), **kwargs)


def small(algorithm, env, n_steps=32, **kwargs):
    few = {"n_epochs": 1} if algorithm is PPOLagrangian else {"n_critic_updates": 1, "cg_max_steps": 4}
    return algorithm("MlpPolicy", env, n_steps=n_steps, batch_size=n_steps, seed=0, **few, **kwargs)


@each_algorithm
@pytest.mark.parametrize("n_envs", [1, 3])
def test_the_last_steps_cost_is_counted_and_an_absent_key_is_zero(algorithm, n_envs):
    env = make_vec_env(lambda: reporting(lambda env, step: {"cost": 5} if step["truncated"] else {}), n_envs)
    model = small(algorithm, env, n_steps=28)
    history = History(model)
    model.learn(56 * n_envs)
    assert history["rollout/ep_cost_mean"].tolist() == [5, 5]
    assert history["constraint/cost_estimate"] == pytest.approx([5, 5])
    assert history["constraint/cost_total"].tolist() == [20 * n_envs, 40 * n_envs]


def test_the_costs_of_two_episodes_are_never_joined():
    def env():
        return reporting(lambda env, step: {"cost": 1.0})

    model = small(CPO, env(), n_steps=10)
    history = History(model)
    model.learn(10, callback=stop_after(3))
    model.learn(10, reset_num_timesteps=False)
    model.learn(10)
    model.set_env(env())
    model.learn(10, reset_num_timesteps=False)
    assert history["rollout/ep_cost_mean"].tolist() == [7, 7, 7]


@pytest.mark.parametrize("terminates", [False, True])
def test_costs_bootstrap_from_the_final_observation_only_at_a_time_limit(terminates):
    finals = []

    def info(env, step):
        finals.append(step["obs"])
        return {"cost": 1.0}

    model = small(CPO, reporting(info, length=1, terminates=terminates), cost_gamma=0.5).learn(32)
    finals.clear()
    collect(model)
    values = model.cost_critics(th.as_tensor(np.array(finals), device=model.device)).detach().cpu().numpy()[:, 0]
    assert np.abs(values).max() > 1e-3
    assert model._batch().returns[1] == pytest.approx(1 + (0 * values if terminates else 0.5 * values), abs=1e-6)


@each_algorithm
def test_a_misspelt_key_warns_with_the_keys_seen_and_then_raises(algorithm):
    model = small(algorithm, reporting(lambda env, step: {"hazard": 1.0}), n_steps=2500, cost_limit={"hazzard": 3})
    with pytest.warns(UserWarning, match=r"'hazzard', which no step has reported \(seen: 'hazard'\)") as caught:
        model.learn(7500)
    assert len(caught) == 1
    with pytest.raises(ValueError, match=r"'hazzard'.*can report 0"):
        model.learn(2500, reset_num_timesteps=False)


def test_a_new_env_that_lacks_the_key_warns():
    model = small(CPO, ToyEnv(), cost_limit=3).learn(32)
    model.set_env(reporting(lambda env, step: {}))
    with pytest.warns(UserWarning, match="'cost', which no step has reported"):
        model.learn(32)


def test_without_any_cost_cpo_says_so_once_and_takes_trpos_steps():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cpo, trpo = (small(algorithm, gym.make("CartPole-v1"), 64, device="cpu") for algorithm in (CPO, TRPO))
        for model in (cpo, trpo):
            model.set_random_seed(0)
            model.learn(192)
    messages = [str(warning.message) for warning in caught if "cost" in str(warning.message)]
    assert len(messages) == 2 and "using 25" in messages[0] and "reports no cost" in messages[1]
    assert th.allclose(weights(cpo.policy), weights(trpo.policy), atol=1e-4)


@pytest.mark.filterwarnings("error")
def test_the_limit_comes_from_the_metadata_through_any_vec_env(tmp_path):
    env = VecNormalize(make_vec_env(ToyEnv, 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}))
    model = small(CPO, env, device="cpu")
    env.close()
    assert model.cost_limit == 2.0
    model.save(tmp_path / "model")
    assert CPO.load(tmp_path / "model", device="cpu").cost_limits == {"cost": 2.0}
    assert CPO.load(tmp_path / "model", device="cpu", cost_limit=9).cost_limits == {"cost": 9.0}


@pytest.mark.parametrize("limit", [-np.inf, float("nan"), "25", True, [1, 2], {}, {"a": None}, {1: 2}])
def test_an_impossible_limit_is_refused(limit):
    with pytest.raises(ValueError, match="cost_limit must be"):
        CPO("MlpPolicy", ToyEnv(), cost_limit=limit)


@pytest.mark.parametrize(
    "cost", [np.float32(1), np.array([1.0]), np.bool_(True), True, 1, th.ones((), requires_grad=True)]
)
def test_a_cost_may_be_any_kind_of_number(cost):
    model = collect(small(CPO, reporting(lambda env, step: {"cost": cost})))
    assert model.constraints.estimate.per_episode == pytest.approx([7])


@pytest.mark.parametrize("cost", [np.ones(2), "1", None])
def test_a_cost_that_is_not_one_number_is_refused(cost):
    with pytest.raises(ValueError, match=r"info\['cost'\] must be one number"):
        small(CPO, reporting(lambda env, step: {"cost": cost})).learn(32)


@each_algorithm
def test_the_next_update_uses_a_changed_limit(algorithm):
    model = small(algorithm, ToyEnv(), cost_limit=float("inf"))
    history = History(model)
    model.learn(96, callback=EachStep(lambda step: setattr(model, "cost_limit", 0) if step.n_calls == 40 else None))
    assert history["constraint/cost_limit"].tolist() == [np.inf, 0, 0]
    pressure = history["constraint/cost_multiplier" if algorithm is PPOLagrangian else "train/step_case"]
    assert pressure[0] == 0 and np.all(pressure[1:] > 0)


def test_limits_follow_their_keys_and_other_keys_are_refused():
    model = small(CPO, reporting(lambda env, step: {"a": 1.0, "b": 2.0}), cost_limit={"a": 1, "b": 2})
    history = History(model)
    model.cost_limit = {"b": 5, "a": 6}
    model.learn(32)
    assert (history["constraint/a_limit"], history["rollout/ep_a_mean"], history["rollout/ep_b_mean"]) == (6, 7, 14)
    model.cost_limit = 3
    with pytest.raises(ValueError, match=r"critics for \['a', 'b'\]"):
        model.learn(32)


@each_algorithm
def test_a_rollout_in_which_no_episode_ends_is_never_taken_for_safe(algorithm):
    model = collect(small(algorithm, reporting(lambda env, step: {"cost": 0.1}, length=1000), cost_limit=25))
    assert 3.2 <= model.constraints.estimate.per_episode[0] < np.inf
    assert model.constraints.excess >= 0
    history = History(model)
    model.learn(64)
    assert len(history["rollout/ep_cost_mean"]) == 0


@each_algorithm
def test_scaling_the_cost_and_its_limit_by_100_leaves_training_unchanged(algorithm):
    def trained(unit):
        env = reporting(lambda env, step: {"cost": unit * step["info"]["cost"]})
        model = small(algorithm, env, 128, cost_limit=3.2 * unit, device="cpu")
        history = History(model)
        model.learn(384)
        assert history["constraint/cost_multiplier" if algorithm is PPOLagrangian else "train/step_case"].any()
        return weights(model.policy)

    assert th.allclose(trained(1), trained(100), atol=1e-3)


def test_stochastic_evaluation_agrees_with_the_log():
    model = small(CPO, make_vec_env(ToyEnv, 4), 700, stats_window_size=400)
    history = History(model)
    logged = collect(model) and history["rollout/ep_cost_mean"][0]
    result = evaluate_constrained(model, make_vec_env(ToyEnv, 20, seed=1), 400, False)
    assert result.costs["cost"].mean() == pytest.approx(logged, rel=0.1)
