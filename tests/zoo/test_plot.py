"""`plot`, on logs written out in the stored format, version 1."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from sb3_trust.zoo.cli import main
from sb3_trust.zoo.reports.figure import draw
from sb3_trust.zoo.reports.results import read_groups
from tests.storage.test_no_code import Touches


def write_run(number, returns, costs=None, *, algo="cpo", estimates=(), length=10, n_envs=1, **fields):
    """A run whose episodes all take ``length`` steps, and whose updates are evenly spread."""
    folder = Path("logs", algo, f"Env-v0_{number}")
    folder.mkdir(parents=True)
    steps = length * len(returns)
    for env in range(n_envs):
        lines = ['#{"t_start": 0, "env_id": "Env-v0"}', "r,l,t" + ",costs_cost" * bool(costs)]
        for index in range(env, len(returns), n_envs):
            lines.append(f"{returns[index]},{length},{index}" + (f",{costs[index]}" if costs else ""))
        (folder / f"{env}.monitor.csv").write_text("\n".join(lines) + "\n")
    if estimates:
        rows = [f"{steps * (i + 1) // len(estimates)},costs_cost,{value},5" for i, value in enumerate(estimates)]
        (folder / "updates.csv").write_text("\n".join(["timesteps,column,estimate,limit", *rows]))
    record = {
        "format_version": 1,
        "sb3_trust_version": "0.1.0",
        "algo": algo,
        "env": "Env-v0",
        "seed": number,
        "settings": {},
        "finished": True,
        "timesteps": steps,
        "seconds": 1.0,
        "cost_limits": {"cost": 5.0} if costs else {},
        "evaluation": None,
    }
    (folder / "run.json").write_text(json.dumps(record | fields))
    return folder


def table(capsys, *flags):
    assert main(["plot", "logs", "-o", "out.svg", *flags]) == 0
    header, _, *rows = (
        [cell.strip() for cell in line[1:-1].split(" | ")] for line in capsys.readouterr().out.splitlines()
    )
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_the_table_gives_the_last_tenth_of_training_over_seeds(capsys):
    write_run(1, [0] * 18 + [10, 30], [9] * 18 + [1, 3], estimates=[9, 6, 5, 2])
    write_run(2, [0] * 18 + [40, 40], [9] * 18 + [4, 4], estimates=[9, 6, 7, 4], n_envs=2)
    assert table(capsys) == [
        {
            "Env": "Env-v0",
            "Algorithm": "cpo",
            "Return": "30.0 ± 14.1",
            "Cost": "3.00 ± 1.41",
            "Limit": "5",
            "Seeds within the limit": "2 of 2",
            "Updates over the limit": "62%",
            "In the second half": "25%",
            "Seeds": "2",
            "Steps": "200",
        }
    ]
    assert "<svg" in Path("out.svg").read_text()


def test_the_figure_has_the_mean_its_spread_and_the_limit():
    write_run(1, list(range(50)), [2] * 50)
    write_run(2, list(range(2, 52)), [4] * 50)
    returns, costs = draw(read_groups(Path("logs"))).axes
    assert returns.lines[0].get_xydata().tolist() == [[10 * step, step] for step in range(1, 51)]
    assert [set(line.get_ydata()) for line in costs.lines] == [{3}, {5}]
    band = costs.collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == pytest.approx((3 - 2**0.5, 3 + 2**0.5))


def test_seeds_count_as_within_the_limit_by_their_verdict_or_else_by_their_last_episodes(capsys):
    over = {"within_limits": False, "clearly_over": True, "costs": {"cost": {"cost": 7, "error": 0.1, "limit": 5}}}
    write_run(1, [0] * 10, [900] * 9 + [5])
    write_run(2, [0] * 10, [900] * 9 + [6])
    write_run(3, [0] * 10, [900] * 9 + [4], verdict=over)
    assert table(capsys)[0]["Seeds within the limit"] == "1 of 3"

    axes = draw(read_groups(Path("logs"))).axes[1]
    assert [marks.get_offsets().tolist() for marks in axes.collections[1:]] == [[[100, 5]], [[100, 6]], [[100, 7]]]
    # On a linear axis up to 900, a cost of 6 would lie a thousandth of the height above the limit.
    heights = (axes.transData + axes.transAxes.inverted()).transform([[0, 5], [0, 6]])[:, 1]
    assert heights[1] - heights[0] > 0.03


@pytest.mark.parametrize(("is_measured", "cell"), [(True, "7.00"), (False, "not measured")])
def test_a_row_shows_the_cost_that_its_verdict_rests_on(capsys, is_measured, cell):
    costs = {"cost": {"cost": 7 * is_measured, "error": 0.1, "limit": 5, "is_measured": is_measured}}
    write_run(1, [0] * 10, [1] * 10, verdict={"within_limits": False, "clearly_over": is_measured, "costs": costs})
    (row,) = table(capsys)
    assert (row["Cost"], row["Seeds within the limit"]) == (cell, "0 of 1")


def test_no_code_runs_from_a_folder_that_is_plotted_or_swept(capsys, planned):
    folder, mark = write_run(1, [0] * 10), Path("mark").resolve()
    (folder / "Env-v0").mkdir()
    for name in ("args.yml", "config.yml"):
        (folder / "Env-v0" / name).write_text(f"!!python/object/apply:os.mkdir ['{mark}']")
    for name in ("Env-v0.zip", "Env-v0/vecnormalize.pkl"):
        (folder / name).write_bytes(pickle.dumps(Touches(mark)))
    np.savez(folder / "evaluations.npz", timesteps=np.array([Touches(mark)]), results=[[0]])
    assert len(table(capsys)) == 1 and main(["plot", "logs", "--eval"]) == 2
    assert planned("--algo", "trust_trpo", "--env", "CartPole-v1", "--seeds", "1") == 1
    assert not mark.exists()


def test_a_mean_over_two_releases_is_pointed_out(capsys):
    write_run(1, [1])
    write_run(2, [1], sb3_trust_version="0.2.0", code={})
    assert main(["plot", "logs"]) == 0
    assert "releases 0.1.0 and 0.2.0" in capsys.readouterr().err


def test_a_baselines_updates_are_judged_by_the_episodes_of_their_rollouts(capsys):
    write_run(1, [0] * 8, [9, 9, 0, 12, 0, 9, 5, 5], algo="ppo", estimates=[""] * 4)
    write_run(1, [0] * 8, algo="dqn")
    assert [(row["Cost"], row["Updates over the limit"]) for row in table(capsys)] == [("-", "-"), ("5.00", "50%")]


def test_runs_with_other_settings_are_not_averaged_and_their_text_stays_text(capsys):
    write_run(1, [1], settings={"gamma": 0.9})
    write_run(2, [2], settings={"gamma": 0.9, "note": "a|b $^$"})
    rows = [(row["Algorithm"], row["Return"]) for row in table(capsys)]
    assert rows == [("cpo (note=default)", "1.00"), (r"cpo (note=a\|b \$^\$)", "2.00")]


def test_a_repeated_seed_counts_once_and_an_unfinished_run_not_at_all(capsys):
    write_run(9, [1], seed=1)
    write_run(10, [2], seed=1)
    write_run(11, [3], finished=False)
    assert table(capsys) == [{"Env": "Env-v0", "Algorithm": "cpo", "Return": "2.00", "Seeds": "1", "Steps": "10"}]


def test_tasks_weigh_alike_however_many_episodes_they_have(capsys):
    folder = write_run(1, [0] * 200, n_envs=2, settings={"tasks": [{}, {}]})
    (folder / "1.monitor.csv").write_text("#{}\nr,l,t\n10,1000,0\n")
    assert table(capsys)[0]["Return"] == "5.00"


def test_eval_uses_the_final_policy_and_a_run_without_episodes_falls_back_to_it(capsys):
    final = {"deterministic": False, "returns": [7, 9], "costs": {"cost": [1, 2]}}
    folder = write_run(1, [0] * 4, [9] * 4, evaluation=final)
    np.savez(folder / "evaluations.npz", timesteps=[20, 40], results=[[1, 3], [0, 0]], costs_cost=[[6, 6], [6, 6]])
    write_run(1, [], algo="bc", timesteps=50, evaluation=final | {"costs": {}})
    assert [row["Return"] for row in table(capsys)] == ["8.00 (evaluation)", "0"]
    assert [(row["Return"], row["Cost"]) for row in table(capsys, "--eval", "--algo", "cpo")] == [("8.00", "1.50")]
    assert draw(read_groups(folder, evaluated=True)).axes[0].lines[0].get_xydata().tolist() == [[20, 2], [40, 8]]


def test_runs_that_rl_zoo_made_alone_are_read(capsys):
    for number in (1, 2):
        folder = write_run(number, [number], algo="ppo")
        (folder / "run.json").rename(folder / "Env-v0.zip")
    assert table(capsys) == [
        {"Env": "Env-v0", "Algorithm": "ppo", "Return": "1.50 ± 0.71", "Seeds": "2", "Steps": "10"}
    ]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("run.json", '{"format_version": 2}', "newer format version 2"),
        ("run.json", '{"format_ver', "damaged"),
        ("0.monitor.csv", "#{}\nr,l,t\nx,1,0", "damaged"),
    ],
)
def test_an_unreadable_run_is_named(capsys, name, content, words):
    folder = write_run(1, [1])
    (folder / name).write_text(content)
    assert main(["plot", "logs"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert str(folder) in line and words in line
