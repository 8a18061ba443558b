"""A saved model holds all that training needs, and a failed save or a bad file loses nothing."""

import io
import json
import threading
import zipfile

import numpy as np
import pytest
import torch as th
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env

from tests.contract.case import STEPS, all_cases, for_cases
from tests.contract.toys import differences, is_finite, state_of


@pytest.mark.short
@for_cases()
def test_a_model_loads_without_an_env_and_predicts_alike(case, tmp_path):
    # A NumPy scalar in the optimizer's state is what torch refuses to load.
    model = case.model(learning_rate=lambda progress: np.float64(1e-3)).learn(STEPS)
    model.save(tmp_path / "model")
    loaded = case.load(tmp_path / "model")
    assert not differences(state_of(model), state_of(loaded))
    observations = np.random.default_rng(0).uniform(-1, 1, (20, 3)).astype(np.float32)
    assert np.array_equal(*(each.predict(observations, deterministic=True)[0] for each in (model, loaded)))


@pytest.mark.short
@for_cases()
def test_a_loaded_model_trains_on_exactly_as_the_original(case, tmp_path):
    model = case.model(device="cpu").learn(STEPS)
    steps = model.num_timesteps
    model.save(tmp_path / "model")
    loaded = case.load(tmp_path / "model", case.env(), device="cpu")
    if getattr(model, "replay_buffer", None) is not None:
        model.save_replay_buffer(tmp_path / "buffer")
        loaded.load_replay_buffer(tmp_path / "buffer")
    for each in (model, loaded):
        each.set_env(case.env())
        each.set_random_seed(5)
        each.learn(STEPS, reset_num_timesteps=False)
    assert loaded.num_timesteps == model.num_timesteps >= steps + STEPS
    assert not differences(state_of(model), state_of(loaded))


@for_cases()
def test_training_resumes_from_a_stream_without_the_buffer_and_on_the_other_path(case):
    stream = io.BytesIO()
    case.model().learn(STEPS).save(stream)
    loaded = case.load(stream, case.env(), **({"fast_path": False} if case.takes("fast_path") else {}))
    before = state_of(loaded)
    after = state_of(loaded.learn(STEPS, reset_num_timesteps=False))
    assert differences(before, after) and is_finite(after)


@for_cases(lambda case: "Distral" not in case.name)  # its envs are its tasks, whose count is fixed
def test_training_resumes_on_another_number_of_envs(case, tmp_path):
    model = case.model().learn(STEPS)
    model.save(tmp_path / "model")
    loaded = case.load(tmp_path / "model", make_vec_env(case.env, 2)).learn(2 * STEPS, reset_num_timesteps=False)
    assert loaded.num_timesteps >= model.num_timesteps + 2 * STEPS
    assert differences(state_of(model), state_of(loaded))


@for_cases()
def test_a_failed_save_leaves_the_earlier_file_whole(case, tmp_path):
    model, path = case.model(), tmp_path / "model.zip"
    model.save(path)
    earlier = path.read_bytes()
    model.unpicklable = threading.Lock()
    with pytest.raises(TypeError, match="pickle"):
        model.save(path)
    assert path.read_bytes() == earlier
    assert list(tmp_path.iterdir()) == [path]


@for_cases()
def test_a_bad_file_gives_an_error_that_says_what_is_wrong(case, tmp_path):
    path = tmp_path / "model.zip"

    def assert_refused(message):
        with pytest.raises(ValueError, match=message):
            case.load(path)

    other = next(other for other in all_cases() if other.algorithm is not case.algorithm)
    other.model().save(path)
    assert_refused(f"another algorithm, {other.algorithm.__name__},")
    A2C("MlpPolicy", case.env()).save(path)
    assert_refused("not saved by sb3_trust")

    case.model().save(path)
    whole = path.read_bytes()
    middle = len(whole) // 2
    for damaged in (b"", whole[:middle], whole[:middle] + b"\xa5" * 400 + whole[middle + 400 :]):
        path.write_bytes(damaged)
        assert_refused("damaged")

    with zipfile.ZipFile(io.BytesIO(whole)) as source, zipfile.ZipFile(path, "w") as newer:
        stamp = json.loads(source.read("sb3_trust.json"))
        assert stamp["algorithm"] == case.algorithm.__name__
        newer.writestr("sb3_trust.json", json.dumps(stamp | {"format_version": stamp["format_version"] + 1}))
    assert_refused("newer format")


@for_cases()
def test_a_compiled_policy_trains_and_its_file_loads(case, tmp_path):
    model = case.model()
    before = th.nn.utils.parameters_to_vector(model.policy.parameters())
    model.policy = th.compile(model.policy, backend="eager")
    model.learn(STEPS).save(tmp_path / "model")
    trained = th.nn.utils.parameters_to_vector(model.policy.parameters())
    assert not trained.equal(before)
    assert trained.equal(th.nn.utils.parameters_to_vector(case.load(tmp_path / "model").policy.parameters()))
