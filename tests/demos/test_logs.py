"""Logs as plants write them: with clocks, gaps, dropouts, vectors in cells, and no header."""

import io
import warnings
from datetime import datetime, timedelta
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_trust import DAgger
from sb3_trust.demos import load_demonstrations, record_demonstrations
from tests.demos.samples import assert_same_episodes

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

#: Five-minute rows over midnight, then a gap of weeks.
TIMES = [
    start + timedelta(minutes=5 * k)
    for start in (datetime(2024, 3, 12, 23, 50), datetime(2024, 5, 9))
    for k in range(4)
]


def table(header, rows):
    return "\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n"


def observed(episodes):
    return [episode.obs[:-1].tolist() for episode in episodes]


@pytest.mark.parametrize(
    "write",
    [
        str,
        lambda time: f"{time:%Y-%m-%d %H:%M} +08:00",
        lambda time: f"{time:%Y-%m-%dT%H:%M:%S}.250Z",
        lambda time: f"{time:%Y/%m/%d %H:%M:%S} UTC",
        lambda time: f"{time:%d.%m.%Y %H:%M}",
        lambda time: f"{time:%d/%m/%Y %H:%M}",
        lambda time: f"{time.month}/{time.day}/{time.year} {time.hour}:{time:%M}",
        lambda time: f"{time:%m/%d/%y %I:%M:%S %p}",
        lambda time: f"{time:%d-%b-%y %H:%M:%S} CET",
        lambda time: f'"{time:%B %d, %Y, %H:%M}"',
        lambda time: f"{time - timedelta(hours=time.minute % 2):%Y-%m-%d %H:%M}-0{4 + time.minute % 2}30",
        lambda time: (time - TIMES[0]).total_seconds() + time.minute % 3,
    ],
)
@pytest.mark.parametrize("columns", [None, {"step": "timestamp"}])
def test_timestamps_order_a_log_and_a_gap_cuts_it(load, write, columns):
    rows = [(write(TIMES[row]), row, 0) for row in (7, 6, 5, 4, 3, 2, 1, 0)]
    with pytest.warns(UserWarning, match="cut at 1 gap.*before row 5") as caught:
        loaded = load(table("timestamp,obs,action", rows), columns=columns)
    assert observed(loaded) == [[0, 1, 2, 3], [4, 5, 6, 7]] and len(caught) == 1
    assert not any(episode.terminal or episode.has_final_obs for episode in loaded)


@pytest.mark.parametrize(
    ("header", "columns", "form"),
    [
        ("Zeit", None, "%d.%m.%Y %H:%M"),
        ("", None, "%Y-%m-%d %H:%M:%S"),
        ("Tag,Time (UTC)", None, "FT-1,%Y-%m-%d %H:%M"),
        ("Date,Time", None, "%d.%m.%Y,%H:%M:%S"),
        ("Date,Time", None, "%Y-%m-%d,%Y-%m-%d %H:%M"),
        ("Tag,Uhrzeit", {"time": ["Tag", "Uhrzeit"]}, "%d.%m.%Y,%H:%M"),
    ],
)
def test_the_clock_may_have_another_name_or_two_columns(load, header, columns, form):
    with pytest.warns(UserWarning, match="cut at 1 gap"):
        loaded = load(
            table(f"{header},obs,action", ((f"{t:{form}}", k, 0) for k, t in enumerate(TIMES))), columns=columns
        )
    assert observed(loaded) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_times_in_a_dataframe_a_parquet_file_or_arrays_cut_it_too(tmp_path):
    frame = pytest.importorskip("pandas").DataFrame({"obs": range(8), "action": 0}, index=TIMES)
    frame.tz_localize("Asia/Singapore").rename_axis("time").to_parquet(tmp_path / "log")
    arrays = {"obs": np.arange(8), "action": np.zeros(8), "timestamp": np.array(TIMES, "datetime64[s]")}
    frame.assign(date=frame.index.date, time=frame.index.time).to_parquet(tmp_path / "apart", index=False)
    (renamed := frame.reset_index(names="Zeit")).to_parquet(tmp_path / "renamed")
    for source in (frame, renamed, *tmp_path.iterdir(), arrays, arrays | {"timestamp": TIMES}):
        with pytest.warns(UserWarning, match="1 gap"):
            assert observed(load_demonstrations(source)) == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize(
    ("cell", "message"), [("03/02/2024", "row 2: .*day and month could be swapped"), ("31/02/2024", "row 4: .*no time")]
)
def test_a_time_that_is_unclear_is_refused(load, cell, message):
    with pytest.raises(ValueError, match=message):
        load(table("date,obs,action", [("01/02/2024", 0, 0), ("02/02/2024", 1, 0), (cell, 2, 0)]))


