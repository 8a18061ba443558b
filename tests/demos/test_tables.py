"""Tables with one row a step, as programs, people and spreadsheets save them."""

import io
import re
import threading
import weakref

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_trust.demos import Demonstrations, load_demonstrations
from tests.demos.samples import assert_same_episodes

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CLEAN = """\
episode,obs_0,obs_1,action,reward,done
7,0.125,-1.5,1,1.0,False
7,0.25,1234.5,0,0.5,True
3,1.125,-2.5,0,-1.25,False
3,2.25,0.5,1,2.5,False
3,3.5,4,1,0,True
"""
EXPECTED = Demonstrations(
    {"obs": obs, "acts": acts, "rews": rews, "has_final_obs": False}
    for obs, acts, rews in [
        ([[0.125, -1.5], [0.25, 1234.5]], [1, 0], [1.0, 0.5]),
        ([[1.125, -2.5], [2.25, 0.5], [3.5, 4]], [0, 1, 1], [-1.25, 2.5, 0]),
    ]
)


def by_line(change, text=CLEAN):
    return "".join(f"{change(index, line)}\n" for index, line in enumerate(text.splitlines()))


def reordered(order, text=CLEAN):
    return "\n".join(text.splitlines()[index] for index in order)


SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
SAME = {
    "clean": CLEAN,
    "decimal commas": SEMICOLONS,
    "quoted decimal commas": by_line(lambda _, line: '"' + line.replace(";", '","') + '"', SEMICOLONS),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "letter case": CLEAN.upper(),
    "words": CLEAN.replace("obs_0", "Observation [1]").replace("obs_1", "Observation [2]"),
    "title": "States, actions and more, 3 May\n\n" + CLEAN,
    "Excel": "\ufeffsep=;\r\nPlant log;;;;;\r\n;;;;;\r\n" + SEMICOLONS.replace("\n", "\r\n") + ";;;;;\r\n",
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "empty rows": CLEAN.replace("\n7", "\n\n7").replace("\n3", "\n  \n,,,,,\n3") + "\n\n",
    "pandas' index": by_line(lambda index, line: f"{index - 1 if index else ''},{line}"),
    "spaces": CLEAN.replace(",", " , "),
    "separator after each row": by_line(lambda index, line: line + "," * bool(index)),
    "notes": by_line(lambda index, line: line + (',"a, b\nc"' if index else ",note")),
    "line break in a quoted name": by_line(lambda index, line: line + ("," if index else ',"my\nnote"')),
    "space before a quote": by_line(lambda index, line: line + (', "a, b"' if index else ', "note, free"')),
    "columns reversed": by_line(lambda _, line: ",".join(line.split(",")[::-1])),
    "minus signs": CLEAN.replace("-", "−"),
    "named episodes": CLEAN.replace("\n7", "\nmonday").replace("\n3", "\nfriday"),
    "interleaved": reordered([0, 1, 3, 4, 2, 5]),
    "one number used twice": CLEAN.replace("\n3", "\n7"),
    "shuffled, with step numbers": reordered([0, 2, 5, 3, 1, 4], by_line(lambda i, line: f"{line},{i or 'step'}")),
    "no done": by_line(lambda _, line: line.rpartition(",")[0]),
    "no episode": by_line(lambda _, line: line.partition(",")[2]),
}


@pytest.mark.parametrize("name", SAME)
def test_a_csv_file_as_people_save_it_loads_as_the_clean_one(load, name):
    assert_same_episodes(load(SAME[name]), EXPECTED)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("2.25", "inf"), "row 5: obs_0 is inf"),
        (CLEAN.replace("2.25", "#DIV/0!"), "row 5: obs_0 is '#DIV/0!'"),
        ("Title\n\n" + SAME["empty rows"].replace("2.25", "high"), "row 13: obs_0 is 'high'"),
        (CLEAN.replace("2.5,False", "2.5,2"), "row 5: done is 2"),
        (CLEAN.replace("2.25", "2,25"), "row 5 has 7 cells"),
        (CLEAN[:-8], "row 6 has 4 cells"),
        (CLEAN.replace("1234.5", '"1,234"'), r"comma \(row 3: obs_1 is '1,234'\), and some a point"),
        (SEMICOLONS.replace("1234,5", "1.234"), r"point \(row 3: obs_1 is '1.234'\)"),
        ('obs,action,done\n"1,234",0,1\n', "row 2: obs is '1,234', whose comma could mark"),
        (CLEAN.replace("obs_1", "obs_2"), "obs_1 is missing"),
        (CLEAN.replace("obs_1", "Obs_0"), "more than once"),
        (CLEAN.replace("action", "valve"), "header in row 1.*'valve'.*columns="),
        ("step,obs,action\n0,1,0\n0,2,0\n1,3,0\n1,4,0\n", "step column repeats.*row 3.*interleaved"),
    ],
)
def test_a_faulty_cell_is_named_with_its_row(load, text, message):
    with pytest.raises(ValueError, match=f"log.csv: .*{message}"):
        load(text)


