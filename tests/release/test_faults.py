"""Real processes die, fill their disk and get Ctrl-C. Training resumes from the last good checkpoint."""

import errno
import multiprocessing
import os
import signal

import pytest
import torch as th
from stable_baselines3.common.callbacks import CheckpointCallback

from tests.contract.case import STEPS, for_cases
from tests.contract.toys import differences, is_finite, state_of

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.skipif(th.cuda.is_available(), reason="autograd cannot run in a fork once CUDA has started")

one_of_each_family = for_cases(lambda case: case.name in ("CPO", "ACERTrust", "DiscreteSAC", "ASAF", "GAIL"))


def exit_code_of(function):
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join(120)
    process.kill()
    return process.exitcode


def assert_resumes(case, path):
    model = case.load(path, case.env())
    before, steps = state_of(model), model.num_timesteps
    after = state_of(model.learn(STEPS, reset_num_timesteps=False))
    assert model.num_timesteps >= steps + STEPS and differences(before, after) and is_finite(after)


@pytest.mark.parametrize("killed", [True, False], ids=["kill", "full_disk"])
@one_of_each_family
def test_a_save_that_stops_halfway_leaves_the_last_checkpoint(case, killed, tmp_path):
    model = case.model().learn(STEPS)
    savers = {tmp_path / "model.zip": model.save}
    if case.replays:
        savers[tmp_path / "buffer.pkl"] = model.save_replay_buffer
    for path, save in savers.items():
        save(path)
        earlier = path.read_bytes()

        def overwrite(path=path, save=save, room=len(earlier) // 2):  # noqa: B008
            model.learn(STEPS, reset_num_timesteps=False)
            # Past this size the kernel either kills the writer, or fails its write as a full disk does.
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL if killed else signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
            try:
                save(path)
            except OSError as error:
                os._exit(error.errno)

        assert exit_code_of(overwrite) == (-signal.SIGXFSZ if killed else errno.EFBIG)
        assert path.read_bytes() == earlier
    assert killed or set(tmp_path.iterdir()) == set(savers)
    assert_resumes(case, tmp_path / "model.zip")


@one_of_each_family
def test_ctrl_c_in_an_update_leaves_a_model_that_saves_and_resumes(case, tmp_path):
    def train():
        def interrupting_schedule(progress_remaining):  # an update asks for its learning rate
            if progress_remaining < 0.4 and os.getpid() == trainer:
                os.kill(trainer, signal.SIGINT)
            return 1e-3

        trainer = os.getpid()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        model = case.model(learning_rate=interrupting_schedule)
        with pytest.raises(KeyboardInterrupt):
            model.learn(STEPS)
        trainer = None  # saving asks the schedule for its values
        model.save(tmp_path / "interrupted")

    assert exit_code_of(train) == 0
    assert_resumes(case, tmp_path / "interrupted")


@one_of_each_family
def test_after_the_env_raises_or_the_newest_file_is_cut_off_the_checkpoint_before_resumes(case, tmp_path):
    def fail(env, step):
        if env.total_steps == 85:
            raise ConnectionError("the simulator died")

    with pytest.raises(ConnectionError):
        case.model(case.env(tamper=fail)).learn(STEPS, callback=CheckpointCallback(40, tmp_path))
    newest = tmp_path / "rl_model_80_steps.zip"
    assert_resumes(case, newest)
    newest.write_bytes(newest.read_bytes()[:-100])
    with pytest.raises(ValueError, match="cut off"):
        case.load(newest)
    assert_resumes(case, tmp_path / "rl_model_40_steps.zip")