def test_a_time_column_that_cannot_be_read_at_all_is_refused_only_if_it_was_asked_for(load):
    text = "time,obs,action,done\nnoon,0,0,0\nlater,1,0,1\n"
    with pytest.raises(ValueError, match="row 2: time is 'noon'"):
        load(text, columns={"time": "time"})
    with pytest.warns(UserWarning, match="not checked for gaps.*row 2"):
        assert observed(load(text)) == [[0, 1]]


@pytest.mark.parametrize(
    ("name", "clock", "lengths"),
    [
        ("step", [0, 1, 2, 5, 6], [3, 2]),
        ("step", [10, 20, 30, 30, 40, 50], [3, 3]),
        ("time", [0, 1, 2, 3, 2, 3, 4, 5], [4, 4]),  # summer time ends
        ("time", [0.01, 1.02, 2.0, 3.01, 0.02, 1.0, 2.03, 3.0], [4, 4]),
    ],
)
def test_a_clock_that_skips_stands_or_falls_cuts_the_log_and_keeps_its_order(load, name, clock, lengths):
    with pytest.warns(UserWarning, match="1 gap"):
        loaded = load(table(f"{name},obs,action", ((value, row, 0) for row, value in enumerate(clock))))
    assert [len(each) for each in loaded] == lengths and np.all(np.diff(np.concatenate(observed(loaded))) == 1)


def test_a_counter_that_starts_anew_ends_an_episode_and_a_pause_between_episodes_is_no_gap(load):
    assert [(len(e), e.terminal) for e in load("step,obs,action\n0,0,0\n1,0,0\n0,0,0\n1,0,0\n")] == [(2, 1), (2, 0)]
    assert len(load(table("time,obs,action,done", ((t, 0, 0, t % 10 == 2) for t in (0, 1, 2, 10, 11, 12))))) == 2


def test_a_gap_in_time_cuts_even_where_the_counter_and_next_obs_run_on(load):
    rows = ((time, row, row, row + 1, 0) for row, time in enumerate(TIMES))
    with pytest.warns(UserWarning, match="1 gap"):
        loaded = load(table("time,step,obs,next_obs,action", rows))
    assert [(e.obs.tolist(), e.has_final_obs) for e in loaded] == [([0, 1, 2, 3, 3], False), ([4, 5, 6, 7, 8], True)]


def test_a_time_column_that_is_no_clock_changes_nothing(load):
    durations = np.random.default_rng(0).exponential(size=200)
    with pytest.warns(UserWarning, match="keep their order"):
        assert observed(load(table("time,obs,action", zip(durations, range(200), [0] * 200, strict=True)))) == [
            [*range(200)]
        ]


