import copy

import gymnasium as gym
import numpy as np
import pytest
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import (
    CallbackList,
    StopTrainingOnNoModelImprovement,
    StopTrainingOnRewardThreshold,
)
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_trust import CPO, TRPO, SoftQ
from sb3_trust.common.callbacks import ConstrainedEvalCallback
from sb3_trust.common.evaluation import evaluate_constrained
from sb3_trust.demos import record_demonstrations
from tests.contract.case import for_cases
from tests.contract.toys import ACTIONS, EachStep, ToyEnv
from tests.core.test_last_step import Reuses, in_processes
from tests.deploy.toys import Masked, Records, shaken


def by_length(length):
    return ToyEnv(length=length, tamper=lambda env, step: step.update(reward=2.0, info={"cost": 1, "heat": env.age}))


def test_each_episodes_return_length_and_costs_stay_together_and_unnormalized():
    lengths = iter([2, 5, 3])
    env = VecNormalize(make_vec_env(lambda: by_length(next(lengths)), 3))
    env.reset()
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
    evaluate_constrained(TRPO("MlpPolicy", env, seed=0, **kwargs), env, 1, deterministic=False)
    assert np.array_equal(actions[2], actions[3]) and not np.array_equal(actions[3], actions[4])


def far_from_zero():
    return ToyEnv(gym.spaces.Box(100, 300, (3,)), "box")


def moments(normalizer):
    return copy.deepcopy([vars(normalizer.obs_rms), vars(normalizer.ret_rms), normalizer.training])


@pytest.mark.parametrize("route", ["raw env", "new VecNormalize", "loaded without env", "loaded with new statistics"])
def test_a_model_sees_observations_under_its_own_statistics(route, tmp_path):
    normalizer = VecNormalize(make_vec_env(far_from_zero, 2, seed=0), clip_obs=1.2)
    model = TRPO("MlpPolicy", normalizer, n_steps=16, batch_size=16, seed=0).learn(32)
    if route.startswith("loaded"):
        model.save(tmp_path / "model")
        model = TRPO.load(tmp_path / "model", VecNormalize(make_vec_env(far_from_zero)) if "new" in route else None)
    env = Records(far_from_zero())
    evaluate_constrained(model, VecNormalize(DummyVecEnv([lambda: env])) if "Vec" in route else env, 2, True)
    expected = model.predict(normalizer.normalize_obs(np.array(env.observations)), deterministic=True)[0]
    np.testing.assert_allclose(env.actions, expected, atol=1e-6)


def test_no_statistics_move_even_on_the_training_env_or_after_an_error():
    env = VecNormalize(make_vec_env(far_from_zero, 2, seed=0))
    model = TRPO("MlpPolicy", env, n_steps=16, batch_size=16).learn(32)
    before = moments(env)
    evaluate_constrained(model, env, 4)
    with pytest.raises(ZeroDivisionError):
        evaluate_constrained(lambda obs: 1 / 0, env)
    np.testing.assert_equal(moments(env), before)


def test_frames_that_were_stacked_after_normalising_need_the_same_wrappers():
    def stacked(env):
        return VecFrameStack(VecNormalize(DummyVecEnv([lambda: env])), 2)

    model = TRPO("MlpPolicy", stacked(far_from_zero()), n_steps=16, batch_size=16).learn(16)
    env = Records(far_from_zero())
    evaluate_constrained(model, stacked(env), 1, deterministic=True)
    frames = model.get_vec_normalize_env().normalize_obs(np.array(env.observations[:2]))
    np.testing.assert_allclose(env.actions[1], model.predict(frames.ravel(), deterministic=True)[0], atol=1e-6)
    with pytest.raises(ValueError, match="Wrap the env as in training"):
        evaluate_constrained(model, VecFrameStack(make_vec_env(far_from_zero), 2))


def test_statistics_that_nobody_has_loaded_give_a_warning():
    with pytest.warns(UserWarning, match="VecNormalize.load"):
        evaluate_constrained(PPO("MlpPolicy", ToyEnv()), VecNormalize(make_vec_env(ToyEnv)), 1)


def test_returns_are_raw_without_a_monitor_too():
    env = VecNormalize(DummyVecEnv([lambda: by_length(3)]), norm_obs=False)
    assert evaluate_constrained(lambda obs: 0, env, 2).rewards.tolist() == [6, 6]


