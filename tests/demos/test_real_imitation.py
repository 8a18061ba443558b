"""Against the real imitation library, which installs only with the oldest stack."""

import dataclasses
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.monitor import Monitor

from sb3_trust.demos import Demonstrations, load_demonstrations
from tests.demos.samples import DATA, MANIFEST, assert_same_episodes, episodes

pytest.importorskip("imitation")

import datasets
import jsonpickle
from imitation.algorithms import base, bc
from imitation.data import huggingface_utils, rollout, serialize, types
from imitation.util.logger import HierarchicalLogger

ENDS = [(True, True), (True, False), (False, None)]


@pytest.fixture
def ours():
    return Demonstrations({**e, "terminal": a, "truncated": b} for e, (a, b) in zip(episodes(), ENDS, strict=True))


@pytest.mark.parametrize("name", [name for name in MANIFEST if "minari" not in name and "dict" not in name])
def test_imitation_reads_what_we_save(tmp_path, name):
    saved = load_demonstrations(DATA / name, allow_pickle=True)
    serialize.save(tmp_path, serialize.load(DATA / "pendulum_short_with_infos"))  # replaced, features and all
    saved.save(tmp_path)
    loaded = serialize.load(tmp_path)
    assert len(loaded) == len(saved)
    for theirs, episode in zip(loaded, saved, strict=True):
        assert type(theirs) is (types.Trajectory if episode.rews is None else types.TrajectoryWithRew)
        for field, array in episode.fields().items():
            np.testing.assert_array_equal(getattr(theirs, field), array)
        assert (theirs.terminal, theirs.infos[-1].get("TimeLimit.truncated")) == (episode.terminal, episode.truncated)


def test_we_read_what_imitation_saves_in_several_shards(tmp_path, ours):
    serialize.save(tmp_path / "one", ours.to_imitation())
    huggingface_utils.trajectories_to_dataset(ours.to_imitation()).save_to_disk(tmp_path / "three", num_shards=3)
    assert_same_episodes(load_demonstrations(tmp_path / "one"), ours)
    assert_same_episodes(load_demonstrations(tmp_path / "three"), ours)


@pytest.mark.parametrize("flag", [np.True_, np.False_])
def test_a_numpy_flag_in_the_infos_survives_jsonpickle(tmp_path, ours, flag):
    infos = np.array([{"TimeLimit.truncated": flag}] * 3)
    serialize.save(tmp_path, [dataclasses.replace(ours.to_imitation()[0], infos=infos)])
    assert load_demonstrations(tmp_path)[0].truncated is bool(flag)


def test_we_read_its_in_memory_types_and_their_pickles(tmp_path, ours):
    trajectories = ours.to_imitation()
    transitions = rollout.flatten_trajectories_with_rew(trajectories)
    for source in (trajectories, transitions, list(transitions)):
        (tmp_path / "set.pkl").write_bytes(pickle.dumps(source))
        assert_same_episodes(load_demonstrations(source), ours)
        assert_same_episodes(load_demonstrations(tmp_path / "set.pkl", allow_pickle=True), ours)


def test_its_lazy_sequence_is_read_without_decoding_jsonpickle(tmp_path, ours, monkeypatch):
    serialize.save(tmp_path, ours.to_imitation())
    monkeypatch.setattr(jsonpickle, "decode", lambda text: pytest.fail("decoded"))
    lazy = serialize.load(tmp_path)
    assert_same_episodes(load_demonstrations(lazy), ours)
    assert [episode.truncated for episode in load_demonstrations(lazy[:2])] == [True, False]


def test_a_dataset_is_read_as_selected_and_as_typed(ours):
    dataset = huggingface_utils.trajectories_to_dataset(ours.to_imitation())
    assert_same_episodes(load_demonstrations(dataset.select([2, 0])), ours[::-2])
    assert_same_episodes(load_demonstrations(dataset.cast_column("obs", datasets.Array2D((None, 4), "float32"))), ours)
    with pytest.raises(ValueError, match="train"):
        load_demonstrations(datasets.DatasetDict(train=dataset))


def test_minimal_transitions_and_shuffled_batches_keep_every_pair(tmp_path, ours):
    flat = rollout.flatten_trajectories(ours.to_imitation())
    minimal = types.TransitionsMinimal(flat.obs, flat.acts, flat.infos)
    (tmp_path / "minimal.pkl").write_bytes(pickle.dumps(minimal))
    torch.manual_seed(0)
    for source in (minimal, tmp_path / "minimal.pkl", base.make_data_loader(flat, batch_size=5)):
        loaded = load_demonstrations(source, allow_pickle=True)
        pairs = {(tuple(obs), act) for e in loaded for obs, act in zip(e.obs, e.acts, strict=False)}
        assert pairs == {(tuple(obs), act) for obs, act in zip(flat.obs, flat.acts, strict=True)}
        assert len(loaded) > 5


def test_dict_observations_go_both_ways():
    loaded = load_demonstrations(DATA / "cartpole_dict_obs.pkl", allow_pickle=True)
    trajectories = loaded.to_imitation()
    assert isinstance(trajectories[0].obs, types.DictObs)
    assert_same_episodes(load_demonstrations(trajectories), loaded)
    assert_same_episodes(load_demonstrations(rollout.flatten_trajectories_with_rew(trajectories)), loaded)


def test_its_bc_learns_from_to_imitation():
    torch.manual_seed(0)
    env = Monitor(gym.make("CartPole-v1"))
    trainer = bc.BC(
        observation_space=env.observation_space,
        action_space=env.action_space,
        demonstrations=load_demonstrations(DATA / "cartpole_expert").to_imitation(),
        rng=np.random.default_rng(0),
        custom_logger=HierarchicalLogger(Logger(None, [])),
    )
    trainer.train(n_epochs=3, progress_bar=False)
    env.reset(seed=0)
    assert evaluate_policy(trainer.policy, env, 2)[0] > 400