@settings(max_examples=40, deadline=None)
@given(
    st.dictionaries(st.integers(1, 15), st.tuples(st.integers(0, 4), st.sampled_from(["", " NaN", "#N/A"])), max_size=4)
)
def test_a_missing_cell_costs_only_its_row_and_no_transition_spans_it(tmp_path_factory, holes):
    rows = [[row // 8, row, row, row % 2, 0.5] for row in range(16)]
    for row, (column, cell) in holes.items():
        rows[row][column] = cell
    (path := tmp_path_factory.mktemp("log") / "log.csv").write_text(table("episode,step,obs,action,reward", rows))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loaded = load_demonstrations(path)
    assert np.concatenate(observed(loaded)).tolist() == [row for row in range(16) if row not in holes]
    assert all(b == a + 1 and b % 8 for each in observed(loaded) for a, b in pairwise(each))
    assert all(e.acts.dtype == np.int64 and (e.obs[-1] % 8 == 7 or not e.terminal) for e in loaded)
    assert len(caught) == bool(holes)
    assert not holes or f"{len(holes)} of 16 rows" in str(caught[0].message)


def test_a_nan_in_flat_arrays_or_an_empty_vector_cell_is_a_missing_row(tmp_path):
    obs = np.arange(8.0).reshape(4, 2)
    frame = pytest.importorskip("pandas").DataFrame({"obs": [obs[0], None, obs[2], obs[3]], "action": 0, "done": 0})
    frame.to_parquet(tmp_path / "log")
    obs = np.where(obs == 2, np.nan, obs)
    for source in (frame, tmp_path / "log", {"obs": obs, "action": [0] * 4, "done": [0] * 4}):
        with pytest.warns(UserWarning, match="1 of 4 rows"):
            assert observed(load_demonstrations(source)) == [[[0, 1]], [[4, 5], [6, 7]]]


def test_a_row_of_nothing_but_nan_is_no_empty_row(load):
    with pytest.warns(UserWarning, match="1 of 3 rows"):
        assert observed(load("obs,action,done\n1,0,0\nnan,nan,nan\n3,0,0\n")) == [[1], [3]]


def test_a_column_with_no_value_is_refused(load):
    with pytest.raises(ValueError, match=r"every row has a missing cell.*reward"):
        load("obs,action,reward\n1,0,\n2,1,\n")


@pytest.mark.parametrize(
    "write", [list, tuple, str, repr, np.ndarray.tolist, lambda vector: str(vector).replace(" ", "\n")]
)
def test_a_cell_may_hold_a_vector(load, write):
    states = np.float32([[step + 0.5, -0.25, 1e6] for step in range(4)])
    rows = [(f'"{write(a)}"', f'"{write(b)}"', 0.5) for a, b in pairwise(states)]
    columns = {"obs": "Previous State", "next_obs": "New State", "acts": "Steering"}
    (episode,) = load(table("Previous State,New State,Steering", rows), columns=columns)
    np.testing.assert_allclose(episode.obs, states, rtol=1e-6)


def test_a_vector_of_another_length_is_named_with_its_row(load):
    with pytest.raises(ValueError, match="row 3: obs holds 1 numbers, but most of its cells hold 2"):
        load("obs,action\n[1 2],0\n[3],0\n[5 6],0\n")


@pytest.mark.parametrize("options", [{"delimiter": ","}, {}, {"delimiter": ";", "header": "x;v;u;end"}])
def test_a_file_without_a_header_loads_by_position(load, options):
    values, text = np.array([[0.5, 0, 1, 0], [-1.5, 1, 2, 1]]), io.StringIO()
    np.savetxt(text, values, **options)
    (episode,) = load(text.getvalue(), columns={"obs": [1, 0], "acts": [2], "terminated": -1})
    assert (episode.obs[:-1].tolist(), episode.acts.tolist(), episode.terminal) == (
        [[0, 0.5], [1, -1.5]],
        [[1], [2]],
        True,
    )


def test_a_missing_header_and_one_of_numbers_are_explained(load):
    with pytest.raises(ValueError, match=r"no header.*positions"):
        load("1e-3,2\n3,4\n")
    with pytest.raises(ValueError, match="row 1 could be a header"):
        load("0,1,2\n5,6,1\n", columns={"obs": 0, "acts": 1, "done": 2})
    assert observed(load("0,1,2\n5,6,1\n", columns={"obs": "0", "acts": "1", "done": "2"})) == [[5]]


@pytest.mark.parametrize("closed_in", [None, 15])
def test_a_quote_that_takes_in_later_rows_is_refused(load, closed_in):
    notes = {4: '"stuck valve', closed_in: 'pipe of 2"'}
    with pytest.raises(ValueError, match="row 6 opens a quote"):
        load(table("obs,action,done,note", ((row, 0, 0, notes.get(row, "")) for row in range(20))))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_an_error_names_the_right_row_in_any_encoding(load, encoding):
    with pytest.raises(ValueError, match="row 4 has 4 cells"):
        load("Büro\nobs,action,note\n1,0,20 °C\n2,0,21 °C,ä\n", encoding)


def test_next_obs_follows_the_order_and_the_choice_of_obs(load):
    text = table("obs_0,obs_1,action,next_obs_0,next_obs_1,x", ((t, 100 + t, 1, t + 1, 101 + t, 0) for t in range(2)))
    assert load(text, columns={"obs": ["obs_1", "obs_0"]})[0].obs.tolist() == [[100, 0], [101, 1], [102, 2]]
    assert load(text, columns={"obs": {"a": "obs_1"}})[0].obs["a"].tolist() == [100, 101, 102]
    with pytest.raises(ValueError, match="List next_obs in the order of obs"):
        load(text, columns={"obs": ["x", "obs_0"]})
    with pytest.raises(ValueError, match="no order"):
        load(text, columns={"obs": {"obs_0", "obs_1"}})


@pytest.mark.parametrize("n_steps", range(1, 6))
@pytest.mark.parametrize("more", [{}, {"reward": 1.0}, {"episode": 7}])
def test_one_dict_a_step_means_the_same_at_any_length(n_steps, more):
    warnings.filterwarnings("ignore", ".*Nothing marks")
    (episode,) = load_demonstrations([{"obs": np.ones(3), "acts": np.ones(3), **more}] * n_steps)
    assert episode.acts.shape == (n_steps, 3)


def test_labels_without_rewards_are_saved_beside_recorded_episodes(tmp_path):
    def controller(obs):
        return int(obs[2] > 0)

    recorded = record_demonstrations(controller, "CartPole-v1", n_episodes=1, seed=0)
    model = DAgger("MlpPolicy", "CartPole-v1", expert=controller, demonstrations=recorded, gradient_steps=2, seed=0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.learn(64).demonstrations.save(tmp_path)
    loaded = load_demonstrations(tmp_path)
    assert_same_episodes(loaded, model.demonstrations)
    assert loaded[0].rews.sum() == len(recorded[0]) and loaded[-1].rews is None
