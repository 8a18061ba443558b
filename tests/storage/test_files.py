"""One kind of file never replaces another, and `load` ignores no keyword."""

import io
import itertools

import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_trust import DiscreteSAC, export_onnx
from sb3_trust.storage.objects import save_object
from tests.contract.case import for_cases
from tests.contract.toys import ToyEnv


@pytest.fixture(scope="module")
def model():
    return DiscreteSAC("MlpPolicy", VecNormalize(make_vec_env(ToyEnv)), buffer_size=50).learn(8)


def test_a_name_with_a_number_at_its_end_gets_each_kinds_suffix(model, tmp_path):
    name = tmp_path / "limit0.05"
    name.write_bytes(b"what an earlier release saved under this name")
    model.save(name)
    model.save_replay_buffer(name)
    assert {path.name for path in tmp_path.iterdir()} == {"limit0.05", "limit0.05.zip", "limit0.05.pkl"}
    DiscreteSAC.load(name).load_replay_buffer(name)
    (tmp_path / "limit0.05.zip").replace(name)
    assert DiscreteSAC.load(name).num_timesteps == 8


def test_only_a_file_of_the_same_kind_is_replaced(model, tmp_path):
    pytest.importorskip("onnx")
    export_onnx(model, tmp_path / "policy.onnx")
    writers = [model.save, model.save_replay_buffer, lambda path: save_object(model.get_vec_normalize_env(), path)]
    for number, (first, second) in enumerate(itertools.product([None, *writers], writers)):
        path = tmp_path / ("policy.onnx" if first is None else f"run.v{number}")
        if first is not None:
            first(path)
        earlier = path.read_bytes()
        if first == second:
            second(path)
        else:
            with pytest.raises(ValueError, match="would be lost"):
                second(path)
            assert path.read_bytes() == earlier


@for_cases()
def test_load_refuses_a_name_that_the_model_does_not_have(case):
    case.model().save(file := io.BytesIO())
    with pytest.raises(ValueError, match=r"cannot change learning_rat\b.*Did you mean learning_rate"):
        case.load(file, learning_rat=0.1)
    loaded = case.load(file, learning_rate=0.125, stats_window_size=7)
    assert (loaded.lr_schedule(1), loaded._stats_window_size) == (0.125, 7)