@pytest.mark.parametrize("action", ACTIONS)
def test_the_fast_route_acts_as_predict_does_and_gives_way_to_an_overridden_one(action):
    model = shaken(TRPO("MlpPolicy", ToyEnv(action=action), seed=0))
    env = Records(ToyEnv(action=action))
    evaluate_constrained(model, env, 2, deterministic=True)
    np.testing.assert_allclose(env.actions, model.predict(np.array(env.observations), deterministic=True)[0], atol=1e-5)
    model.predict = lambda obs, **_: (np.zeros((1, *env.action_space.shape), int), None)
    evaluate_constrained(model, env, 1)
    assert not np.any(env.actions[-7:])


def test_a_function_gets_one_observation_at_a_time():
    envs = [Records(ToyEnv("dict")) for _ in range(2)]
    evaluate_constrained(lambda obs: obs["room"], DummyVecEnv([lambda env=env: env for env in envs]), 2)
    assert all(env.actions == [obs["room"] for obs in env.observations] for env in envs)
    assert evaluate_constrained(lambda obs: [0, 1], "sb3_trust/PointCircle-v0", 1).costs["cost"] == [63]


@pytest.mark.parametrize("returned", [None, [0, 1], 0.5, np.nan, "left"])
def test_a_function_that_returns_no_action_is_named(returned):
    with pytest.raises(ValueError, match=r"not one action of Discrete\(3\)"):
        evaluate_constrained(lambda obs: returned, ToyEnv())


class Counts:
    """Its action is the number of steps since its reset."""

    age = 0

    def reset(self):
        self.age = 0

    def __call__(self, obs):
        self.age += 1
        return self.age % 3

    def act(self, obs):
        return self(obs)


class CountsInPredict(Counts):
    def predict(self, obs, **options):
        return np.full(len(obs), self(obs)), None


@pytest.mark.parametrize("controller", [Counts(), Counts().act, CountsInPredict()], ids=["object", "method", "predict"])
def test_a_controller_is_reset_and_sees_one_episode_at_a_time(controller):
    envs = [Records(ToyEnv(length=length)) for length in (2, 4)]
    evaluate_constrained(controller, DummyVecEnv([lambda env=env: env for env in envs]), 4)
    assert [env.actions for env in envs] == [[1, 2] * 2, [1, 2, 0, 1] * 2]


def test_a_rule_that_the_env_offers_does_not_reset_the_env():
    class OffersRule(ToyEnv):
        n_resets = 0

        def reset(self, **options):
            self.n_resets += 1
            return super().reset(**options)

        def rule(self, obs):
            return 0

    env = OffersRule()
    evaluate_constrained(env.rule, env, 3)
    assert env.n_resets == 3


def test_a_recurrent_policys_state_is_carried_and_cleared_for_each_env():
    model = shaken(RecurrentPPO("MlpLstmPolicy", ToyEnv(action="box"), policy_kwargs={"lstm_hidden_size": 8}, seed=0))
    envs = [Records(ToyEnv(action="box", length=length)) for length in (2, 5)]
    evaluate_constrained(model, DummyVecEnv([lambda env=env: env for env in envs]), 4)
    for env, length in zip(envs, (2, 5), strict=True):
        state = None
        for step, obs in enumerate(env.observations):
            action, state = model.predict(obs, state if step % length else None, deterministic=True)
            np.testing.assert_allclose(env.actions[step], action, atol=1e-6)


def test_the_fast_route_gives_way_to_a_policy_with_a_state():
    class Remembers(ActorCriticPolicy):
        def predict(self, observation, state=None, episode_start=None, deterministic=False):
            state = (np.ones(1, int) if state is None else state[0] + 1,)
            return state[0] % 3, state

    env = Records(ToyEnv(length=4))
    evaluate_constrained(TRPO(Remembers, ToyEnv()), env, 1)
    assert env.actions == [1, 2, 0, 1]


def test_a_controllers_actions_are_clipped_in_evaluation_as_in_recording():
    evaluated, recorded = Records(ToyEnv(action="box")), Records(ToyEnv(action="box"))
    evaluate_constrained(lambda obs: [99, -99], evaluated, 1)
    record_demonstrations(lambda obs: [99, -99], recorded, 1)
    corner = [evaluated.action_space.high[0], evaluated.action_space.low[1]]
    assert np.array_equal(evaluated.actions, recorded.actions) and evaluated.actions[0].tolist() == corner


