"""Every format gives the counts and sums that its writer reported."""

import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

from sb3_trust.demos import load_demonstrations
from tests.demos.samples import DATA, MANIFEST, SHARD, assert_same_episodes, episodes, read_table, write_stream


@pytest.mark.parametrize("name", MANIFEST)
def test_sample_has_the_counts_and_sums_of_its_manifest(name):
    if "minari" in name:
        pytest.importorskip("minari")
    expected = MANIFEST[name]
    demonstrations = load_demonstrations(DATA / name, allow_pickle=name.endswith(".pkl"))
    assert (len(demonstrations), demonstrations.n_transitions) == (expected["n_episodes"], expected["n_transitions"])
    sums = {"obs": 0.0, "act": 0.0, "rew": 0.0}
    for episode in demonstrations:
        for field, array in episode.fields().items():
            sums[field[:3]] += array[: len(episode) + episode.has_final_obs].sum(dtype=np.float64)
    assert (sums["obs"], sums["act"]) == pytest.approx((expected["obs_sum"], expected["acts_sum"]))
    mean_return = None if demonstrations[0].rews is None else sums["rew"] / len(demonstrations)
    assert mean_return == pytest.approx(expected["mean_return"])


@pytest.mark.parametrize("name", ["cartpole_list.pkl", "cartpole_legacy.npz", "cartpole_table.parquet"])
def test_formats_of_the_same_episodes_agree(name):
    expected = load_demonstrations(DATA / "cartpole_with_infos")
    assert_same_episodes(load_demonstrations(DATA / name, allow_pickle=True), expected)
    assert [episode.truncated for episode in expected] == [False] * 3


def test_baselines_episodes_repeat_their_last_observation_and_have_plain_discrete_actions():
    whole = load_demonstrations(DATA / "cartpole_no_rewards")
    for episode, expected in zip(load_demonstrations(DATA / "cartpole_sb2.npz"), whole, strict=True):
        assert episode.terminal and not episode.has_final_obs and episode.truncated is None
        np.testing.assert_array_equal(episode.obs, [*expected.obs[:-1], expected.obs[-2]])
        np.testing.assert_array_equal(episode.acts, expected.acts, strict=True)


def test_ends_are_read_where_the_source_gives_them():
    assert [(e.terminal, e.truncated) for e in load_demonstrations(DATA / "pendulum_short_with_infos")] == [
        (True, True)
    ] * 2
    assert [(e.terminal, e.truncated) for e in load_demonstrations(DATA / "cartpole_fragment")] == [
        (False, None),
        (True, None),
    ]


def test_images_stay_uint8():
    obs = load_demonstrations(DATA / "image_uint8")[0].obs
    assert (obs.dtype, obs.shape) == (np.uint8, (6, 36, 36, 3))


def test_reading_never_imports_imitation_and_importing_us_does_not_import_pyarrow_readers():
    program = (
        "import sys; from sb3_trust.demos import load_demonstrations\n"
        "assert 'sb3_trust.demos.readers.lists' not in sys.modules\n"
        "for path in sys.argv[1:]: load_demonstrations(path, allow_pickle=True)\n"
        "assert not {'imitation', 'datasets', 'jsonpickle'} & set(sys.modules)"
    )
    paths = [DATA / name for name in MANIFEST if "minari" not in name]
    subprocess.run([sys.executable, "-c", program, *paths], check=True)


@pytest.mark.parametrize(("name", "alias"), [("cartpole_no_rewards", "round.npz"), ("cartpole_legacy.npz", "old.pkl")])
def test_content_decides_the_format_and_not_the_name(tmp_path, name, alias):
    (shutil.copytree if (DATA / name).is_dir() else shutil.copy)(DATA / name, tmp_path / alias)
    assert_same_episodes(load_demonstrations(str(tmp_path / alias)), load_demonstrations(DATA / name))


def test_shards_come_from_the_state_file_in_its_order(tmp_path):
    table = read_table("cartpole_with_infos")
    for name, rows in [("b.arrow", table[:1]), ("a.arrow", table[1:]), (SHARD, table)]:
        write_stream(tmp_path / name, rows)
    state = {"_data_files": [{"filename": "b.arrow"}, {"filename": "a.arrow"}]}
    (tmp_path / "state.json").write_text(json.dumps(state), encoding="utf-8-sig")
    assert_same_episodes(load_demonstrations(tmp_path), load_demonstrations(DATA / "cartpole_with_infos"))


@pytest.mark.parametrize("compression", [None, "zstd", "lz4"])
@pytest.mark.parametrize(
    "obs_type", [pa.list_(pa.list_(pa.float32(), 4)), pa.large_list(pa.large_list(pa.float32()))], ids=str
)
def test_other_list_types_batches_and_compression_give_the_same_episodes(tmp_path, obs_type, compression):
    table = read_table("cartpole_with_infos")
    table = table.set_column(0, "obs", pa.array(table["obs"].to_pylist(), obs_type))
    table = pa.Table.from_batches(table.to_batches(max_chunksize=2))
    write_stream(tmp_path / "data.arrow", table, compression)
    pq.write_table(table, tmp_path / "data.parquet", row_group_size=2, compression=compression)
    expected = load_demonstrations(DATA / "cartpole_with_infos")
    for source in (table, tmp_path / "data.arrow", tmp_path / "data.parquet"):
        assert_same_episodes(load_demonstrations(source), expected)


