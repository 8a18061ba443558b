"""SB3's callbacks and loggers work unchanged."""

import numpy as np
import pytest
from stable_baselines3.common.callbacks import (
    CheckpointCallback,
    EvalCallback,
    StopTrainingOnMaxEpisodes,
    StopTrainingOnRewardThreshold,
)
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor

from tests.contract.case import STEPS, for_cases
from tests.contract.toys import EachStep


@pytest.mark.short
@for_cases()
def test_evaluation_and_checkpoints_save_models_that_load(case, tmp_path):
    evaluation = EvalCallback(
        Monitor(case.env()), n_eval_episodes=1, eval_freq=5, best_model_save_path=tmp_path, verbose=0
    )
    go_on_until_saved = EachStep(lambda callback: callback.n_calls < 6)
    checkpoints = CheckpointCallback(5, tmp_path, save_replay_buffer=True)
    case.model().learn(10 * STEPS, callback=[evaluation, checkpoints, go_on_until_saved])
    assert np.isfinite(evaluation.best_mean_reward)
    (checkpoint,) = tmp_path.glob("rl_model_*_steps.zip")
    for path in (tmp_path / "best_model.zip", checkpoint):
        assert isinstance(case.load(path), case.algorithm)
    assert not case.replays or list(tmp_path.glob("rl_model_replay_buffer_*.pkl"))


@for_cases()
def test_a_reward_threshold_stops_training(case):
    stop = StopTrainingOnRewardThreshold(-1e9)
    callback = EvalCallback(Monitor(case.env()), stop, n_eval_episodes=1, eval_freq=2, verbose=0)
    case.model().learn(100_000, callback=callback)
    assert callback.n_calls == 2


@for_cases(lambda case: case.steps_env)
def test_a_count_of_episodes_stops_training(case):
    assert case.model().learn(100_000, callback=StopTrainingOnMaxEpisodes(3)).num_timesteps == 3 * 7


@pytest.mark.short
@for_cases(lambda case: case.steps_env)
def test_callbacks_find_the_step_in_their_locals(case):
    env, seen = case.env(), []
    model = case.model(env)

    def check(callback):
        step = callback.locals
        assert callback.model is model
        assert (step["total_timesteps"], step["tb_log_name"]) == (STEPS, case.algorithm.__name__)
        assert len(step["actions"]) == len(step["rewards"]) == len(step["infos"]) == 1
        assert step["dones"][0] == (callback.n_calls % 7 == 0)
        assert np.array_equal(step["new_obs"][0], env.obs)
        seen.append(callback.num_timesteps)

    model.learn(STEPS, callback=EachStep(check))
    assert seen == list(range(1, env.total_steps + 1))


@for_cases()
def test_the_progress_bar_and_tensorboard_work(case, tmp_path):
    case.model(tensorboard_log=str(tmp_path)).learn(STEPS, progress_bar=True)
    assert list(tmp_path.glob(f"{case.algorithm.__name__}_1/events.*"))


@for_cases(lambda case: case.steps_env)
def test_the_logs_hold_the_true_return(case, tmp_path):
    model = case.model(case.env(tamper=lambda env, step: step.update(reward=2.0)))
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(STEPS, log_interval=1)
    table = np.genfromtxt(tmp_path / "progress.csv", delimiter=",", names=True, deletechars="", ndmin=1)
    assert np.nanmax(table["rollout/ep_rew_mean"]) == np.nanmin(table["rollout/ep_rew_mean"]) == 14
    assert any(name.startswith("train/") for name in table.dtype.names)


@for_cases()
def test_a_schedule_never_sees_progress_below_zero(case):
    seen = []
    case.model(learning_rate=lambda progress: seen.append(progress) or 1e-3).learn(STEPS - 3)
    assert 0 <= min(seen) < 1


@for_cases()
def test_a_callback_may_write_the_logs_between_updates(case, tmp_path):
    from stable_baselines3.common.callbacks import LogEveryNTimesteps  # the oldest SB3 has none

    model = case.model()
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(STEPS, LogEveryNTimesteps(16), log_interval=None)
    steps = np.genfromtxt(tmp_path / "progress.csv", delimiter=",", names=True)["timetotal_timesteps"]
    assert steps.tolist()[:6] == list(range(16, STEPS + 1, 16))