def test_row_numbers_hold_far_into_a_large_file(load):
    rows = ["0.12345678901234567,1,0"] * 300_000
    rows[10], rows[250_000], rows[290_000] = " ", "", "oops,1,0"
    with pytest.raises(ValueError, match="row 290002: obs is 'oops'"):
        load("obs,action,done\n" + "\n".join(rows))


def test_numbered_columns_keep_their_numeric_order(load):
    names = sorted(f"obs_{number}" for number in range(12))
    (episode,) = load(",".join([*names, "action_1,action_0,done\n"]) + ",".join(n[4:] for n in names) + ",0.5,-1,1")
    assert (episode.obs[0].tolist(), episode.acts.tolist()) == (list(range(12)), [[-1, 0.5]])


def test_columns_names_any_other_columns_in_any_order(load):
    text = "Run;Temp °C;Flow;Valve;Leak;Wear;Spare\nA;20,5;3;0,5;0;1;9\nA;21;4;1;1;0;9\nB;22;5;0;0;0;9\n"
    columns = {"obs": ["flow", "Temp °C"], "acts": ["Valve"], "episode": "run", "costs": ["Leak", "Wear"]}
    first, second = load(text, "cp1252", columns=columns)
    assert (first.obs[:2].tolist(), first.acts.tolist(), len(second)) == ([[3, 20.5], [4, 21]], [[0.5], [1]], 1)
    assert {key: part.tolist() for key, part in first.costs.items()} == {"Leak": [0, 1], "Wear": [1, 0]}
    first, _ = load(text, columns=columns | {"obs": {"a": "Flow", "b": ["Spare"]}})
    assert (first.obs["a"].tolist(), first.obs["b"].shape) == ([3, 4, 4], (3, 1))
    for wrong, message in [({"acts": "Valv"}, "'Valv', which is not there"), ({"acs": "Valve"}, "the key 'acs'")]:
        with pytest.raises(ValueError, match=message):
            load(text, columns=columns | wrong)


def test_gymnasium_flags_next_observations_and_costs_are_read(load):
    text = "obs,action,next_obs,terminated,truncated,cost\n1,0,2,0,0,3\n2,0,3,0,1,4\n5,1,6,1,1,0\n7,1,8,0,0,0\n"
    loaded = load(text)
    assert [(e.terminal, e.truncated, e.has_final_obs) for e in loaded] == [
        (True, True, True),
        (True, False, True),
        (False, False, True),
    ]
    assert (loaded[0].obs.tolist(), loaded[0].costs["cost"].tolist()) == ([1, 2, 3], [3, 4])


def test_a_field_can_be_turned_off(load):
    (episode,) = load("step,obs,action,done\n9,1,0,0\n8,2,0,1\n", columns={"step": None})
    assert episode.obs[:-1].tolist() == [1, 2]


def test_the_logs_of_several_envs_are_told_apart(load):
    loaded = load("env,episode,obs,action\n0,0,1,0\n1,0,5,0\n0,0,2,0\n1,1,7,0\n")
    assert [episode.obs[:-1].tolist() for episode in loaded] == [[1, 2], [5], [7]]


def test_a_log_without_episode_ends_is_one_fragment_and_says_so(load):
    with pytest.warns(UserWarning, match="one unfinished episode"):
        (episode,) = load("obs,action\n1,0\n2,1\n")
    assert (len(episode), episode.terminal) == (2, False)


def test_unused_numbers_get_a_warning_unless_the_columns_were_chosen(load):
    text = CLEAN.replace("reward", "rewrad").replace("obs_1", "speed")
    with pytest.warns(UserWarning, match=re.escape("['speed', 'rewrad']")):
        load(text)
    with pytest.warns(UserWarning, match=re.escape("['rewrad']")):
        load(text, columns={"obs": ["obs_0"]})


def frame():
    rows = [line.split(",") for line in CLEAN.splitlines()]
    table = pd.DataFrame(rows[1:], columns=rows[0])
    return table.drop(columns="done").apply(pd.to_numeric).assign(done=table["done"] == "True")