def test_episodes_outlive_their_file(tmp_path):
    shutil.copytree(DATA / "image_uint8", tmp_path / "set")
    demonstrations = load_demonstrations(tmp_path / "set")
    (tmp_path / "set" / SHARD).write_bytes(b"")
    assert sum(episode.obs.sum() for episode in demonstrations) == MANIFEST["image_uint8"]["obs_sum"]


def test_a_list_of_paths_is_joined():
    joined = load_demonstrations([DATA / "cartpole_expert", str(DATA / "cartpole_table.parquet")])
    assert (len(joined), joined.n_transitions) == (13, 5050)


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_pickle_of_plain_dicts_loads(tmp_path, protocol):
    (tmp_path / "set.pkl").write_bytes(pickle.dumps(episodes(), protocol))
    assert_same_episodes(load_demonstrations(tmp_path / "set.pkl", allow_pickle=True), load_demonstrations(episodes()))


def test_an_npz_of_one_episode_loads(tmp_path):
    np.savez(tmp_path / "one.npz", **episodes()[0])
    assert_same_episodes(load_demonstrations(tmp_path / "one.npz"), load_demonstrations(episodes()[:1]))


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minari_tells_termination_from_truncation(tmp_path, monkeypatch, storage):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    ends = [(True, False), (False, True), (True, True)]
    buffers = [
        minari.data_collector.EpisodeBuffer(
            observations={"x": episode["obs"]},
            actions=episode["acts"],
            rewards=list(episode["rews"]),
            terminations=[False] * (len(episode["acts"]) - 1) + [terminated],
            truncations=[False] * (len(episode["acts"]) - 1) + [truncated],
        )
        for episode, (terminated, truncated) in zip(episodes(), ends, strict=True)
    ]
    dataset = minari.create_dataset_from_buffers(
        "toy-v0",
        buffers,
        observation_space=spaces.Dict(x=spaces.Box(-9, 9, (4,))),
        action_space=spaces.Discrete(2),
        data_format=storage,
    )
    for source in (dataset, tmp_path / "toy-v0", tmp_path / "toy-v0" / "data"):
        loaded = load_demonstrations(source)
        assert [(e.terminal, e.truncated) for e in loaded] == [(True, False), (True, True), (True, False)]
        np.testing.assert_array_equal(loaded[1].obs["x"], episodes()[1]["obs"])


def test_a_stable_baselines_2_file_from_a_vec_env_loses_the_envs_axis(tmp_path):
    starts = np.fromiter([True, *(np.array([step == 10]) for step in range(1, 20))], object)
    arrays = {"obs": np.zeros((20, 1, 3)), "actions": np.zeros((20, 1, 1)), "rewards": np.zeros((20, 1))}
    np.savez(tmp_path / "expert.npz", **arrays, episode_starts=starts)
    loaded = load_demonstrations(tmp_path / "expert.npz", allow_pickle=True)
    assert [(e.obs.shape, e.acts.shape, e.rews.shape) for e in loaded] == [((11, 3), (10, 1), (10,))] * 2


@pytest.fixture
def minari_dataset(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def create(observation_space, observations, action_space=None, actions=None):
        ends = {"rewards": [1.0, 1.0], "terminations": [False, True], "truncations": [False, False]}
        buffers = [
            minari.data_collector.EpisodeBuffer(observations=obs, actions=actions, **ends) for obs in observations
        ]
        both = {"observation_space": observation_space, "action_space": action_space or spaces.Discrete(2)}
        return minari.create_dataset_from_buffers("toy-v0", buffers, **both)

    return create


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_episode_may_lack_its_final_observation(minari_dataset):
    dataset = minari_dataset(spaces.Box(-1, 1, (4,)), [np.zeros((rows, 4), "f") for rows in (3, 2)], actions=[0, 1])
    for source in (dataset, [dataset[0], dataset[1]]):
        assert [(len(e), e.terminal, e.has_final_obs) for e in load_demonstrations(source)] == [(2, 1, 1), (2, 1, 0)]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("space", "obs", "name"),
    [
        (spaces.Tuple([spaces.Discrete(5)] * 3), (np.arange(3),) * 3, "Tuple"),
        (spaces.Text(5), ["a", "b", "c"], "Text"),
        (spaces.Dict(a=spaces.Dict(b=spaces.Discrete(5))), {"a": {"b": np.arange(3)}}, "Dict"),
    ],
)
def test_a_minari_space_that_is_no_array_is_refused_by_name(tmp_path, minari_dataset, space, obs, name):
    dataset = minari_dataset(space, [obs], actions=[0, 1])
    for source in (dataset, tmp_path / "toy-v0", [dataset[0]]):
        with pytest.raises(ValueError, match=f"{name} space"):
            load_demonstrations(source)
