"""Episodes, transitions and batches in memory."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sb3_trust.demos import Demonstrations, load_demonstrations
from tests.demos.samples import assert_same_episodes, episodes


def flatten(demonstrations):
    def joined(part):
        return np.concatenate([part(episode) for episode in demonstrations])

    return {
        "obs": joined(lambda e: e.obs[:-1]),
        "next_obs": joined(lambda e: e.obs[1:]),
        "acts": joined(lambda e: e.acts),
        "rews": joined(lambda e: e.rews),
        "dones": joined(lambda e: np.arange(1, len(e) + 1) == len(e)) & joined(lambda e: [e.terminal] * len(e)),
    }


@pytest.mark.parametrize(
    "convert",
    [
        lambda items: [SimpleNamespace(**item) for item in items],
        lambda items: (item for item in items),
        lambda items: np.array(items),
        lambda items: [{name: torch.as_tensor(array) for name, array in item.items()} for item in items],
        lambda items: [{name: list(array) for name, array in item.items()} for item in items],
        lambda items: list(Demonstrations(items)),
    ],
)
def test_any_iterable_of_objects_or_dicts_loads(convert):
    loaded = load_demonstrations(convert(episodes()))
    assert [len(episode) for episode in loaded] == [3, 5, 2]
    for episode, expected in zip(loaded, episodes(), strict=True):
        assert (episode.terminal, episode.truncated, episode.has_final_obs) == (True, None, True)
        for name, array in expected.items():
            np.testing.assert_array_equal(getattr(episode, name), array, strict=True)


def test_demonstrations_are_a_sequence():
    demonstrations = load_demonstrations(episodes())
    assert load_demonstrations(demonstrations) is demonstrations
    assert (len(demonstrations[-1]), demonstrations[:2].n_transitions) == (2, 8)
    assert isinstance(demonstrations[::-1], Demonstrations)
    assert repr(load_demonstrations([*demonstrations, *demonstrations])) == "Demonstrations(6 episodes, 20 transitions)"


def test_dict_observations_may_be_a_dict_of_arrays_or_a_list_of_dicts():
    by_key = load_demonstrations([{"obs": {"a": [1, 2, 3], "b": [[4.0], [5.0], [6.0]]}, "acts": [0, 1]}])
    by_step = load_demonstrations([{"obs": [{"a": i, "b": [i + 3.0]} for i in (1, 2, 3)], "acts": [0, 1]}])
    assert_same_episodes(by_step, by_key)


def test_an_episode_may_say_that_it_lacks_its_final_observation():
    (episode,) = load_demonstrations([{"obs": [[1.0], [2.0]], "acts": [0, 1], "has_final_obs": False}])
    assert episode.obs.tolist() == [[1.0], [2.0], [2.0]] and not episode.has_final_obs


@given(st.lists(st.tuples(st.integers(1, 6), st.booleans()), min_size=1, max_size=5), st.integers(1, 7))
def test_transitions_in_batches_of_any_size_give_back_their_episodes(ends, batch_size):
    lengths, terminals = zip(*ends, strict=True)
    expected = Demonstrations({**e, "terminal": end} for e, end in zip(episodes(lengths), terminals, strict=True))
    flat = flatten(expected)
    batches = [{k: v[i : i + batch_size] for k, v in flat.items()} for i in range(0, sum(lengths), batch_size)]
    steps = [{k: v[i] for k, v in flat.items()} for i in range(sum(lengths))]
    for source in (SimpleNamespace(**flat), batches, steps):
        assert_same_episodes(load_demonstrations(source), expected)


def test_shuffled_transitions_are_never_joined_into_an_episode():
    flat = {name: array[::-1] for name, array in flatten(load_demonstrations(episodes())).items()}
    loaded = load_demonstrations(flat)
    assert len(loaded) == 10
    for name, array in flatten(loaded).items():
        np.testing.assert_array_equal(array, flat[name])


def test_batches_with_no_next_observations_are_single_steps():
    loaded = load_demonstrations([{"obs": torch.ones(4, 2), "acts": torch.zeros(4)}] * 2)
    assert [(len(e), e.terminal, e.has_final_obs) for e in loaded] == [(1, False, False)] * 8


def test_a_time_limit_in_the_infos_of_transitions_is_kept():
    flat = flatten(load_demonstrations(episodes()))
    infos = [{"TimeLimit.truncated": np.bool_(step == 7)} for step in range(10)]
    assert [e.truncated for e in load_demonstrations({**flat, "infos": infos})] == [False, True, False]
