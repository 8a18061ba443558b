"""What files say for the other families: tasks, demonstrations and learners."""

import shutil
from contextlib import nullcontext
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from stable_baselines3.common.monitor import load_results

from sb3_trust import CPO, GAIL
from sb3_trust.demos import load_demonstrations
from sb3_trust.zoo import register
from sb3_trust.zoo.cli import main
from sb3_trust.zoo.registry import ALGORITHMS
from sb3_trust.zoo.run.hyperparameters import needs_demonstrations, parameters
from sb3_trust.zoo.run.records import settings_of
from sb3_trust.zoo.sweeps.runner import _attempt
from sb3_trust.zoo.sweeps.worker import JOB, RUN
from tests.demos.samples import DATA
from tests.zoo.commands import enjoy, error_line, model_file, printed, record, train
from tests.zoo.envs import CHOICE, LENGTH, MASKED, MASKED_BY_INFO

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

BASE = ("policy: MlpPolicy", "n_timesteps: 64")
EXPERT = DATA / "cartpole_expert"


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_each_algorithm_trains_from_its_shipped_default_entry_and_replays(capsys, algo):
    register()
    accepted = parameters(ALGORITHMS[algo][0])
    pairs = {"n_steps": 16, "batch_size": 16, "expert": "tests.zoo.envs.always_one"}
    pairs |= {"demonstrations": "demos"} if needs_demonstrations(algo) else {}
    env = "Pendulum-v1" if algo == "trust_sac" else CHOICE
    save_demonstrations("demos")
    if algo == "offline_cpo":
        save_demonstrations("demos", n_episodes=30)
        pairs |= dict.fromkeys(["reward_fn", "cost_fn"], "tests.zoo.envs.action_taken")
    flags = ["-params", *(f"{key}:{value}" for key, value in pairs.items() if key in accepted)]
    folder = train(algo, env, "-n", "32", "--eval-episodes", "1", "--env-kwargs", f"max_episode_steps:{LENGTH}", *flags)
    assert record(folder)["finished"] and record(folder)["evaluation"]["returns"]
    assert len(printed("Reward", enjoy(capsys, algo, env, "-n", str(LENGTH)))) == 1


def save_demonstrations(path, action=1, n_episodes=4):
    episode = {"obs": np.linspace(0, 1, LENGTH + 1, dtype=np.float32)[:, None], "acts": np.full(LENGTH, action)}
    load_demonstrations([episode] * n_episodes).save(path)


def test_each_task_is_trained_evaluated_and_replayed_by_its_own_policy(capsys, conf):
    tasks = "tasks: [{payoff: 1}, {payoff: -1}]"
    file = conf(
        tasks,
        "env_kwargs: {cost_key: hazard}",
        "cost_limit: {hazard: 1}",
        "learning_starts: 16",
        "gamma: 0",
        "learning_rate: 1e-2",
        base=BASE,
    )
    folder = train("distral_soft_q", CHOICE, "-conf", file, "-n", "256", "--eval-freq", "256", "--eval-episodes", "1")
    episodes = load_results(folder)
    assert episodes.r.min() < 0 < episodes.r.max() and list(episodes.r.abs()) == list(episodes.costs_hazard)
    # One policy for both would earn 8 and -8, or 0 and 0.
    assert (
        record(folder)["evaluation"]["returns"] == np.load(folder / "evaluations.npz")["results"][-1].tolist() == [8, 0]
    )
    outputs = [enjoy(capsys, "distral_soft_q", CHOICE, "-n", "8", "--task", task) for task in "01"]
    assert [printed("Reward", output) + printed("hazard", output) for output in outputs] == [[8, 8], [0, 0]]
    assert main(["enjoy", "--algo", "distral_soft_q", "--env", CHOICE, "-f", "logs", "--task", "2"]) == 2


@pytest.mark.parametrize(
    ("algo", "env", "lines"),
    [
        ("soft_q", MASKED, ["use_masking: true"]),
        ("trust_trpo", MASKED_BY_INFO, ["use_masking: true", "n_steps: 64", "normalize: true"]),
        ("cpo", MASKED_BY_INFO, ["use_masking: true", "n_steps: 64"]),
        ("distral_soft_q", MASKED, ["use_masking: true", "tasks: [{}]"]),
    ],
)
def test_evaluation_and_replay_follow_the_action_masks(capsys, conf, algo, env, lines):
    folder = train(algo, env, "-conf", conf(*lines, base=BASE), "--eval-freq", "64")
    assert len(record(folder)["evaluation"]["returns"]) == 5
    assert len(printed("Reward", enjoy(capsys, algo, env, "-n", "40"))) == 5