def with_vectors(table):
    return table.drop(columns=["obs_0", "obs_1"]).assign(obs=list(table[["obs_0", "obs_1"]].to_numpy()))


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table,
        with_vectors,
        lambda table: table.set_index("episode"),
        lambda table: table.convert_dtypes(),
        lambda table: table.iloc[[0, 2, 3, 1, 4]],
        lambda table: table.assign(episode=table["episode"].astype(str).astype("category")),
        lambda table: table.assign(episode=table["episode"].astype(str), reward=table["reward"].astype(str)),
    ],
)
def test_dataframes_and_parquet_files_load_as_the_csv_file_does(tmp_path, change):
    table = change(frame())
    table.to_parquet(tmp_path / "log.parquet", row_group_size=2)
    for source in (table, tmp_path / "log.parquet", pa.Table.from_pandas(table)):
        assert_same_episodes(load_demonstrations(source), EXPECTED)


def test_a_faulty_cell_of_a_dataframe_or_parquet_file_is_named_with_its_row(tmp_path):
    table = frame().astype({"obs_0": object})
    table.loc[3, "obs_0"] = "high"
    with pytest.raises(ValueError, match="row 3: obs_0 is 'high'"):
        load_demonstrations(table)
    table.loc[3, "obs_0"] = None
    table.to_parquet(tmp_path / "log.parquet")
    for source in (table, tmp_path / "log.parquet"):
        with pytest.warns(UserWarning, match=r"1 of 5 rows .*obs_0.*row 3"):
            assert [len(episode) for episode in load_demonstrations(source)] == [2, 1, 1]


@pytest.mark.parametrize("names", [("obs", "acts", "rews"), ("observations", "actions", "rewards")])
def test_vectors_in_cells_are_told_from_a_time_axis(tmp_path, names):
    obs, acts = np.arange(12.0).reshape(4, 3), np.arange(8.0).reshape(4, 2)
    by_step = dict(zip(names, [obs.tolist(), acts.tolist(), [1.0] * 4], strict=True)) | {"done": [0, 0, 0, 1]}
    by_episode = dict(zip(names, [[[*obs.tolist(), [0.0] * 3]], [acts.tolist()], [[1.0] * 4]], strict=True))
    for columns in (by_step, by_episode):
        pq.write_table(pa.table(columns), tmp_path / "table")
        for source in (tmp_path / "table", pd.DataFrame(columns)):
            (episode,) = load_demonstrations(source)
            assert (episode.obs[:4].tolist(), episode.acts.tolist()) == (obs.tolist(), acts.tolist())


@settings(max_examples=30)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=12), st.floats(-1e12, 1e12), st.sampled_from([",", ";"]))
def test_any_interleaving_gives_each_episode_its_own_rows_with_every_digit(tmp_path_factory, ids, offset, separator):
    table = pd.DataFrame({"episode": ids, "obs": offset + np.arange(len(ids)) / 3, "action": 0})
    path = tmp_path_factory.mktemp("log") / "log.csv"
    table.to_csv(path, sep=separator, decimal="," if separator == ";" else ".")
    expected = [rows["obs"].tolist() for _, rows in table.groupby("episode", sort=False)]
    assert [episode.obs[:-1].tolist() for episode in load_demonstrations(path)] == expected


def test_a_file_larger_than_max_bytes_is_refused_even_if_its_numbers_are_few(load):
    with pytest.raises(ValueError, match="max_bytes=1,000,000"):
        load(CLEAN + "\n" * 10**6, max_bytes=10**6)


# A thread of Arrow's that uses or frees a Python object while the interpreter exits aborts the process.
def test_the_csv_row_handler_is_freed_by_the_thread_that_loads(load, monkeypatch):
    options, freed_by = pyarrow.csv.ParseOptions, []

    def watched(**kwargs):
        weakref.finalize(kwargs["invalid_row_handler"], lambda: freed_by.append(threading.get_ident()))
        return options(**kwargs)

    monkeypatch.setattr(pyarrow.csv, "ParseOptions", watched)
    for _ in range(20):
        load(CLEAN)
    assert len(freed_by) >= 100 and set(freed_by) == {threading.get_ident()}


def test_the_parquet_reader_is_given_no_python_file(tmp_path, monkeypatch):
    reader, sources = pq.ParquetFile, []
    pq.write_table(pa.Table.from_pandas(pd.read_csv(io.StringIO(CLEAN))), tmp_path / "log.parquet")
    monkeypatch.setattr(pq, "ParquetFile", lambda file, **kwargs: sources.append(file) or reader(file, **kwargs))
    assert_same_episodes(load_demonstrations(tmp_path / "log.parquet"), EXPECTED)
    assert {type(source) for source in sources} == {pa.OSFile}
