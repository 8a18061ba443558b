"""What is saved comes back the same, and a failed save loses nothing."""

import json
import os
import shutil

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sb3_trust.demos import Demonstrations, load_demonstrations, writing
from tests.demos.samples import DATA, SHARD, assert_same_episodes, episodes, read_table

SHAPES = st.lists(st.integers(1, 3), max_size=3)
DTYPES = st.sampled_from([np.float16, np.float32, np.float64, np.uint8, np.int8, np.int64, bool])
ENDS = st.tuples(st.integers(1, 4), st.booleans(), st.sampled_from([None, True, False]), st.booleans())


@given(SHAPES, DTYPES, SHAPES, DTYPES, st.lists(ENDS, min_size=1, max_size=4), st.booleans(), st.booleans())
def test_round_trip(tmp_path_factory, obs_shape, obs_dtype, act_shape, act_dtype, ends, as_dict, with_rewards):
    rng = np.random.default_rng(0)

    def episode(length, terminal, truncated, has_final_obs):
        obs = (9 * rng.random((length + 1, *obs_shape))).astype(obs_dtype)
        return {
            "obs": {"z": obs, "a.b": np.arange(length + 1)} if as_dict else obs,
            "acts": (9 * rng.random((length, *act_shape))).astype(act_dtype),
            "rews": rng.random(length) if with_rewards else None,
            **{"terminal": terminal, "truncated": truncated, "has_final_obs": has_final_obs},
        }

    saved, path = Demonstrations(episode(*end) for end in ends), tmp_path_factory.mktemp("set") / "new" / "folder"
    saved.save(path)
    assert_same_episodes(load_demonstrations(path), saved)


@pytest.mark.parametrize("name", ["cartpole_expert", "image_uint8", "pendulum_expert", "cartpole_no_rewards"])
def test_the_table_equals_the_one_that_imitation_wrote(tmp_path, name):
    load_demonstrations(DATA / name).save(tmp_path)
    assert pa.ipc.open_stream((tmp_path / SHARD).read_bytes()).read_all().equals(read_table(name))


@pytest.mark.parametrize("max_list_values", [2**31 - 1, 30])
def test_a_set_too_large_for_one_batch_or_for_32_bit_offsets_is_saved_whole(tmp_path, monkeypatch, max_list_values):
    monkeypatch.setattr(writing, "_BATCH_VALUES", 20)
    monkeypatch.setattr(writing, "_MAX_LIST_VALUES", max_list_values)
    saved = Demonstrations(episodes([3, 5, 2, 9, 1, 1]))
    saved.save(tmp_path)
    assert len(list(pa.ipc.open_stream((tmp_path / SHARD).read_bytes()))) > 2
    assert_same_episodes(load_demonstrations(tmp_path), saved)


def earlier_set(folder, shard_name):
    shutil.copytree(DATA / "cartpole_fragment", folder)
    (folder / SHARD).rename(folder / shard_name)
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": shard_name}]}))
    (folder / "notes.txt").write_text("mine")
    return load_demonstrations(folder)


@pytest.mark.parametrize("shard_name", [SHARD, "other.arrow"])
def test_saving_replaces_the_earlier_set_and_keeps_other_files(tmp_path, shard_name):
    earlier = earlier_set(tmp_path / "set", shard_name)
    earlier[:1].save(tmp_path / "set")
    assert_same_episodes(load_demonstrations(tmp_path / "set"), earlier[:1])
    assert sorted(os.listdir(tmp_path / "set")) == [SHARD, "dataset_info.json", "notes.txt", "state.json"]


@pytest.mark.parametrize("shard_name", [SHARD, "other.arrow"])
@pytest.mark.parametrize("call", ["fsync", "replace"])
@pytest.mark.parametrize("fails_at", [0, 1, 2])
def test_a_failure_at_any_point_leaves_a_whole_set(tmp_path, monkeypatch, shard_name, call, fails_at):
    earlier, new = earlier_set(tmp_path / "set", shard_name), Demonstrations(episodes())
    real, calls = getattr(os, call), iter(range(9))

    def failing(*args):
        if next(calls) == fails_at:
            raise OSError("No space left on device")
        real(*args)

    monkeypatch.setattr(os, call, failing)
    with pytest.raises(OSError, match="No space"):
        new.save(tmp_path / "set")
    switched = (shard_name, fails_at) == (SHARD, 2)
    assert_same_episodes(load_demonstrations(tmp_path / "set"), new if switched else earlier)
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize(("file", "target"), [("old.npz", "old.npz"), ("state.json", "")])
def test_saving_refuses_to_overwrite_what_is_not_a_dataset(tmp_path, file, target):
    (tmp_path / file).write_text("{}")
    with pytest.raises(FileExistsError, match="another path"):
        Demonstrations(episodes()).save(tmp_path / target)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(file, "{}")]


def test_costs_and_masks_are_saved_even_where_only_some_episodes_have_them(tmp_path):
    first, second, third = episodes()
    saved = Demonstrations(
        [{**first, "costs": [0.1, 0, 2]}, second, {**third, "costs": {"a": [1, 2]}, "action_masks": [[1, 1], [0, 1]]}]
    )
    assert saved[0].costs["cost"].tolist() == [0.1, 0, 2]
    saved.save(tmp_path)
    assert_same_episodes(load_demonstrations(tmp_path), saved)


def test_the_same_demonstrations_give_the_same_bytes_and_others_another_fingerprint(tmp_path):
    def saved(seed):
        Demonstrations(episodes(seed=seed)).save(tmp_path)
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    assert saved(0) == saved(0)
    assert saved(0)["state.json"] != saved(1)["state.json"]