def test_demonstrations_are_found_from_the_files_folder_or_the_working_one(capsys, conf):
    Path("project").mkdir()
    shutil.move(conf("demonstrations: demos", "learning_rate: 0.1", base=BASE), "project/bc.yml")
    argv = ["train", "--algo", "bc", "--env", CHOICE, "-conf", "project/bc.yml"]
    assert "there is no" in error_line(capsys, *argv)
    save_demonstrations("demos", action=0)
    save_demonstrations("project/demos", action=1)
    assert "give one in full" in error_line(capsys, *argv)
    Path("demos").rename("other")
    assert set(record(train("bc", CHOICE, *argv[-2:]))["evaluation"]["returns"]) == {LENGTH}
    other = train("bc", CHOICE, *argv[-2:], "-params", "demonstrations:other")
    assert set(record(other)["evaluation"]["returns"]) == {0}


def test_daggers_expert_is_a_function_a_run_or_a_model(conf):
    file = conf("n_steps: 32", "gradient_steps: 20", base=BASE)
    first = train("dagger", CHOICE, "-conf", file, "-params", "expert:tests.zoo.envs.always_one")
    second = train("dagger", CHOICE, "-conf", file, "-params", f"expert:{first}")
    entry = f"dict(policy='MlpPolicy', n_timesteps=32, expert=DAgger.load({str(model_file(second))!r}))"
    Path("config.py").write_text(f"from sb3_trust import DAgger\nhyperparams = {{'default': {entry}}}")
    third, again = (train("dagger", CHOICE, "-conf", "config.py") for _ in range(2))
    assert {value for run in (first, second, third) for value in record(run)["evaluation"]["returns"]} == {LENGTH}
    assert record(second)["settings"]["expert"].startswith("sha256:")
    assert record(third)["settings"] == record(again)["settings"]


def test_demonstrations_count_by_their_content():
    for name, action in (("a", 0), ("b", 1)):
        save_demonstrations(name, action)
    shutil.copytree("a", "c")
    a, b, c = (settings_of({"demonstrations": name}) for name in "abc")
    assert a == c != b


def test_a_sweeps_run_needs_none_of_the_callers_files(conf, monkeypatch):
    def run_elsewhere(_, tasks, store):
        (task,) = tasks
        Path("scratch").mkdir()
        Path("scratch", JOB).write_bytes(cloudpickle.dumps(task.job))
        Path(file).unlink()
        shutil.rmtree("demos")
        assert _attempt(Path("scratch"))["error"] is None
        return []

    save_demonstrations("demos")
    file = conf("demonstrations: demos", "learning_rate: 0.1", base=BASE)
    monkeypatch.setattr("sb3_trust.zoo.sweeps.sweep.connect", lambda *_: nullcontext())
    monkeypatch.setattr("sb3_trust.zoo.sweeps.sweep.run_tasks", run_elsewhere)
    assert main(["sweep", "--algo", "bc", "--env", CHOICE, "-conf", file, "--seeds", "1"]) == 0
    assert set(record(Path("scratch", RUN))["evaluation"]["returns"]) == {LENGTH}


def test_a_learner_named_in_the_file_keeps_its_cost_limit(conf):
    save_demonstrations("demos")
    lines = [
        "demonstrations: demos",
        "learner: cpo",
        "cost_limit: 2",
        "learner_kwargs: {n_steps: 3.2e1, batch_size: 32}",
    ]
    folder = train("gail", CHOICE, "-conf", conf(*lines, base=BASE), "--eval-freq", "64")
    model = GAIL.load(model_file(folder))
    assert isinstance(model.learner, CPO) and model.cost_limits == record(folder)["cost_limits"] == {"cost": 2}
    assert "costs_cost" in np.load(folder / "evaluations.npz") and GAIL.load(folder / "best_model.zip").n_steps == 32
    assert len((folder / "updates.csv").read_text().splitlines()) == 1 + 2


@pytest.mark.parametrize(
    ("algo", "lines", "words"),
    [
        ("bc", [], ["needs demonstrations"]),
        ("dagger", [], ["needs an expert"]),
        ("dagger", ["expert: tests.zoo.envs.always_on"], ["'always_one'"]),
        ("dagger", ["expert: teacher.zip"], ["there is no", "teacher.zip"]),
        ("gail", [f"demonstrations: '{EXPERT}'", "learner: cppo"], ["'cppo'", "nearest"]),
        ("gail", [f"demonstrations: '{EXPERT}'", "learner_kwargs: {n_stps: 8}"], ["'n_stps'", "'n_steps'"]),
        ("distral_soft_q", ["tasks: [1, 2]"], ["tasks", "mapping"]),
        ("distral_soft_q", ["tasks: [{}, {}]", "n_envs: 4"], ["remove n_envs"]),
        ("soft_q", ["tasks: [{}, {}]"], ["'tasks'"]),
    ],
)
def test_a_mistake_gets_one_line(capsys, conf, algo, lines, words):
    message = error_line(capsys, "train", "--algo", algo, "-conf", conf(*lines, base=BASE))
    assert all(word in message for word in words), message
