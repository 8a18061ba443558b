"""The contract, as far as it applies to an algorithm that never runs its env and may end with the clone."""

import io
import zipfile

import pytest
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_trust import CPO, OfflineCPO
from sb3_trust.demos import record_demonstrations
from sb3_trust.envs import History
from tests.contract import test_callbacks, test_changes, test_episodes, test_guards, test_saving, test_spaces
from tests.contract.case import STEPS
from tests.contract.toys import EachStep, ToyEnv, differences, policy_for
from tests.offline.case import CASE

pytestmark = [pytest.mark.usefixtures("hasty"), pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.mark.parametrize(
    "check",
    [
        test_callbacks.test_evaluation_and_checkpoints_save_models_that_load,
        test_callbacks.test_the_progress_bar_and_tensorboard_work,
        test_saving.test_a_model_loads_without_an_env_and_predicts_alike,
        test_saving.test_a_failed_save_leaves_the_earlier_file_whole,
        test_saving.test_a_bad_file_gives_an_error_that_says_what_is_wrong,
    ],
)
def test_the_contract_on_files(check, tmp_path):
    check(CASE, tmp_path)


@pytest.mark.parametrize(
    "check",
    [
        test_callbacks.test_a_reward_threshold_stops_training,
        test_callbacks.test_a_schedule_never_sees_progress_below_zero,
        test_changes.test_a_deep_copy_trains_on_as_the_original_does_and_leaves_it_alone,
        test_changes.test_a_loaded_model_can_be_pickled,
        test_episodes.test_the_same_seed_gives_the_same_weights,
        test_episodes.test_no_global_setting_changes,
        test_guards.test_an_impossible_hyperparameter_raises_an_error_that_names_it,
        test_spaces.test_discrete_spaces_that_do_not_start_at_zero_are_refused,
        test_spaces.test_policy_kwargs_shape_the_network,
        test_spaces.test_it_learns_on_the_plain_path,
    ],
)
def test_the_contract(check):
    check(CASE)


@pytest.mark.parametrize(
    ("observation", "action"),
    [("box_2d_float64", "box_2d"), ("discrete", "box"), ("multi_discrete", "discrete"), ("dict", "box")],
)
def test_it_simulates_each_kind_of_space_and_never_runs_its_env(observation, action):
    env = ToyEnv(observation, action)
    env.reset = env.step = None
    model = CASE.model(env, policy_for(observation), like=env).learn(STEPS)
    simulator = model.simulator
    obs, _ = simulator.reset(seed=0)
    for _ in range(7):
        obs, _, terminated, truncated, info = simulator.step(model.predict(obs)[0])
        assert env.observation_space.contains(obs)
    assert (terminated, truncated, list(info)) == (False, True, ["cost", "unknown"])


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda: ToyEnv("image"), "images"),
        (lambda: ToyEnv(action="multi_binary"), "only supports"),
        (lambda: History(ToyEnv()), "History"),
        (lambda: VecNormalize(DummyVecEnv([ToyEnv])), "VecNormalize"),
    ],
)
def test_an_env_that_it_cannot_stand_in_for_is_refused(env, message):
    with pytest.raises((ValueError, AssertionError), match=message):
        OfflineCPO("MlpPolicy", env())


def test_the_zip_holds_the_simulator_and_the_estimate_but_no_function():
    model = CASE.model(reward_fn=lambda obs, action, next_obs, info: float(action)).learn(STEPS)
    model.save(file := io.BytesIO())
    assert b"reward_fn" not in zipfile.ZipFile(file).read("data")
    loaded = OfflineCPO.load(file, reward_fn=model.reward_fn)
    assert isinstance(loaded, CPO) and str(loaded.estimate) == str(model.estimate)
    (first,), (second,) = (
        record_demonstrations(each, each.simulator, 1, deterministic=True, seed=0) for each in (model, loaded)
    )
    assert (first.obs.tolist(), first.rews.tolist()) == (second.obs.tolist(), second.rews.tolist())
    assert OfflineCPO.load(file).learn(STEPS, reset_num_timesteps=False).num_timesteps > model.num_timesteps


def test_short_calls_go_on_from_where_cpo_stood_and_only_new_logs_are_fitted_anew():
    model = CASE.model().learn(1)
    plant, frontier, seen = model._learnt.plant, model._learnt.frontier, []
    assert not model.estimate.improved and differences(frontier, model.policy.state_dict())
    model.set_demonstrations(CASE.data()["demonstrations"])
    model.learn(1, EachStep(lambda callback: seen.append(differences(frontier, callback.model.policy.state_dict()))))
    assert seen[0] == [] and model._learnt.plant is plant
    model.set_demonstrations(CASE.data()["demonstrations"][1:])
    assert model.learn(1)._learnt.plant is not plant


def test_after_ctrl_c_the_policy_is_one_that_the_estimate_describes_and_a_checkpoint_has_none(tmp_path):
    def interrupt(callback):
        if callback.n_calls == 5:
            raise KeyboardInterrupt

    model = CASE.model().learn(0)
    clone = {k: v.clone() for k, v in model.policy.state_dict().items()}
    with pytest.raises(KeyboardInterrupt):
        model.learn(1000, [CheckpointCallback(4, tmp_path), EachStep(interrupt)])
    assert bool(differences(clone, model.policy.state_dict())) == model.estimate.improved
    assert OfflineCPO.load(next(tmp_path.iterdir())).estimate is None
