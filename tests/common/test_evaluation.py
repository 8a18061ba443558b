import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecNormalize

from sb3_trust import CPO, TRPO
from sb3_trust.common.callbacks import ConstrainedEvalCallback
from sb3_trust.common.evaluation import evaluate_constrained
from tests.contract.toys import EachStep, ToyEnv


def by_length(length):
    return ToyEnv(length=length, tamper=lambda env, step: step.update(reward=2.0, info={"cost": 1, "heat": env.age}))


def test_each_episodes_return_length_and_costs_stay_together_and_unnormalized():
    lengths = iter([2, 5, 3])
    env = VecNormalize(make_vec_env(lambda: by_length(next(lengths)), 3))
    result = evaluate_constrained(PPO("MlpPolicy", ToyEnv()), env, 7, cost_keys=["cost", "heat"])
    assert sorted(result.lengths) == [2, 2, 3, 3, 3, 5, 5]
    assert np.array_equal(result.rewards, 2 * result.lengths)
    assert np.array_equal(result.costs["cost"], result.lengths)
    assert np.array_equal(result.costs["heat"], result.lengths * (result.lengths + 1) / 2)


def test_the_keys_default_to_the_models_and_a_missing_one_warns():
    model = CPO("MlpPolicy", by_length(3), cost_limit={"heat": 1})
    assert list(evaluate_constrained(model, by_length(3), 1).costs) == ["heat"]
    with pytest.warns(UserWarning, match=r"'heat', which no step has reported \(seen: 'cost'\)"):
        assert evaluate_constrained(model, ToyEnv(), 2).costs["heat"].tolist() == [0, 0]


def test_a_gsde_policy_is_evaluated_with_fresh_noise():
    def same_state(env, step):
        step.update(obs=np.ones(3, np.float32))

    actions = []
    env = ToyEnv(action="box_2d", tamper=same_state)
    step = env.step
    env.step = lambda action: actions.append(action.copy()) or step(action)
    kwargs = {"use_sde": True, "sde_sample_freq": 2, "policy_kwargs": {"log_std_init": -4}}
    evaluate_constrained(TRPO("MlpPolicy", env, seed=0, **kwargs), env, 1)
    assert np.array_equal(actions[2], actions[3]) and not np.array_equal(actions[3], actions[4])


def scripted(outcomes):
    """An env whose one-step episodes have these returns and costs, in turn."""

    def play(env, step):
        reward, cost = outcomes[env.total_steps - 1]
        step.update(reward=reward, info={"cost": cost})

    return Monitor(ToyEnv(length=1, tamper=play))


def test_the_best_model_is_the_best_within_the_limit_or_else_the_least_violating(tmp_path):
    outcomes = [(9, 8), (10, 9), (1, 5), (2, 2), (50, 2.5), (3, 1), (2.5, 0)]
    bests = []
    on_best = EachStep(lambda step: bests.append((step.num_timesteps, step.parent.best_mean_reward)))
    paths = {"log_path": tmp_path, "best_model_save_path": tmp_path}
    callback = ConstrainedEvalCallback(scripted(outcomes), on_best, n_eval_episodes=1, eval_freq=1, **paths)
    CPO("MlpPolicy", ToyEnv(), n_steps=7).learn(7, callback=callback)
    assert not callback.deterministic
    assert bests == [(1, -np.inf), (3, -np.inf), (4, 2), (6, 3)]
    assert CPO.load(tmp_path / "best_model").num_timesteps == 6
    with np.load(tmp_path / "evaluations.npz") as saved:
        assert np.array_equal(np.hstack([saved["results"], saved["costs_cost"]]), outcomes)


def test_a_reward_threshold_never_stops_at_an_unsafe_model():
    env, stop = scripted([(100, 5), (100, 1)]), StopTrainingOnRewardThreshold(50)
    callback = ConstrainedEvalCallback(env, stop, n_eval_episodes=1, eval_freq=1, cost_limit=3)
    assert PPO("MlpPolicy", ToyEnv()).learn(100, callback=callback).num_timesteps == 2


def test_a_tighter_limit_unseats_a_best_model_that_breaks_it():
    model = CPO("MlpPolicy", ToyEnv(), n_steps=2, cost_limit=10)
    tighten = EachStep(lambda step: setattr(model, "cost_limit", 3))
    callback = ConstrainedEvalCallback(scripted([(9, 8), (1, 2)]), None, tighten, n_eval_episodes=1, eval_freq=1)
    model.learn(2, callback=callback)
    assert callback.best_mean_reward == 1