def test_a_models_nan_action_is_not_taken_for_a_cheap_one():
    model = TRPO("MlpPolicy", ToyEnv(action="box"))
    model.policy.action_net.bias.data[0] = np.nan
    with pytest.raises(ValueError, match="action is NaN"):
        evaluate_constrained(model, ToyEnv(action="box"))


def test_a_nan_observation_is_not_taken_for_a_cheap_episode():
    env = ToyEnv(tamper=lambda env, step: step.update(obs=np.full(3, np.nan)))
    with pytest.raises(ValueError, match="NaN or an infinity in an observation"):
        evaluate_constrained(TRPO("MlpPolicy", ToyEnv()), env)


@for_cases(lambda case: case.takes("use_masking") and "discrete" in case.actions)
def test_a_model_that_trains_with_masks_is_evaluated_with_them(case):
    model = case.model(Masked(), like=Masked(), use_masking=True)
    assert not evaluate_constrained(model, make_vec_env(Masked, 2), 4).costs["cost"].any()


def test_masks_reach_only_the_policies_that_use_them():
    def cost(policy):
        return evaluate_constrained(policy, Masked(), 3).costs["cost"].sum()

    assert (
        cost(lambda obs, action_masks: action_masks.argmax())
        == cost(SoftQ("MlpPolicy", Masked(), use_masking=True))
        == 0
    )
    assert cost(TRPO("MlpPolicy", Masked(), seed=0)) > 0


@pytest.mark.parametrize("make", [Reuses, lambda: make_vec_env(Reuses, 2), lambda: in_processes(Reuses, 2)])
def test_the_last_steps_cost_counts_in_an_env_that_reuses_its_info(make):
    assert evaluate_constrained(lambda obs: 0, make(), 3).costs["cost"].tolist() == [1, 1, 1]


class EndsEveryThreeSteps(gym.Wrapper):
    """With `lives`, a reset goes on with the inner episode until that ends, as Atari's life wrapper does."""

    def __init__(self, env, lives):
        super().__init__(env)
        self.lives, self.is_over = lives, True

    def reset(self, **kwargs):
        return (self.unwrapped.obs, {}) if self.lives and not self.is_over else self.env.reset(**kwargs)

    def step(self, action):
        assert self.unwrapped.total_steps < 100
        obs, reward, _, self.is_over, info = self.env.step(action)
        return obs, reward, self.unwrapped.age % 3 == 0, self.is_over, info


@pytest.mark.parametrize(
    ("wrap", "length"),
    [
        (lambda env: gym.wrappers.TimeLimit(EndsEveryThreeSteps(env, False), 2), 2),
        (lambda env: EndsEveryThreeSteps(env, False), 3),
        (lambda env: EndsEveryThreeSteps(env, True), 8),
    ],
)
def test_a_wrapper_around_the_monitor_ends_an_episode_unless_it_only_ends_a_life(wrap, length):
    result = evaluate_constrained(lambda obs: 0, wrap(Monitor(by_length(8))), 2)
    assert result.lengths.tolist() == result.costs["cost"].tolist() == [length] * 2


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
    assert callback.deterministic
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


@pytest.mark.parametrize(("min_evals", "wrap"), [(0, lambda stop: stop), (5, lambda stop: CallbackList([stop]))])
def test_a_falling_violation_counts_as_an_improvement(min_evals, wrap):
    env = scripted([(0, cost) for cost in [9, 8, 8, 7, 6, 6, 6, 5]])
    stop = wrap(StopTrainingOnNoModelImprovement(1, min_evals))
    callback = ConstrainedEvalCallback(env, None, stop, n_eval_episodes=1, eval_freq=1, cost_limit=1)
    assert PPO("MlpPolicy", ToyEnv()).learn(100, callback=callback).num_timesteps == 7


def test_the_best_models_statistics_are_saved_beside_it(tmp_path):
    env = VecNormalize(make_vec_env(ToyEnv))
    counts = []
    watch = EachStep(lambda step: counts.append(env.obs_rms.count))
    outcomes = scripted([(0, 0), (5, 0), (1, 0)])
    callback = ConstrainedEvalCallback(outcomes, watch, None, 1, 1, best_model_save_path=tmp_path)
    CPO("MlpPolicy", env, n_steps=3).learn(3, callback=callback)
    saved = VecNormalize.load(tmp_path / "best_model_vecnormalize.pkl", make_vec_env(ToyEnv))
    assert saved.training and saved.obs_rms.count == counts[-1] < env.obs_rms.count
